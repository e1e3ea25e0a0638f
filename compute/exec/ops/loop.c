/* ONNX's Loop. Its trip count may depend on data, so it is not unrolled as Scan is: it runs its
 * body's plan once for each iteration.
 *
 *     body(iteration, condition, carried...) -> condition, carried..., scan outputs...
 *
 * The condition and the carried values feed the next iteration. Each scan output is appended to a
 * buffer, which becomes an output of the Loop with the iterations as its first axis. */
#include "compute/exec/ops/loop.h"

#include "compute/exec/subgraph.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

/* The rows of one scan output so far, in a block that doubles. */
typedef struct {
    td_dtype dtype;
    td_shape shape; /* of one iteration's */
    char *data;
    size_t used, capacity;
} scan_buffer;

typedef struct {
    td_call *call;
    const td_loaded_graph *body;
    size_t carried_count, scan_count;
    td_tensor **inputs, **outputs; /* of the body */
    scan_buffer *buffers;
    int64_t iterations;
    td_trip_observer *observe; /* or NULL */
    void *context;
} loop;

static td_status check_body(const td_node *node, td_error *error) {
    const td_loaded_graph *body = td_attr_graph(node->attrs, "body");
    size_t carried = node->input_count - TD_LOOP_FIRST_CARRIED;
    for (size_t i = TD_LOOP_FIRST_CARRIED; i < node->input_count; i++)
        if (!node->inputs[i])
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "a carried value is absent");
    if (body->ir.input_count != node->input_count)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "the body has %zu inputs, and needs the iteration, the condition and %zu "
                       "carried values",
                       body->ir.input_count, carried);
    if (body->ir.output_count < 1 + TD_MAX(carried, node->output_count))
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "the body has %zu outputs, and needs the condition and %zu more",
                       body->ir.output_count, TD_MAX(carried, node->output_count));
    return TD_OK;
}

static td_status read_scalar(td_call *call, const td_tensor *tensor, td_dtype dtype,
                             const char *what, int64_t *value) {
    if (!tensor)
        return TD_OK;
    if (tensor->kind != TD_DENSE || tensor->dtype != dtype)
        return TD_FAIL(call->error, TD_INVALID_TYPE, "the %s must be a dense %s", what,
                       td_dtype_name(dtype));
    if (td_tensor_count(tensor) != 1)
        return TD_REFUSE_SIZES(call, TD_SIZES(td_tensor_count(tensor)),
                               "the %s has %" PRId64 " elements, not 1", what,
                               td_tensor_count(tensor));
    *value = td_tensor_int(tensor, 0);
    return TD_OK;
}

static td_status append_row(const loop *l, scan_buffer *buffer, const td_tensor *row) {
    td_call *call = l->call;
    if (row->kind == TD_ARRAY || row->kind == TD_ROW_SPARSE)
        return TD_FAIL(call->error, TD_INVALID_TYPE, "a scan output must be dense");
    if (td_dtype_in(row->dtype, TD_NIBBLES))
        return TD_FAIL(call->error, TD_INVALID_TYPE, "a scan output cannot be %s",
                       td_dtype_name(row->dtype));
    if (l->iterations == 0) {
        buffer->dtype = row->dtype;
        buffer->shape = row->shape;
    }
    if (row->dtype != buffer->dtype || !td_shape_equal(&row->shape, &buffer->shape))
        return TD_REFUSE(call, "a scan output changes from %s%s to %s%s",
                         td_dtype_name(buffer->dtype), td_shape_text(&buffer->shape).text,
                         td_dtype_name(row->dtype), td_shape_text(&row->shape).text);
    size_t bytes = td_tensor_bytes(row);
    if (bytes > buffer->capacity - buffer->used) {
        char *grown = td_alloc(call->job->account, 2 * (buffer->used + bytes), call->error);
        if (!grown)
            return TD_RESOURCE_EXHAUSTED;
        char *old = buffer->data;
        buffer->data = grown;
        buffer->capacity = 2 * (buffer->used + bytes);
        td_status status = td_parallel_copy(call->job, grown, old, buffer->used);
        td_free(old);
        TD_TRY(status);
    }
    buffer->used += bytes;
    return bytes
               ? td_parallel_copy(call->job, buffer->data + buffer->used - bytes, row->data, bytes)
               : TD_OK;
}

/* The iteration's number and the first condition are scalars, unless the body declares a list. */
static td_status make_body_input(loop *l, size_t position, td_dtype dtype, const void *value) {
    bool is_list = l->body->desc->inputs[position].shape.rank == 1;
    td_shape shape = is_list ? TD_SHAPE(1) : (td_shape){0};
    return td_tensor_from_data(l->call->job, dtype, &shape, value, &l->inputs[position]);
}

