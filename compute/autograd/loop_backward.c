/* The gradient of Loop, in two passes:
 *
 * 1. The loop runs again, and the inputs of each trip are kept. Those are the carried values, and
 *    not what the body computes from them.
 * 2. From the last trip to the first, the body runs once more together with its gradients. It gets
 *    those of its carried outputs from the trip after it, and a row of each scan output's. Those of
 *    its captures stay sparse (sparse_gradient.h), and are summed over the trips.
 *
 * A trip of the second pass is the body's own plan with more in it. So it draws the same random
 * numbers, and trips with the same types share one plan. */
#include "compute/autograd/backward_rule.h"
#include "compute/autograd/differentiate.h"
#include "compute/autograd/running_sum.h"
#include "compute/dispatch/dispatch.h"
#include "compute/exec/ops/loop.h"
#include "compute/exec/subgraph.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/argument.h"

#include <assert.h>
#include <sys/queue.h>

typedef struct trip {
    SLIST_ENTRY(trip) link;
    td_tensor *inputs[]; /* of the body */
} trip;

/* Its lists are in the arena, and those of tensors hold references. The body's inputs and captures
 * are in the places of the Loop's, so "by operand" means both. */
typedef struct {
    td_job *job;
    const td_computation *computation;
    const td_loaded_graph *body;
    size_t input_count, operand_count, carried_count, output_count;
    td_arena arena;

    td_call call; /* of the forward run */
    td_tensor **operands, **outputs;
    SLIST_HEAD(, trip) trips; /* those that are left, the last first */
    int64_t trip_count;

    td_tensor **scan_seeds; /* by output: the gradient of a whole scan output, or NULL */
    td_tensor **seeds;      /* by output, for the next trip to go through */
    bool *wanted;           /* by operand, for that trip */
    td_tensor **gradients;  /* by operand, from that trip */
    td_sum **sums;          /* by operand: the gradient of a capture so far */
} loop_backward;

