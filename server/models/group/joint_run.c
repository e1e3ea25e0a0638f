/* Runs in a group. Each member has its own copy of a model's variables, and these steps keep the
 * copies equal without sending them at every run:
 *
 * 1. Prove. Analysis (compute/graph/replicas.h) shows that the graph turns equal variables into
 *    equal ones. The proof is kept until a client writes a variable or changes `per_replica`.
 * 2. Compare. The members swap a few words: hashes of the graph (fingerprint.h), the trainer's
 * step, and whether the variables are known to be equal. Now and then a checksum of them goes too.
 * 3. Equalize, if any member's variables are not known to be equal, as after joining, a write or a
 *    restore; see equalize.h.
 * 4. Run, with rank 0's values for the `broadcast` inputs.
 * 5. Vote, before the commit, so that all members commit or none does.
 *
 * Every member must begin the same collectives in the same order. So each decision after step 2 is
 * made from the swapped words, which all members see alike, and a member that fails alone still
 * votes. */
#include "server/models/group/joint_run.h"

#include "compute/autograd/grad_variable.h"
#include "compute/graph/replicas.h"
#include "compute/train/trainer.h"
#include "server/models/group/fingerprint.h"

#include <string.h>

#define MOST_PATH_SHOWN 12

/* The words that members compare. A CHECKSUM of 0 means that none was taken. */
enum { IS_STALE, HAS_WRITES, STEP, FINGERPRINT, DETAILS, CHECKSUM, WORD_COUNT };

static bool involves_others(const td_loaded_graph *graph) {
    for (size_t i = 0; i < graph->ir.input_count; i++)
        if (graph->desc->inputs[i].broadcast)
            return true;
    return graph->has_effects || graph->ir.update_count > 0;
}

td_status td_joint_run_decide(td_job *job, td_named_model *named, bool evaluates, bool *is_joint) {
    const td_loaded_graph *graph = td_model_graph(named->model);
    *is_joint = false;
    if (td_named_model_is_shared(named)) {
        if (job->group && graph->has_effects)
            return TD_FAIL(&job->error, TD_UNSUPPORTED,
                           "a published model cannot take part in a group; load it as a graph");
        job->group = NULL; /* Other sessions share its plans, so they must not be for a group. */
        return TD_OK;
    }
    /* Plans and proofs are for one group, and the session may have joined another, or left. */
    uint64_t epoch = job->group ? job->group->epoch : 0;
    if (named->replica.epoch != epoch) {
        td_model_forget_plans(named->model);
        named->replica = (td_replica_state){.epoch = epoch};
    }
    if (!job->group || evaluates)
        return TD_OK;
    *is_joint =
        involves_others(graph) || (graph->variable_count > 0 && !td_group_is_dissolved(job->group));
    job->group->has_voted = false;
    return TD_OK;
}

/* The message has the start of the path by which the variable comes to differ, and its end. */
static td_status refuse_divergence(const td_replica *replica, const td_replica_labels *labels,
                                   const td_value *variable) {
    td_error *error = &replica->job->error;
    td_strings path;
    TD_TRY(td_divergence_path(labels, variable, replica->arena, &path, error));
    td_error_set(error, "the variable '%s' would diverge between replicas: %s", variable->name,
                 path.items[0]);
    for (size_t i = 1; i < path.count; i++) {
        if (path.count - i < MOST_PATH_SHOWN)
            td_error_append(error, " -> %s", path.items[i]);
        else if (i == 1)
            td_error_append(error, " -> ...");
    }
    td_error_append(error, "; all-reduce on the way, or name it in per_replica");
    return TD_FAILED_PRECONDITION;
}

static td_status prove(const td_replica *replica) {
    td_named_model *named = replica->named;
    const td_loaded_graph *graph = td_model_graph(named->model);
    td_replica_state *state = &named->replica;
    uint64_t per_replica_hash = td_hash_name_set(replica->per_replica);
    if (state->is_proved && state->per_replica_hash == per_replica_hash)
        return TD_OK;
    if (replica->job->group->size > 1) {
        td_replica_labels labels;
        TD_TRY(td_analyze_replicas(replica->job, graph, td_model_variables(named->model),
                                   replica->per_replica, replica->arena, &labels));
        for (size_t i = 0; i < graph->variable_count; i++)
            if (labels.causes[graph->variables[i]->id])
                return refuse_divergence(replica, &labels, graph->variables[i]);
    }
    *state = (td_replica_state){.epoch = state->epoch,
                                .runs = state->runs,
                                .is_proved = true,
                                .per_replica_hash = per_replica_hash,
                                .fingerprint = td_hash_graph_fingerprint(graph, per_replica_hash)};
    /* A trainer's members apply the same sums, whatever computed them. */
    if (!named->trainer && graph->ir.update_count > 0)
        state->details = td_hash_graph_details(graph, 0);
    return TD_OK;
}