static td_status iterate(loop *l, int64_t *proceed) {
    td_call *call = l->call;
    td_tensors_release(&l->inputs[TD_LOOP_TRIP_COUNT], 1);
    TD_TRY(make_body_input(l, TD_LOOP_TRIP_COUNT, TD_INT64, &l->iterations));
    if (l->observe)
        TD_TRY(l->observe(l->context, l->inputs));
    TD_TRY(td_subgraph_run(call, l->body, l->iterations, l->inputs, l->outputs));
    if (td_input(call, TD_LOOP_CONDITION))
        TD_TRY(read_scalar(call, l->outputs[0], TD_BOOL, "condition", proceed));
    for (size_t i = 0; i < l->scan_count; i++)
        TD_TRY(append_row(l, &l->buffers[i], l->outputs[1 + l->carried_count + i]));
    td_tensors_release(l->inputs + TD_LOOP_CONDITION, 1 + l->carried_count);
    for (size_t i = 0; i < 1 + l->carried_count; i++)
        l->inputs[TD_LOOP_CONDITION + i] = td_tensor_retain(l->outputs[i]);
    td_tensors_release(l->outputs, l->body->ir.output_count);
    l->iterations++;
    return td_job_poll(call->job);
}

/* With no iteration, all that is known of a scan output is what the body declares. */
static td_status give_scan_output(const loop *l, size_t index) {
    td_call *call = l->call;
    scan_buffer rows = l->buffers[index];
    if (l->iterations == 0) {
        const td_port *port = &l->body->desc->outputs[1 + l->carried_count + index];
        rows.dtype = port->dtype == TD_NO_DTYPE ? TD_FLOAT32 : port->dtype;
        rows.shape = port->shape;
    }
    td_shape shape = TD_SHAPE(l->iterations);
    for (int axis = 0; axis < rows.shape.rank; axis++)
        TD_TRY(td_shape_append(&shape, TD_MAX(rows.shape.sizes[axis], 0), call->error));
    return td_tensor_from_data(call->job, rows.dtype, &shape, rows.data,
                               &call->outputs[l->carried_count + index]);
}

static td_status run_iterations(loop *l) {
    td_call *call = l->call;
    int64_t limit = INT64_MAX, proceed = 1;
    TD_TRY(read_scalar(call, td_input(call, TD_LOOP_TRIP_COUNT), TD_INT64, "trip count", &limit));
    TD_TRY(read_scalar(call, td_input(call, TD_LOOP_CONDITION), TD_BOOL, "condition", &proceed));
    for (size_t i = TD_LOOP_CONDITION; i < call->input_count; i++)
        l->inputs[i] = td_tensor_retain(call->inputs[i]);
    if (!l->inputs[TD_LOOP_CONDITION])
        TD_TRY(make_body_input(l, TD_LOOP_CONDITION, TD_BOOL, &(uint8_t){1}));
    while (proceed && l->iterations < limit)
        TD_TRY(iterate(l, &proceed));
    for (size_t i = 0; i < l->carried_count; i++)
        td_give_output(call, i, td_tensor_retain(l->inputs[TD_LOOP_FIRST_CARRIED + i]));
    for (size_t i = 0; i < l->scan_count; i++)
        TD_TRY(give_scan_output(l, i));
    return TD_OK;
}

td_status td_loop_run(td_call *call, td_trip_observer *observe, void *context) {
    loop l = {call, td_attr_graph(call->attrs, "body"), call->input_count - TD_LOOP_FIRST_CARRIED,
              .observe = observe, .context = context};
    assert(l.body);
    l.scan_count = call->output_count - TD_MIN(call->output_count, l.carried_count);
    size_t tensor_count = l.body->ir.input_count + l.body->ir.output_count;
    l.buffers = td_alloc_zeroed(
        call->job->account, 1,
        (l.scan_count * sizeof(scan_buffer)) + (tensor_count * sizeof(td_tensor *)), call->error);
    if (!l.buffers)
        return TD_RESOURCE_EXHAUSTED;
    l.inputs = (td_tensor **)(l.buffers + l.scan_count);
    l.outputs = l.inputs + l.body->ir.input_count;
    td_status status = run_iterations(&l);
    td_tensors_release(l.inputs, tensor_count);
    for (size_t i = 0; i < l.scan_count; i++)
        td_free(l.buffers[i].data);
    td_free(l.buffers);
    return status;
}

static td_status run_loop(td_call *call) {
    return td_loop_run(call, NULL, NULL);
}

static const td_op ops[] = {
    {"Loop",
     {{"M", TD_ONLY(TD_INT64), TD_OPTIONAL},
      {"cond", TD_ONLY(TD_BOOL), TD_OPTIONAL},
      {"v_initial", TD_STORED_DTYPES, TD_VARIADIC | TD_OPTIONAL, TD_ANY_KIND}},
     {{"v_final_and_scan_outputs", .flags = TD_VARIADIC}},
     {{TD_REQUIRED_ATTR("body", TD_ATTR_GRAPH)}},
     .check = check_body,
     .run = run_loop},
};
TD_REGISTER_OPS(ops);
