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
    td_value *const *captured; /* for a branch: what its captures are in the If's plan */
    td_profile *profile;       /* or NULL */
    const td_subgraph_extension *extension; /* or NULL */
} invocation;

static size_t argument_count(const invocation *run) {
    size_t more = run->extension ? run->extension->argument_count : 0;
    return run->graph->ir.input_count + run->graph->capture_count + more + 1;
}

/* A list of integers that a loop captures is usually a shape or some axes, and is the same in every
 * iteration. One that a branch captures may as well be a token, which is new in each run. */
static bool is_constant(const invocation *run, size_t position) {
    const td_tensor *capture = run->captures[position];
    if (!capture || capture->kind != TD_DENSE)
        return false;
    if (run->captured)
        return run->captured[position]->constant != NULL;
    return capture->dtype == TD_INT64 && td_host_can_read(capture) &&
           td_tensor_count(capture) <= TD_MAX_RANK;
}

/* The inputs, the captures, an extension's arguments, and the random state. */
static td_argument argument_at(const invocation *run, size_t index) {
    if (index < run->graph->ir.input_count)
        return (td_argument){run->inputs[index]};
    if (index + 1 == argument_count(run))
        return (td_argument){run->random};
    size_t position = index - run->graph->ir.input_count;
    if (position >= run->graph->capture_count)
        return (td_argument){run->extension->arguments[position - run->graph->capture_count]};
    return (td_argument){run->captures[position], .as_constant = is_constant(run, position)};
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
    if (run->extension)
        run->extension->emit(builder, run->extension->context, values, values + count);
    else
        td_set_outputs(builder, values + count, graph->ir.output_count);
}

/* Out of line, so that the key is off the stack while nested graphs run. */
TD_OUT_OF_LINE static td_status find_plan(td_job *job, invocation *run, td_plan **plan) {
    td_arena arena = {.account = job->account};
    td_key_writer writer;
    td_plan_key_begin(&writer, job, run->graph, &arena);
    td_key_add(&writer, run->extension ? (uintptr_t)run->extension->emit : 0);
    if (run->extension)
        td_key_add_bytes(&writer, run->extension->key, run->extension->key_bytes);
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
        status = td_execute(job, &plan->schedule, td_node_run, inputs, run->profile, outputs);
    td_tensors_release(inputs, bound);
    td_free(inputs);
    return status;
}

static td_status plan_and_execute(td_job *job, invocation *run, td_tensor **outputs) {
    td_plan *plan = NULL;
    TD_TRY(find_plan(job, run, &plan));
    td_status status = execute(job, run, plan, outputs);
    td_plan_release(plan);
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

td_status td_subgraph_run_extended(const td_call *call, const td_loaded_graph *graph,
                                   int64_t iteration, td_tensor *const *inputs,
                                   const td_subgraph_extension *extension, td_tensor **outputs) {
    size_t output_count = extension ? extension->output_count : graph->ir.output_count;
    for (size_t i = 0; i < output_count; i++)
        outputs[i] = NULL;
    invocation run = {graph, inputs, call->inputs + call->input_count + graph->first_capture,
                      .extension = extension};
    if (graph->draws_random && call->random) {
        int64_t key[2];
        td_tensor *state = NULL;
        TD_TRY(td_tensor_to_host(call->job, call->random, &state));
        td_derive_key(state->data, (uint64_t)iteration, key);
        td_tensor_release(state);
        TD_TRY(td_tensor_from_data(call->job, TD_INT64, &TD_SHAPE(2), key, &run.random));
    }
    td_status status = plan_and_execute(call->job, &run, outputs);
    if (status == TD_OK)
        status = bring_to_host(call->job, outputs, output_count);
    td_tensor_release(run.random);
    return status;
}

td_status td_subgraph_run(const td_call *call, const td_loaded_graph *graph, int64_t iteration,
                          td_tensor *const *inputs, td_tensor **outputs) {
    return td_subgraph_run_extended(call, graph, iteration, inputs, NULL, outputs);
}

/* A cached plan on a GPU leaves its results in memory that its next run writes again. And a
 * malformed condition is left for the If's expansion to refuse. */
bool td_branch_is_planned(const td_job *job, const td_node *node, td_tensor *const *operands,
                          const td_eager_options *options) {
    if (!options->in_cached_plan || options->variant || !td_node_is(node, "If"))
        return false;
    const td_tensor *condition = operands[0];
    return td_job_target(job).backend == TD_CPU && condition->kind == TD_DENSE &&
           condition->dtype == TD_BOOL && td_tensor_count(condition) == 1;
}

td_status td_branch_run(td_job *job, const td_node *node, td_tensor *const *operands,
                        const td_eager_options *options, td_tensor **outputs) {
    const td_loaded_graph *branch =
        td_attr_graph(node->attrs, td_tensor_int(operands[0], 0) ? "then_branch" : "else_branch");
    size_t first = node->input_count + branch->first_capture;
    invocation run = {.graph = branch,
                      .inputs = operands, /* of which a branch takes none */
                      .captures = operands + first,
                      .random = options->random,
                      .captured = node->inputs + first,
                      .profile = options->profile};
    TD_TRY(plan_and_execute(job, &run, outputs));
    for (size_t i = 0; i < node->output_count; i++)
        if (!node->outputs[i])
            td_tensors_release(&outputs[i], 1);
    return TD_OK;
}