static td_status make_lists(loop_backward *loop) {
    td_error *error = &loop->job->error;
    size_t operands = loop->operand_count, outputs = loop->output_count;
    loop->operands =
        td_arena_alloc(&loop->arena, (2 * operands) + (3 * outputs), sizeof(td_tensor *), error);
    if (!loop->operands)
        return TD_RESOURCE_EXHAUSTED;
    loop->gradients = loop->operands + operands;
    loop->outputs = loop->gradients + operands;
    loop->scan_seeds = loop->outputs + outputs;
    loop->seeds = loop->scan_seeds + outputs;
    loop->wanted = td_arena_alloc(&loop->arena, operands, sizeof(bool), error);
    loop->sums = td_arena_alloc(&loop->arena, operands, sizeof(td_sum *), error);
    return loop->wanted && loop->sums ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static void drop_last_trip(loop_backward *loop) {
    trip *last = SLIST_FIRST(&loop->trips);
    SLIST_REMOVE_HEAD(&loop->trips, link);
    td_tensors_release(last->inputs, loop->input_count);
    td_free(last);
    loop->trip_count--;
}

static void clear(loop_backward *loop) {
    while (loop->trip_count > 0)
        drop_last_trip(loop);
    for (size_t i = 0; loop->sums && i < loop->operand_count; i++)
        td_sum_release(loop->sums[i]);
    if (loop->operands)
        td_tensors_release(loop->operands, (2 * loop->operand_count) + (3 * loop->output_count));
    td_arena_clear(&loop->arena);
}

/* ---- The first pass ---- */

/* A gradient reaches a value as a whole, so a row-sparse one is made dense. */
static td_status take_operand(td_job *job, td_tensor *given, td_tensor **taken) {
    if (given && given->kind == TD_ROW_SPARSE)
        return td_dense_on_host(job, given, given->dtype, td_dense_shape(given), taken);
    *taken = td_tensor_retain(given);
    return TD_OK;
}

static td_status keep_trip(void *context, td_tensor *const *inputs) {
    loop_backward *loop = context;
    td_job *job = loop->job;
    size_t bytes = sizeof(trip) + (loop->input_count * sizeof(td_tensor *));
    trip *kept = td_alloc_zeroed(job->account, 1, bytes, &job->error);
    if (!kept)
        return TD_RESOURCE_EXHAUSTED;
    SLIST_INSERT_HEAD(&loop->trips, kept, link);
    loop->trip_count++;
    for (size_t i = 0; i < loop->input_count; i++)
        TD_TRY(take_operand(job, inputs[i], &kept->inputs[i]));
    return TD_OK;
}

static td_status run_again(loop_backward *loop) {
    const td_computation *computation = loop->computation;
    for (size_t i = 0; i < loop->operand_count; i++) {
        td_tensor *given = computation->operands[i];
        if (given && i < TD_LOOP_FIRST_CARRIED)
            TD_TRY(td_dense_on_host(loop->job, given, given->dtype, td_dense_shape(given),
                                    &loop->operands[i]));
        else
            TD_TRY(take_operand(loop->job, given, &loop->operands[i]));
    }
    const td_node *node = computation->node;
    loop->call = td_call_of(loop->job, node, loop->operands, loop->outputs);
    loop->call.random =
        node->keyed ? computation->operands[loop->operand_count] : computation->random;
    return td_loop_run(&loop->call, keep_trip, loop);
}

/* ---- The second pass ---- */

static td_status take_seeds(loop_backward *loop, td_tensor *const *seeds) {
    for (size_t i = 0; i < loop->computation->result_count; i++) {
        const td_tensor *output = loop->outputs[i];
        if (!seeds[i] || !td_dtype_in(output->dtype, TD_FLOATS))
            continue;
        td_shape shape = td_dense_shape(seeds[i]);
        if (i < loop->carried_count)
            loop->seeds[i] = td_tensor_retain(seeds[i]);
        else if (td_shape_equal(&shape, &output->shape))
            TD_TRY(
                td_dense_on_host(loop->job, seeds[i], output->dtype, shape, &loop->scan_seeds[i]));
        else
            return TD_FAIL(
                &loop->job->error, TD_FAILED_PRECONDITION,
                "Loop: it took another number of trips when it ran again for its gradient");
    }
    td_tensors_release(loop->outputs, loop->output_count);
    return TD_OK;
}

static td_status copy_row(td_job *job, const td_tensor *rows, int64_t index, td_tensor **row) {
    td_shape shape = {0};
    for (int axis = 1; axis < rows->shape.rank; axis++)
        shape.sizes[shape.rank++] = rows->shape.sizes[axis];
    size_t offset = td_dtype_bytes(rows->dtype, (size_t)(index * td_shape_count(&shape)));
    return td_tensor_from_data(job, rows->dtype, &shape, (const char *)rows->data + offset, row);
}

/* `values` are the body's inputs and captures, and then the seeds. Its first result is the
 * condition. */
static void emit_gradients(td_builder *builder, void *context, td_value *const *values,
                           td_value *const *results) {
    const loop_backward *loop = context;
    size_t count = loop->operand_count;
    td_value **sources = td_build_alloc(builder, 2 * count, sizeof(td_value *));
    td_value **gradients = sources + count;
    bool *sparse = td_build_alloc(builder, count, sizeof *sparse);
    for (size_t i = 0; i < count; i++) {
        sources[i] = loop->wanted[i] ? values[i] : NULL;
        sparse[i] = i >= loop->input_count;
    }
    td_differentiate(builder, &(td_differentiation){.results = results + 1,
                                                    .seeds = values + count,
                                                    .result_count = loop->output_count,
                                                    .sources = sources,
                                                    .sparse = sparse,
                                                    .gradients = gradients,
                                                    .source_count = count});
    td_set_outputs(builder, gradients, count);
}

/* After the first trip, any carried float may depend on what is wanted. */
static void choose_wanted(loop_backward *loop, td_tensor *const *inputs) {
    for (size_t i = TD_LOOP_FIRST_CARRIED; i < loop->operand_count; i++) {
        if (i < loop->input_count && loop->trip_count > 1)
            loop->wanted[i] = td_dtype_in(inputs[i]->dtype, TD_FLOATS);
        else
            loop->wanted[i] = td_takes_gradient(loop->computation, i);
    }
}

static td_status go_through_last_trip(loop_backward *loop) {
    td_tensor *const *inputs = SLIST_FIRST(&loop->trips)->inputs;
    int64_t iteration = loop->trip_count - 1;
    for (size_t i = loop->carried_count; i < loop->output_count; i++)
        if (loop->scan_seeds[i])
            TD_TRY(copy_row(loop->job, loop->scan_seeds[i], iteration, &loop->seeds[i]));
    choose_wanted(loop, inputs);
    td_subgraph_extension extension = {.arguments = loop->seeds,
                                       .argument_count = loop->output_count,
                                       .key = loop->wanted,
                                       .key_bytes = loop->operand_count * sizeof(bool),
                                       .emit = emit_gradients,
                                       .context = loop,
                                       .output_count = loop->operand_count};
    TD_TRY(td_subgraph_run_extended(&loop->call, loop->body, iteration, inputs, &extension,
                                    loop->gradients));

    td_tensors_release(loop->seeds, loop->output_count);
    for (size_t i = 0; i < loop->carried_count; i++)
        loop->seeds[i] = td_tensor_retain(loop->gradients[TD_LOOP_FIRST_CARRIED + i]);
    for (size_t i = loop->input_count; i < loop->operand_count; i++)
        if (loop->gradients[i])
            TD_TRY(td_sum_add(loop->job, &loop->sums[i], loop->gradients[i]));
    td_tensors_release(loop->gradients, loop->operand_count);
    drop_last_trip(loop);
    return td_job_poll(loop->job);
}

/* Unless the caller lets it stay sparse, it gets the capture's shape back. */
static td_status give_capture_gradient(loop_backward *loop, size_t operand, td_tensor **gradient) {
    const td_tensor *capture = loop->operands[operand];
    td_tensor *sum = NULL;
    TD_TRY(td_sum_read(loop->job, &loop->sums[operand], capture->dtype, &sum));
    td_shape shape = td_dense_shape(sum);
    if (sum->kind == TD_ARRAY || td_stays_sparse(loop->computation, operand) ||
        td_shape_equal(&shape, &capture->shape)) {
        *gradient = sum;
        return TD_OK;
    }
    td_status status = td_dense_on_host(loop->job, sum, capture->dtype, capture->shape, gradient);
    td_tensor_release(sum);
    return status;
}

static td_status run_passes(loop_backward *loop, td_tensor *const *seeds, td_tensor **gradients) {
    TD_TRY(make_lists(loop));
    TD_TRY(run_again(loop));
    TD_TRY(take_seeds(loop, seeds));
    while (loop->trip_count > 0)
        TD_TRY(go_through_last_trip(loop));
    for (size_t i = TD_LOOP_FIRST_CARRIED; i < loop->input_count; i++)
        if (td_takes_gradient(loop->computation, i))
            gradients[i] = td_tensor_retain(loop->seeds[i - TD_LOOP_FIRST_CARRIED]);
    for (size_t i = loop->input_count; i < loop->operand_count; i++)
        if (loop->sums[i])
            TD_TRY(give_capture_gradient(loop, i, &gradients[i]));
    return TD_OK;
}

static td_status backward(td_job *job, const td_computation *computation, td_tensor *const *seeds,
                          td_tensor **gradients) {
    const td_node *node = computation->node;
    loop_backward loop = {.job = job,
                          .computation = computation,
                          .body = td_attr_graph(node->attrs, "body"),
                          .input_count = node->input_count,
                          .operand_count = node->input_count + node->capture_count,
                          .carried_count = node->input_count - TD_LOOP_FIRST_CARRIED,
                          .arena = {.account = job->account}};
    assert(loop.body);
    loop.output_count = TD_MAX(node->output_count, loop.carried_count);
    if (loop.body->has_effects)
        return TD_FAIL(&job->error, TD_UNSUPPORTED,
                       "Loop has no gradient if its body has effects, which must not run twice");
    td_status status = run_passes(&loop, seeds, gradients);
    clear(&loop);
    return status;
}

static const td_backward_rule rules[] = {{"Loop", backward}};
TD_REGISTER_BACKWARD_RULES(rules);
