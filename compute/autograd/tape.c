/*     variable --> result of a record --> sources of its operands --> leaves, or earlier results
 *
 * A record keeps what ran and the tensors that it read, but no gradient code: that is emitted when
 * a backward pass gets there (replay_backward.h). A pass has four stages.
 *
 * 1. find_records walks back from the loss, and counts for each record the operands of later
 *    records that read its results.
 * 2. propagate takes a record once all of those have contributed, and turns the gradients of its
 *    results into contributions to its sources.
 * 3. deliver gives each leaf the sum of its contributions (leaf.h).
 * 4. end_pass clears what the pass left in the records. After a success it also empties them,
 *    unless the client retains the graph. An empty record is "spent".
 *
 * Chains of records can be very long, so neither a pass nor a release recurses. They keep their
 * work in lists that run through the records. */
#include "compute/autograd/tape.h"

#include "compute/autograd/differentiate.h"
#include "compute/autograd/replay_backward.h"
#include "compute/core/kernel.h"
#include "compute/plan/argument.h"

#include <string.h>
#include <sys/queue.h>

#define MOST_QUICK_RELEASES 32

/* One of a record's results; a variable that holds it has this for its `tracking`. */
typedef struct {
    td_record *record;
    td_dtype dtype;
    td_sum *contributions; /* during a backward pass */
} result_slot;

/* Where the gradient of an operand goes: to one of the two, or nowhere. */
typedef struct {
    td_leaf *leaf;
    result_slot *result;
} source;

/* Its lists follow it in the same block. */
struct td_record {
    size_t references;
    td_computation computation; /* emptied once it is spent */
    td_operation *operation;
    td_model *model;
    source *sources;
    result_slot *results;
    bool spent;

    SLIST_ENTRY(td_record) reached_link; /* among the records that a pass has found */
    SLIST_ENTRY(td_record) work_link;    /* among those ready to propagate, or else to be freed */
    size_t waiting;                      /* for how many gradients from reached records */
};

SLIST_HEAD(record_list, td_record);

static void forget_result(void *tracking) {
    td_record_release(((result_slot *)tracking)->record);
}

static source source_of(const td_variable *variable) {
    bool recorded = variable && variable->forget == forget_result;
    return (source){td_leaf_of(variable), recorded ? variable->tracking : NULL};
}

bool td_variable_requires_gradient(const td_variable *variable) {
    if (!variable || !variable->tracking)
        return false;
    source found = source_of(variable);
    return found.leaf || found.result;
}

/* Lets go of all that the record holds. Records that nothing else held are put on `orphans`. */
static void empty_record(td_record *record, struct record_list *orphans) {
    td_computation *computation = &record->computation;
    for (size_t i = 0; i < computation->operand_count; i++) {
        td_leaf_release(record->sources[i].leaf);
        td_record *earlier = record->sources[i].result ? record->sources[i].result->record : NULL;
        if (earlier && --earlier->references == 0)
            SLIST_INSERT_HEAD(orphans, earlier, work_link);
    }
    td_tensors_release(computation->operands, computation->operand_count);
    td_tensor_release(computation->random);
    td_operation_release(record->operation);
    td_model_release(record->model);
    *computation = (td_computation){0};
    record->operation = NULL;
    record->model = NULL;
    record->spent = true;
}

static void free_orphans(struct record_list *orphans) {
    while (!SLIST_EMPTY(orphans)) {
        td_record *record = SLIST_FIRST(orphans);
        SLIST_REMOVE_HEAD(orphans, work_link);
        empty_record(record, orphans);
        td_free(record);
    }
}

void td_record_release(td_record *record) {
    if (record && --record->references == 0) {
        struct record_list orphans = SLIST_HEAD_INITIALIZER(orphans);
        SLIST_INSERT_HEAD(&orphans, record, work_link);
        free_orphans(&orphans);
    }
}

/* A model, or an op with a graph, has plans and weights to free. */
static bool holds_a_graph(const td_record *record) {
    const td_node *node = record->computation.node;
    for (const td_attr *attr = node ? node->attrs : NULL; attr && attr->name; attr++)
        if (td_graph_of(attr))
            return true;
    return record->model != NULL;
}

/* Goes through the release on the counts of references alone, and then restores them. */
static bool is_quick_to_release(td_record *first) {
    td_record *released[MOST_QUICK_RELEASES] = {first};
    size_t count = 1, done = 0;
    bool is_quick = true;
    while (done < count && is_quick) {
        td_record *record = released[done++];
        if (--record->references > 0)
            continue;
        size_t operands = record->computation.operand_count;
        is_quick = operands <= MOST_QUICK_RELEASES - count && !holds_a_graph(record);
        for (size_t i = 0; i < operands && is_quick; i++)
            if (record->sources[i].result)
                released[count++] = record->sources[i].result->record;
    }
    while (done > 0)
        released[--done]->references++;
    return is_quick;
}

