/* Each member lists a claim for every variable: whether its client has written it, and if so the
 * value's checksum. The members that have writes broadcast their lists, so all members choose the
 * same source for each variable. Each variable is then broadcast from its source into a copy. The
 * members vote, and only then take the copies as their values.
 *
 * Two equally strong claims with different checksums are a conflict. The variable is then marked as
 * disputed, which makes its claims weaker than that of any later write. */
#include "server/models/group/equalize.h"

#include <string.h>
#include <xxhash.h>

/* A member's claim to be the source of a variable. The strongest wins. */
typedef struct {
    int64_t strength, checksum;
} claim;
enum { NOT_WRITTEN, DISPUTED, WRITTEN };

/* Where a variable is to be copied from. */
typedef struct {
    int rank;
    int rival; /* a rank with as strong a claim to another value, or -1 */
    claim best;
} source;

static size_t variable_count(const td_replica *replica) {
    return td_model_graph(replica->named->model)->variable_count;
}

/* NULL for a `per_replica` variable. */
static td_variable *shared_variable(const td_replica *replica, size_t index) {
    const char *name = td_model_graph(replica->named->model)->variables[index]->name;
    for (size_t i = 0; i < replica->per_replica.count; i++)
        if (strcmp(replica->per_replica.items[i], name) == 0)
            return NULL;
    return td_scope_find_local(td_model_variables(replica->named->model), name);
}

void td_replica_note_write(const td_group *group, td_variable *variable) {
    variable->written_in = group ? group->epoch : 0;
    variable->is_disputed = false;
}

static bool is_written(const td_replica *replica, const td_variable *variable) {
    return variable && variable->written_in == replica->job->group->epoch;
}

bool td_replica_has_writes(const td_replica *replica) {
    for (size_t i = 0; i < variable_count(replica); i++)
        if (is_written(replica, shared_variable(replica, i)))
            return true;
    return false;
}

static td_status add_to_checksum(td_job *job, const td_variable *variable, int64_t *sum) {
    td_tensor *plain = NULL;
    TD_TRY(td_tensor_to_host(job, variable->value, &plain));
    *sum = (int64_t)(XXH3_64bits_withSeed(plain->data, td_tensor_bytes(plain), (uint64_t)*sum) | 1);
    td_tensor_release(plain);
    return td_job_poll(job);
}

td_status td_replica_checksum(const td_replica *replica, int64_t *sum) {
    for (size_t i = 0; i < variable_count(replica); i++) {
        const td_variable *variable = shared_variable(replica, i);
        if (variable)
            TD_TRY(add_to_checksum(replica->job, variable, sum));
    }
    return TD_OK;
}

/* Makes a tensor of this member's claims. The caller releases it, whatever the status. */
static td_status list_claims(const td_replica *replica, td_tensor **list) {
    td_job *job = replica->job;
    size_t count = variable_count(replica);
    TD_TRY(td_tensor_create(job, TD_INT64, &TD_SHAPE((int64_t)count, 2), list));
    claim *claims = (*list)->data;
    for (size_t i = 0; i < count; i++) {
        const td_variable *variable = shared_variable(replica, i);
        claims[i] = (claim){NOT_WRITTEN};
        if (!is_written(replica, variable))
            continue;
        claims[i].strength = variable->is_disputed ? DISPUTED : WRITTEN;
        TD_TRY(add_to_checksum(job, variable, &claims[i].checksum));
    }
    return TD_OK;
}

static void weigh_claim(source *from, int rank, claim other) {
    if (other.strength > from->best.strength)
        *from = (source){.rank = rank, .rival = -1, .best = other};
    else if (other.strength == from->best.strength && other.checksum != from->best.checksum)
        from->rival = rank;
}

