#include "server/methods/support/replica_run.h"

#include "compute/collective/group.h"
#include "compute/graph/replicas.h"
#include "compute/train/trainer.h"
#include "server/models/group/equalize.h"
#include "server/rpc/arguments.h"

#include <xxhash.h>

#define MOST_PATH_SHOWN 12

/* What members compare at the start of a run. */
enum { IS_STALE, HAS_WRITES, STEP, FINGERPRINT, DETAILS, CHECKSUM, WORDS };

typedef struct {
    td_request *request;
    td_job *job;
    td_named_model *named;
    const td_loaded_graph *graph;
    td_strings own;
    uint64_t own_hash;
} joint_run;

td_status td_read_per_replica(td_request *request, td_strings *own) {
    const td_object *list = td_object_get(request->arguments, "per_replica");
    *own = (td_strings){.count = td_object_count(list)};
    if (list && !(own->items = td_object_strings(list, request->arena, request->error)))
        return TD_RESOURCE_EXHAUSTED;
    return TD_OK;
}

static uint64_t mix(uint64_t hash, const void *data, size_t size) {
    return XXH3_64bits_withSeed(data, size, hash);
}

static uint64_t mix_text(uint64_t hash, const char *text) {
    return mix(hash, text, strlen(text));
}

static uint64_t mix_attr(uint64_t hash, const td_attr *attr) {
    if (attr->type == TD_ATTR_INT || attr->type == TD_ATTR_FLOAT)
        return mix(hash, &attr->integer, sizeof attr->integer);
    return attr->type == TD_ATTR_STRING ? mix_text(hash, attr->string) : hash;
}

/* Analysis takes all members to run one graph. This catches the usual ways not to. */
static uint64_t fingerprint_of(const joint_run *r) {
    uint64_t hash = r->own_hash;
    for (size_t i = 0; i < r->graph->variable_count; i++)
        hash = mix_text(hash, r->graph->variables[i]->name);
    for (size_t i = 0; i < r->graph->ir.node_count; i++) {
        const td_node *node = r->graph->ir.nodes[i];
        hash = mix_text(hash, node->op->name);
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            hash = mix_attr(hash, attr);
    }
    return hash;
}

static uint64_t mix_details(uint64_t hash, const td_loaded_graph *graph);

static uint64_t mix_attr_details(uint64_t hash, const td_attr *attr) {
    if (attr->type == TD_ATTR_INTS)
        return mix(hash, attr->ints.items, attr->ints.count * sizeof *attr->ints.items);
    if (attr->type == TD_ATTR_FLOATS)
        return mix(hash, attr->floats.items, attr->floats.count * sizeof *attr->floats.items);
    if (attr->type == TD_ATTR_TENSOR) {
        const td_tensor *tensor = attr->loaded;
        return td_host_can_read(tensor) ? mix(hash, tensor->data, td_tensor_bytes(tensor)) : hash;
    }
    return attr->type == TD_ATTR_GRAPH ? mix_details(hash, td_graph_of(attr))
                                       : mix_attr(hash, attr);
}

/* Members may differ in these on purpose, as in the offset of a shard. */
static uint64_t mix_details(uint64_t hash, const td_loaded_graph *graph) {
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        hash = mix_text(hash, node->op->name);
        for (size_t k = 0; k < td_node_operand_count(node); k++)
            hash = node->inputs[k] ? mix(hash, &node->inputs[k]->id, sizeof(size_t)) : hash + 1;
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            hash = mix_attr_details(hash, attr);
    }
    for (size_t i = 0; i < graph->ir.update_count; i++)
        hash = mix(hash, &graph->ir.updates[i].value->id, sizeof(size_t));
    return hash;
}

static td_status refuse_divergence(const joint_run *r, const td_replica_labels *labels,
                                   const td_value *variable) {
    td_error *error = r->request->error;
    td_strings path;
    TD_TRY(td_divergence_path(labels, variable, r->request->arena, &path, error));
    td_error_set(error, "the variable '%s' would diverge between replicas: %s", variable->name,
                 path.items[0]);
    for (size_t i = 1; i < path.count; i++)
        if (path.count - i < MOST_PATH_SHOWN)
            td_error_append(error, " -> %s", path.items[i]);
        else if (i == 1)
            td_error_append(error, " -> ...");
    td_error_append(error, "; all-reduce on the way, or name it in per_replica");
    return TD_FAILED_PRECONDITION;
}

static td_status prove(const joint_run *r) {
    td_replica_state *state = &r->named->replica;
    if (state->is_proved && state->per_replica_hash == r->own_hash)
        return TD_OK;
    if (r->job->group->size > 1) {
        td_replica_labels labels;
        TD_TRY(td_analyze_replicas(r->job, r->graph, td_model_variables(r->named->model), r->own,
                                   r->request->arena, &labels));
        for (size_t i = 0; i < r->graph->variable_count; i++)
            if (labels.causes[r->graph->variables[i]->id])
                return refuse_divergence(r, &labels, r->graph->variables[i]);
    }
    *state = (td_replica_state){state->epoch, state->runs, .is_proved = true,
                                .per_replica_hash = r->own_hash, .fingerprint = fingerprint_of(r)};
    /* A trainer's members apply the same sums, whatever computed them. */
    if (!r->named->trainer && r->graph->ir.update_count > 0)
        state->details = mix_details(0, r->graph);
    return TD_OK;
}

static td_replica replica_of(const joint_run *r) {
    return (td_replica){r->job, r->request->arena, r->named, r->own};
}