bool td_variable_is_quick_to_untrack(const td_variable *variable) {
    source found = source_of(variable);
    if (found.leaf)
        return TAILQ_EMPTY(&found.leaf->hooks);
    return !found.result || is_quick_to_release(found.result->record);
}

static td_record *make_record(td_job *job, size_t operands, size_t results, td_tensor *random) {
    size_t bytes = sizeof(td_record) +
                   (operands * (sizeof(source) + sizeof(td_tensor *) + sizeof(bool))) +
                   (results * (sizeof(result_slot) + sizeof(td_value *)));
    td_record *record = td_alloc_zeroed(job->account, 1, bytes, &job->error);
    if (!record)
        return NULL;
    td_computation *computation = &record->computation;
    record->references = 1;
    record->results = (result_slot *)(record + 1);
    record->sources = (source *)(record->results + results);
    computation->operands = (td_tensor **)(record->sources + operands);
    computation->results = (const td_value **)(computation->operands + operands);
    computation->wanted = (bool *)(computation->results + results);
    computation->operand_count = operands;
    computation->result_count = results;
    computation->random = td_tensor_retain(random);
    for (size_t i = 0; i < results; i++)
        record->results[i].record = record;
    return record;
}

static void set_operand(td_record *record, size_t position, td_tensor *value,
                        const td_variable *variable) {
    source from = source_of(variable);
    record->sources[position] = from;
    if (from.leaf)
        td_leaf_retain(from.leaf);
    if (from.result)
        from.result->record->references++;
    record->computation.operands[position] = td_tensor_retain(value);
    record->computation.wanted[position] = from.leaf || from.result;
}

td_status td_record_operation(td_job *job, td_operation *operation, td_variable *const *sources,
                              td_tensor *const *operands, const td_eager_options *options,
                              td_record **record) {
    const td_node *node = td_operation_node(operation);
    size_t count = node->input_count + node->capture_count;
    bool wanted = false;
    for (size_t i = 0; i < count; i++)
        wanted |= td_variable_requires_gradient(sources[i]) && td_gradient_enters(node, i);
    *record = NULL;
    if (!wanted)
        return TD_OK;
    *record = make_record(job, count, node->output_count, options->random);
    if (!*record)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        set_operand(*record, i, operands[i], td_gradient_enters(node, i) ? sources[i] : NULL);
    (*record)->operation = td_operation_retain(operation);
    (*record)->computation.node = node;
    if (options->variant && strcmp(options->variant, TD_REFERENCE) == 0)
        (*record)->computation.variant = TD_REFERENCE;
    return TD_OK;
}

static td_status refuse_recorded_write(const td_variable *variable, td_error *error) {
    return TD_FAIL(error, TD_FAILED_PRECONDITION,
                   "'%s' is trainable, so a recorded result cannot be written to it; "
                   "pass grad: false",
                   variable->name);
}

/* Gives the record the graph's inputs and then its variables, as the run will find them. */
static td_status take_run_operands(td_job *job, td_record *record, const td_run *run) {
    const td_loaded_graph *graph = record->computation.graph;
    td_map feeds = {.account = job->account};
    td_status status = TD_OK;
    for (size_t i = 0; i < run->feed_count && status == TD_OK; i++)
        status = td_map_put(&feeds, run->feeds[i].name, (void *)&run->feeds[i], &job->error);
    for (size_t i = 0; i < record->computation.operand_count && status == TD_OK; i++) {
        const char *name = td_computation_operand(graph, i)->name;
        const td_feed *feed = td_map_get(&feeds, name);
        const td_variable *variable =
            feed ? feed->variable : td_model_look_up(record->model, run, name);
        td_tensor *inline_value = feed ? feed->value : NULL;
        set_operand(record, i, variable ? variable->value : inline_value, variable);
    }
    td_map_clear(&feeds);
    return status;
}

static td_status check_updates(const td_record *record, td_error *error) {
    const td_loaded_graph *graph = record->computation.graph;
    for (size_t i = 0; i < graph->ir.update_count; i++) {
        const td_leaf *leaf = record->sources[graph->ir.updates[i].target->id].leaf;
        if (leaf)
            return refuse_recorded_write(leaf->variable, error);
    }
    return TD_OK;
}