static td_status choose_sources(const td_replica *replica, td_tensor *own, const bool *has_writes,
                                source *sources) {
    td_job *job = replica->job;
    for (int rank = 0; rank < job->group->size; rank++) {
        if (!has_writes[rank])
            continue;
        td_tensor *list = NULL;
        TD_TRY(td_group_share(job, rank, own, &list));
        size_t count = TD_MIN(variable_count(replica), td_tensor_bytes(list) / sizeof(claim));
        for (size_t i = 0; i < count; i++)
            weigh_claim(&sources[i], rank, ((const claim *)list->data)[i]);
        td_tensor_release(list);
    }
    return TD_OK;
}

static td_status refuse_conflicts(const td_replica *replica, const source *sources) {
    td_status status = TD_OK;
    for (size_t i = 0; i < variable_count(replica); i++) {
        td_variable *variable = shared_variable(replica, i);
        if (!variable || sources[i].rival < 0)
            continue;
        variable->is_disputed = true;
        if (status == TD_OK)
            status = TD_FAIL(&replica->job->error, TD_FAILED_PRECONDITION,
                             "the writes of ranks %d and %d conflict: they gave '%s' different "
                             "values; repeat the write or the restore that is to count",
                             sources[i].rank, sources[i].rival, variable->name);
    }
    return status;
}

static td_status fetch_variable(td_job *job, int rank, const td_variable *variable,
                                td_tensor **copy) {
    const td_tensor *old = variable->value;
    td_tensor *plain = NULL;
    TD_TRY(td_group_share(job, rank, variable->value, &plain));
    td_status status = TD_OK;
    if (plain->dtype == old->dtype && td_shape_equal(&plain->shape, &old->shape))
        status = td_tensor_convert(job, plain, old->format, old->placement, copy);
    else
        status = TD_FAIL(&job->error, TD_INVALID_ARGUMENT, "'%s' is %s%s here, and %s%s on rank %d",
                         variable->name, td_dtype_name(old->dtype), td_shape_text(&old->shape).text,
                         td_dtype_name(plain->dtype), td_shape_text(&plain->shape).text, rank);
    td_tensor_release(plain);
    return status;
}

static td_status fetch_variables(const td_replica *replica, const source *sources,
                                 td_tensor **copies) {
    for (size_t i = 0; i < variable_count(replica); i++) {
        const td_variable *variable = shared_variable(replica, i);
        if (variable)
            TD_TRY(fetch_variable(replica->job, sources[i].rank, variable, &copies[i]));
    }
    return TD_OK;
}

static void adopt_variables(const td_replica *replica, const source *sources,
                            td_tensor *const *copies) {
    td_named_model *named = replica->named;
    for (size_t i = 0; i < variable_count(replica); i++) {
        td_variable *variable = shared_variable(replica, i);
        if (!variable)
            continue;
        if (sources[i].rank != replica->job->group->rank)
            td_variable_set(variable, copies[i]);
        variable->is_overwritten |= sources[i].best.strength != NOT_WRITTEN;
        variable->written_in = 0;
    }
    td_model_forget_plans(named->model);
    td_named_model_drop_generators(named);
    named->has_unchecked_state = named->trainer != NULL;
    named->replica.is_equal = true;
    named->replica.runs = 1;
}

td_status td_replica_equalize(const td_replica *replica, int furthest, const bool *has_writes) {
    td_job *job = replica->job;
    size_t count = variable_count(replica);
    source *sources = td_arena_alloc(replica->arena, count, sizeof *sources, &job->error);
    td_tensor **copies = td_arena_alloc(replica->arena, count, sizeof *copies, &job->error);
    if (!sources || !copies)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        sources[i] = (source){.rank = furthest, .rival = -1};

    td_tensor *claims = NULL;
    td_status status = list_claims(replica, &claims);
    if (status == TD_OK)
        status = choose_sources(replica, claims, has_writes, sources);
    td_tensor_release(claims);
    if (status == TD_OK)
        status = refuse_conflicts(replica, sources);
    if (status == TD_OK)
        status = fetch_variables(replica, sources, copies);
    status = td_group_vote(job, status);
    if (status == TD_OK) {
        adopt_variables(replica, sources, copies);
        job->group->has_voted = false;
    }
    td_tensors_release(copies, count);
    return status;
}
