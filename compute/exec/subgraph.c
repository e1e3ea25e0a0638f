#include "compute/exec/subgraph.h"

#include "compute/core/random_key.h"
#include "compute/exec/eager.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/argument.h"
#include "compute/plan/cache/cache.h"

typedef struct {
    const td_loaded_graph *graph;
    td_tensor *const *inputs, *const *captures;
    td_tensor *random;
} invocation;

static size_t argument_count(const invocation *run) {
    return run->graph->ir.input_count + run->graph->capture_count + 1;
}

/* The inputs, the captures, and the random state. A captured list of integers is usually a shape or
 * some axes, and is the same in every iteration, so the plan takes it as a constant. */
static td_argument argument_at(const invocation *run, size_t index) {
    if (index < run->graph->ir.input_count)
        return (td_argument){run->inputs[index]};
    if (index + 1 == argument_count(run))
        return (td_argument){run->random};
    td_tensor *capture = run->captures[index - run->graph->ir.input_count];
    bool is_short_list = capture && capture->kind == TD_DENSE && capture->dtype == TD_INT64 &&
                         td_host_can_read(capture) && td_tensor_count(capture) <= TD_MAX_RANK;
    return (td_argument){capture, .as_constant = is_short_list};
}

static void build(td_builder *builder, void *context) {
    const invocation *run = context;
    const td_loaded_graph *graph = run->graph;
    size_t count = argument_count(run);
    td_value **values = td_build_alloc(builder, count + graph->ir.output_count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++)
        values[i] = td_argument_emit(builder, argument_at(run, i));
    builder->random = values[count - 1];
    td_inline(builder, graph, values, graph->ir.input_count, values + graph->ir.input_count,
              values + count, graph->ir.output_count);
    td_set_outputs(builder, values + count, graph->ir.output_count);
}

/* Out of line, so that the key is off the stack while nested graphs run. */
TD_OUT_OF_LINE static td_status find_plan(td_job *job, invocation *run, td_plan **plan) {
    td_arena arena = {.account = job->account};
    td_key_writer writer;
    td_plan_key_begin(&writer, job, run->graph, &arena);
    for (size_t i = 0; i < argument_count(run); i++)
        td_key_add_argument(&writer, argument_at(run, i));
    td_cache_key key;
    td_status status = td_key_finish(&writer, &key);
    if (status == TD_OK)
        status = td_plan_cache_get(job, run->graph->root->plans, &key, build, run, plan);
    td_arena_clear(&arena);
    return status;
}

static td_status execute(td_job *job, const invocation *run, const td_plan *plan,
                         td_tensor **outputs) {
    size_t bound = 0;
    td_tensor **inputs =
        td_alloc_zeroed(job->account, 2 * argument_count(run), sizeof(td_tensor *), &job->error);
    td_status status = inputs ? TD_OK : TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < argument_count(run) && status == TD_OK; i++)
        status = td_argument_bind(job, argument_at(run, i), inputs, &bound);
    if (status == TD_OK)
        status = td_execute(job, &plan->schedule, td_node_run, inputs, outputs);
    td_tensors_release(inputs, bound);
    td_free(inputs);
    return status;
}

static td_status bring_to_host(td_job *job, td_tensor **tensors, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!tensors[i] || td_host_can_read(tensors[i]))
            continue;
        td_tensor *plain = NULL;
        td_status status = td_tensor_to_host(job, tensors[i], &plain);
        if (status != TD_OK) {
            td_tensors_release(tensors, count);
            return status;
        }
        td_tensor_release(tensors[i]);
        tensors[i] = plain;
    }
    return TD_OK;
}

td_status td_subgraph_run(const td_call *call, const td_loaded_graph *graph, int64_t iteration,
                          td_tensor *const *inputs, td_tensor **outputs) {
    for (size_t i = 0; i < graph->ir.output_count; i++)
        outputs[i] = NULL;
    invocation run = {graph, inputs, call->inputs + call->input_count + graph->first_capture};
    if (graph->draws_random && call->random) {
        int64_t key[2];
        td_tensor *state = NULL;
        TD_TRY(td_tensor_to_host(call->job, call->random, &state));
        td_derive_key(state->data, (uint64_t)iteration, key);
        td_tensor_release(state);
        TD_TRY(td_tensor_from_data(call->job, TD_INT64, &TD_SHAPE(2), key, &run.random));
    }
    td_plan *plan = NULL;
    td_status status = find_plan(call->job, &run, &plan);
    if (status == TD_OK)
        status = execute(call->job, &run, plan, outputs);
    if (status == TD_OK)
        status = bring_to_host(call->job, outputs, graph->ir.output_count);
    td_plan_release(plan);
    td_tensor_release(run.random);
    return status;
}