td_status td_record_run(td_job *job, td_model *model, const td_run *run, td_record **record) {
    const td_loaded_graph *graph = td_model_graph(model);
    size_t count = graph->ir.input_count + graph->variable_count;
    td_record *made = make_record(job, count, run->fetch_count, run->random);
    *record = NULL;
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    made->model = td_model_retain(model);
    made->computation.graph = graph;
    made->computation.optimize = td_model_is_optimized(model);
    for (size_t i = 0; i < run->fetch_count; i++)
        made->computation.results[i] = td_map_get(&graph->names, run->fetches[i]);
    td_status status = take_run_operands(job, made, run);
    if (status == TD_OK)
        status = check_updates(made, &job->error);
    if (status == TD_OK && memchr(made->computation.wanted, true, count))
        *record = made;
    else
        td_record_release(made);
    return status;
}

/* Whether the record is of an op that quantizes, or that reads a recorded quantized value. */
static bool gives_quantized_results(const td_record *record) {
    const td_computation *computation = &record->computation;
    if (!computation->node)
        return false;
    for (size_t i = 0; i < computation->operand_count; i++)
        if (computation->wanted[i] && td_dtype_in(computation->operands[i]->dtype, TD_QUANTIZED))
            return true;
    return td_slot_is_quantized(&computation->node->op->outputs[0]);
}

bool td_record_tracks(const td_record *record, const td_tensor *result) {
    if (!record || !result)
        return false;
    return td_dtype_in(result->dtype, TD_FLOATS) ||
           (td_dtype_in(result->dtype, TD_QUANTIZED) && gives_quantized_results(record));
}

td_status td_record_check_store(const td_record *record, const td_tensor *result,
                                const td_variable *variable, td_error *error) {
    bool refused = td_record_tracks(record, result) && td_leaf_of(variable);
    return refused ? refuse_recorded_write(variable, error) : TD_OK;
}

void td_record_store(td_record *record, size_t position, td_tensor *result, td_variable *variable) {
    td_variable_set(variable, result);
    td_variable_written(variable);
    if (!td_record_tracks(record, result))
        return;
    record->references++;
    record->results[position].dtype = td_gradient_dtype(result->dtype);
    variable->tracking = &record->results[position];
    variable->forget = forget_result;
}

/* One backward pass. It holds a reference to each record that it has reached. */
typedef struct {
    td_job *job;
    struct record_list reached;
    SLIST_HEAD(, td_leaf) leaves; /* those with contributions */
    size_t leaf_count;
} pass;

static td_status refuse_spent(td_job *job) {
    return TD_FAIL(&job->error, TD_FAILED_PRECONDITION,
                   "an earlier backward pass has freed what the loss was computed from; "
                   "give that pass retain_graph: true");
}

/* Finds every record behind `root`, and how many gradients each must wait for. */
static td_status find_records(pass *state, td_record *root) {
    SLIST_INSERT_HEAD(&state->reached, root, reached_link);
    root->references++;
    td_record *record = NULL;
    SLIST_FOREACH (record, &state->reached, reached_link) {
        if (record->spent)
            return refuse_spent(state->job);
        for (size_t i = 0; i < record->computation.operand_count; i++) {
            const result_slot *from = record->sources[i].result;
            if (from && from->record->waiting++ == 0) {
                from->record->references++;
                SLIST_INSERT_AFTER(record, from->record, reached_link);
            }
        }
    }
    return TD_OK;
}

static td_status contribute(pass *state, source to, td_tensor *gradient) {
    if (to.result)
        return td_sum_add(state->job, &to.result->contributions, gradient);
    if (!to.leaf->variable) /* It was dropped or frozen after it was read. */
        return TD_OK;
    bool first = !to.leaf->contributions;
    TD_TRY(td_sum_add(state->job, &to.leaf->contributions, gradient));
    if (first) {
        SLIST_INSERT_HEAD(&state->leaves, to.leaf, reached_link);
        state->leaf_count++;
    }
    return TD_OK;
}

static void discard(td_sum **sum) {
    td_sum_release(*sum);
    *sum = NULL;
}

/* Turns the gradients of a record's results into contributions to its sources. */
static td_status pass_through(pass *state, td_record *record) {
    td_job *job = state->job;
    const td_computation *computation = &record->computation;
    size_t count = computation->result_count + computation->operand_count;
    td_tensor **seeds = td_alloc_zeroed(job->account, count, sizeof(td_tensor *), &job->error);
    if (!seeds)
        return TD_RESOURCE_EXHAUSTED;
    td_tensor **gradients = seeds + computation->result_count;
    td_status status = td_job_poll(job);
    bool seeded = false;
    for (size_t i = 0; i < computation->result_count && status == TD_OK; i++) {
        result_slot *result = &record->results[i];
        if (result->contributions)
            status = td_sum_read(job, &result->contributions, result->dtype, &seeds[i]);
        discard(&result->contributions);
        seeded |= seeds[i] != NULL;
    }
    if (status == TD_OK && seeded)
        status = td_replay_backward(job, computation, seeds, gradients);
    for (size_t i = 0; i < computation->operand_count && status == TD_OK; i++)
        if (gradients[i])
            status = contribute(state, record->sources[i], gradients[i]);
    td_tensors_release(seeds, count);
    td_free((void *)seeds);
    return status;
}