static td_status compare(const td_replica *replica, const double *rate) {
    const td_named_model *named = replica->named;
    const td_replica_state *state = &named->replica;
    int64_t words[WORD_COUNT] = {[IS_STALE] = !state->is_equal,
                                 [HAS_WRITES] = !state->is_equal && td_replica_has_writes(replica),
                                 [STEP] = named->trainer ? td_trainer_step(named->trainer) : 0,
                                 [FINGERPRINT] =
                                     (int64_t)td_hash_number(rate ? *rate : -1, state->fingerprint),
                                 [DETAILS] = (int64_t)state->details};
    int64_t every = replica->job->group->checksum_every;
    if (state->may_drift || (every > 0 && (state->runs + 1) % every == 0))
        TD_TRY(td_replica_checksum(replica, &words[CHECKSUM]));
    return td_group_compare(replica->job, words, WORD_COUNT);
}

/* The words are copied out, since they last only until the next collective. */
static td_status equalize(const td_replica *replica, int furthest) {
    const td_group *group = replica->job->group;
    bool has_writes[TD_MAX_REPLICAS];
    for (int rank = 0; rank < group->size; rank++)
        has_writes[rank] = td_group_words(group, rank)[HAS_WRITES] != 0;
    return td_replica_equalize(replica, furthest, has_writes);
}

static td_status reconcile(const td_replica *replica) {
    const td_group *group = replica->job->group;
    td_error *error = &replica->job->error;
    td_replica_state *state = &replica->named->replica;
    const int64_t *first = td_group_words(group, 0);
    int furthest = 0; /* the lowest rank with the highest step */
    int drifted = 0;  /* a rank whose checksum is not rank 0's, or 0 */
    bool is_stale = false;
    for (int rank = 0; rank < group->size; rank++) {
        const int64_t *words = td_group_words(group, rank);
        if (words[FINGERPRINT] != first[FINGERPRINT])
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "the replicas disagree: ranks 0 and %d differ in their graph, "
                           "optimizer, lr or per_replica",
                           rank);
        state->may_drift |= words[DETAILS] != first[DETAILS];
        is_stale |= words[IS_STALE] != 0;
        if (words[STEP] > td_group_words(group, furthest)[STEP])
            furthest = rank;
        if (words[CHECKSUM] && first[CHECKSUM] && words[CHECKSUM] != first[CHECKSUM])
            drifted = rank;
    }
    if (is_stale)
        return equalize(replica, furthest);
    state->is_equal = drifted == 0;
    if (drifted)
        return TD_FAIL(error, TD_DATA_LOSS,
                       "the variables of ranks 0 and %d have drifted apart; the next run makes "
                       "them equal again",
                       drifted);
    return TD_OK;
}

td_status td_joint_run_begin(const td_joint_run *joint, const double *rate) {
    const td_replica *replica = &joint->replica;
    TD_TRY(prove(replica));
    TD_TRY(compare(replica, rate));
    replica->named->replica.runs++;
    return reconcile(replica);
}

/* Finds an input's feed, or adds one of the session's variable. `feeds` is the run's, with room. */
static td_status find_feed(td_job *job, const td_scope *session, const char *input, td_run *run,
                           td_feed *feeds, td_feed **feed) {
    for (size_t i = 0; i < run->feed_count; i++) {
        *feed = &feeds[i];
        if (strcmp(feeds[i].name, input) == 0)
            return TD_OK;
    }
    td_variable *variable = td_scope_find(session, input);
    if (!variable)
        return TD_FAIL(&job->error, TD_NOT_FOUND, "there is no variable \"%.200s\"", input);
    *feed = &feeds[run->feed_count++];
    **feed = (td_feed){.name = input, .variable = variable};
    return td_variable_refresh(job, variable);
}

td_status td_joint_run_feed(td_joint_run *joint, const td_scope *session, td_run *run) {
    td_job *job = joint->replica.job;
    td_arena *arena = joint->replica.arena;
    const td_model *model = joint->replica.named->model;
    const td_graph_desc *desc = td_model_graph(model)->desc;
    td_feed *feeds =
        td_arena_alloc(arena, run->feed_count + desc->input_count, sizeof *feeds, &job->error);
    joint->broadcasts = td_arena_alloc(arena, desc->input_count, sizeof(td_tensor *), &job->error);
    if (!feeds || !joint->broadcasts)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < run->feed_count; i++) {
        feeds[i] = run->feeds[i];
        if (td_scope_find_local(td_model_variables(model), feeds[i].name))
            return TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                           "'%s' is a variable, which a group's run cannot be fed", feeds[i].name);
    }
    run->feeds = feeds;
    for (size_t i = 0; i < desc->input_count; i++) {
        if (!desc->inputs[i].broadcast)
            continue;
        td_feed *feed = NULL;
        TD_TRY(find_feed(job, session, desc->inputs[i].name, run, feeds, &feed));
        td_tensor *own = feed->variable ? feed->variable->value : feed->value;
        TD_TRY(td_group_share(job, 0, own, &joint->broadcasts[i]));
        *feed = (td_feed){.name = feed->name, .value = joint->broadcasts[i]};
    }
    return TD_OK;
}

td_status td_joint_run_end(td_joint_run *joint, td_status status) {
    td_named_model *named = joint->replica.named;
    if (joint->broadcasts)
        td_tensors_release(joint->broadcasts, td_model_graph(named->model)->desc->input_count);
    if (status == TD_DATA_LOSS)
        named->replica.is_equal = false; /* A GPU's commit can fail after the vote. */
    return td_group_vote(joint->replica.job, status);
}