static td_status equalize(const joint_run *r, int furthest) {
    const td_group *group = r->job->group;
    bool *has_writes =
        td_arena_alloc(r->request->arena, (size_t)group->size, sizeof(bool), &r->job->error);
    if (!has_writes)
        return TD_RESOURCE_EXHAUSTED;
    for (int rank = 0; rank < group->size; rank++)
        has_writes[rank] = td_group_words(group, rank)[HAS_WRITES] != 0;
    td_replica replica = replica_of(r);
    return td_replica_equalize(&replica, furthest, has_writes);
}

/* Each member sees the same words, so all of them take the same way out of this. */
static td_status reconcile(const joint_run *r) {
    td_group *group = r->job->group;
    const int64_t *first = td_group_words(group, 0);
    int source = 0, deviant = 0;
    bool is_stale = false;
    for (int rank = 0; rank < group->size; rank++) {
        const int64_t *words = td_group_words(group, rank);
        if (words[FINGERPRINT] != first[FINGERPRINT])
            return TD_FAIL(
                &r->job->error, TD_INVALID_ARGUMENT,
                "the replicas disagree: ranks 0 and %d differ in their graph, optimizer, "
                "lr or per_replica",
                rank);
        r->named->replica.may_drift |= words[DETAILS] != first[DETAILS];
        is_stale |= words[IS_STALE] != 0;
        if (words[STEP] > td_group_words(group, source)[STEP])
            source = rank;
        if (words[CHECKSUM] && first[CHECKSUM] && words[CHECKSUM] != first[CHECKSUM])
            deviant = rank;
    }
    if (is_stale)
        return equalize(r, source);
    r->named->replica.is_equal = !deviant;
    return deviant ? TD_FAIL(&r->job->error, TD_DATA_LOSS,
                             "the variables of ranks 0 and %d have drifted apart; the next run "
                             "makes them equal again",
                             deviant)
                   : TD_OK;
}

static td_status open_run(joint_run *r) {
    td_replica_state *state = &r->named->replica;
    TD_TRY(td_read_per_replica(r->request, &r->own));
    for (size_t i = 0; i < r->own.count; i++)
        r->own_hash += mix_text(0, r->own.items[i]);
    TD_TRY(prove(r));
    double rate = td_get_number(r->request->arguments, "lr", -1);
    int64_t every = r->job->group->checksum_every;
    td_replica replica = replica_of(r);
    int64_t words[WORDS] = {[IS_STALE] = !state->is_equal,
                            [HAS_WRITES] = !state->is_equal && td_replica_has_writes(&replica),
                            [STEP] = r->named->trainer ? td_trainer_step(r->named->trainer) : 0,
                            [FINGERPRINT] = (int64_t)mix(state->fingerprint, &rate, sizeof rate)};
    words[DETAILS] = (int64_t)state->details;
    if (state->may_drift || (every > 0 && (state->runs + 1) % every == 0))
        TD_TRY(td_replica_checksum(&replica, &words[CHECKSUM]));
    TD_TRY(td_group_compare(r->job, words, WORDS));
    state->runs++;
    return reconcile(r);
}

static bool involves_others(const td_loaded_graph *graph) {
    for (size_t i = 0; i < graph->ir.input_count; i++)
        if (graph->desc->inputs[i].broadcast)
            return true;
    return graph->has_effects || graph->ir.update_count > 0;
}

td_status td_replica_run_begin(td_request *request, td_named_model *named, bool evaluates,
                               bool *is_joint) {
    td_job *job = &request->job;
    joint_run r = {request, job, named, td_model_graph(named->model)};
    if (td_named_model_is_shared(named)) {
        if (job->group && r.graph->has_effects)
            return TD_FAIL(request->error, TD_UNSUPPORTED,
                           "a published model cannot take part in a group; load it as a graph");
        job->group = NULL; /* Its plans are other sessions' too. */
        return TD_OK;
    }
    uint64_t epoch = job->group ? job->group->epoch : 0;
    if (named->replica.epoch != epoch) {
        td_named_model_written(named);
        named->replica = (td_replica_state){epoch};
    }
    if (!job->group || evaluates)
        return TD_OK;
    *is_joint = involves_others(r.graph) ||
                (r.graph->variable_count > 0 && !td_group_is_dissolved(job->group));
    job->group->has_voted = false;
    return *is_joint ? open_run(&r) : TD_OK;
}

static td_status broadcast_feed(td_request *request, td_feed *feed) {
    td_tensor *copy = NULL;
    TD_TRY(td_group_share(&request->job, 0, feed->variable ? feed->variable->value : feed->value,
                          &copy));
    TD_TRY(td_request_hold_tensor(request, copy));
    *feed = (td_feed){feed->name, copy};
    return TD_OK;
}

td_status td_replica_run_feed(td_request *request, const td_named_model *named, td_run *run) {
    const td_loaded_graph *graph = td_model_graph(named->model);
    td_feed *feeds = td_arena_alloc(request->arena, run->feed_count + graph->ir.input_count,
                                    sizeof *feeds, request->error);
    if (!feeds)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < run->feed_count; i++) {
        feeds[i] = run->feeds[i];
        if (td_scope_find_local(td_model_variables(named->model), feeds[i].name))
            return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                           "'%s' is a variable, which a group's run cannot be fed", feeds[i].name);
    }
    run->feeds = feeds;
    for (size_t i = 0; i < graph->ir.input_count; i++) {
        const td_port *port = &graph->desc->inputs[i];
        size_t at = 0;
        if (!port->broadcast)
            continue;
        while (at < run->feed_count && strcmp(feeds[at].name, port->name) != 0)
            at++;
        if (at == run->feed_count) {
            feeds[run->feed_count++].name = port->name;
            TD_TRY(td_request_variable(request, port->name, &feeds[at].variable));
        }
        TD_TRY(broadcast_feed(request, &feeds[at]));
    }
    return TD_OK;
}