static td_status propagate(pass *state, td_record *root) {
    TD_TRY(find_records(state, root));
    struct record_list ready = SLIST_HEAD_INITIALIZER(ready);
    SLIST_INSERT_HEAD(&ready, root, work_link);
    while (!SLIST_EMPTY(&ready)) {
        td_record *record = SLIST_FIRST(&ready);
        SLIST_REMOVE_HEAD(&ready, work_link);
        TD_TRY(pass_through(state, record));
        for (size_t i = 0; i < record->computation.operand_count; i++) {
            const result_slot *from = record->sources[i].result;
            if (from && --from->record->waiting == 0)
                SLIST_INSERT_HEAD(&ready, from->record, work_link);
        }
    }
    return TD_OK;
}

static td_status deliver(const pass *state) {
    td_job *job = state->job;
    td_arena arena = {.account = job->account};
    td_leaf **leaves = td_arena_alloc(&arena, state->leaf_count, sizeof(td_leaf *), &job->error);
    td_tensor **sums = td_arena_alloc(&arena, state->leaf_count, sizeof(td_tensor *), &job->error);
    td_status status = leaves && sums ? TD_OK : TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    td_leaf *leaf = NULL;
    SLIST_FOREACH (leaf, &state->leaves, reached_link) {
        if (status != TD_OK)
            break;
        leaves[count] = leaf;
        status = td_sum_read(job, &leaf->contributions, leaf->dtype, &sums[count++]);
    }
    if (status == TD_OK)
        status = td_leaves_accumulate(
            job, &(td_delivery){.leaves = leaves, .gradients = sums, .count = count});
    td_tensors_release(sums, count);
    td_arena_clear(&arena);
    return status;
}

static void end_pass(pass *state, bool spend) {
    td_leaf *leaf = NULL;
    SLIST_FOREACH (leaf, &state->leaves, reached_link)
        discard(&leaf->contributions);
    struct record_list orphans = SLIST_HEAD_INITIALIZER(orphans);
    while (!SLIST_EMPTY(&state->reached)) {
        td_record *record = SLIST_FIRST(&state->reached);
        SLIST_REMOVE_HEAD(&state->reached, reached_link);
        record->waiting = 0;
        for (size_t i = 0; i < record->computation.result_count; i++)
            discard(&record->results[i].contributions);
        if (spend)
            empty_record(record, &orphans);
        td_record_release(record);
    }
    free_orphans(&orphans);
}

static td_status make_seed(td_job *job, const td_variable *loss, td_tensor *given,
                           td_tensor **seed) {
    const td_tensor *value = loss->value;
    if (value->kind == TD_ARRAY)
        return TD_FAIL(&job->error, TD_INVALID_ARGUMENT, "the loss '%s' is an array", loss->name);
    if (given) {
        *seed = td_tensor_retain(given);
        td_status status = td_gradient_check(given, value, &job->error);
        if (status != TD_OK)
            td_error_prepend(&job->error, "seed: ");
        return status;
    }
    td_shape shape = td_dense_shape(value);
    if (td_shape_count(&shape) != 1)
        return TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                       "the loss '%s' has shape %s; it must have one element, or come with a seed",
                       loss->name, td_shape_text(&shape).text);
    TD_TRY(td_tensor_create(job, value->dtype, &shape, seed));
    td_convert((*seed)->data, value->dtype, &(double){1}, TD_FLOAT64, 1);
    return TD_OK;
}

td_status td_backward(td_job *job, const td_variable *loss, td_tensor *seed, bool retain) {
    source root = source_of(loss);
    if (!root.leaf && !root.result)
        return TD_FAIL(&job->error, TD_FAILED_PRECONDITION,
                       "'%s' was not recorded as coming from a variable that requires a gradient",
                       loss->name);
    if (root.result && root.result->record->spent)
        return refuse_spent(job);
    pass state = {.job = job};
    td_tensor *first = NULL;
    td_status status = make_seed(job, loss, seed, &first);
    if (status == TD_OK)
        status = contribute(&state, root, first);
    td_tensor_release(first);
    if (status == TD_OK && root.result)
        status = propagate(&state, root.result->record);
    if (status == TD_OK)
        status = deliver(&state);
    end_pass(&state, status == TD_OK && !retain);
    return status;
}
