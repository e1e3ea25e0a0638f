/* The ops that run a body on each part of their inputs. Scan's trip count is a size, which is known
 * when the graph is planned, so it is unrolled: that gives it gradients, and lets its steps be
 * fused with the rest. SequenceMap's is known only as it runs. */
#include "compute/exec/subgraph.h"
#include "compute/ops/expansion.h"

#include <string.h>

typedef struct {
    const td_node *node;
    const td_graph *body;
    size_t states, inputs, outputs; /* the last two are the scanned ones */
} scan;

static scan describe(const td_node *node) {
    scan s = {node, td_attr_graph(node->attrs, "body")};
    s.inputs = (size_t)td_attr_int(node->attrs, "num_scan_inputs");
    s.states = node->input_count - TD_MIN(s.inputs, node->input_count);
    s.outputs = s.body->output_count - TD_MIN(s.states, s.body->output_count);
    return s;
}

static td_status check_body(const td_node *node, td_error *error) {
    const td_graph *body = td_attr_graph(node->attrs, "body");
    if (body->input_count != node->input_count || body->output_count < node->output_count)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "the body takes %zu inputs and gives %zu outputs, but the node %zu and %zu",
                       body->input_count, body->output_count, node->input_count,
                       node->output_count);
    return TD_OK;
}

static td_status check_scan(const td_node *node, td_error *error) {
    TD_TRY(check_body(node, error));
    scan s = describe(node);
    if (s.inputs > node->input_count || s.states > s.body->output_count)
        return TD_FAIL(
            error, TD_INVALID_ARGUMENT,
            "num_scan_inputs is %zu, but the body takes %zu inputs and gives %zu outputs", s.inputs,
            s.body->input_count, s.body->output_count);
    for (const td_attr *list = node->attrs; list->name; list++) {
        size_t needed = strstr(list->name, "input") ? s.inputs : s.outputs;
        if (list->type == TD_ATTR_INTS && list->ints.count != 0 && list->ints.count != needed)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s has %zu values and needs %zu",
                           list->name, list->ints.count, needed);
    }
    return TD_OK;
}

/* The item of a list that has one for each scanned input or output; 0 if there is no list. */
static int64_t setting(const scan *s, const char *name, size_t index) {
    td_ints list = td_attr_ints(s->node->attrs, name);
    return list.count > 0 ? list.items[index] : 0;
}

/* A scanned input, with the axis that it is scanned along first. */
static td_value *scanned_input(td_builder *builder, const scan *s, size_t index) {
    td_value *x = s->node->inputs[s->states + index];
    int axis = td_build_axis(builder, setting(s, "scan_input_axes", index), x->shape.rank);
    return td_move_axis(builder, x, axis, 0);
}

/* The slices of each scanned input. With no steps there is one of zeros, on which the body still
 * shows its outputs' shapes. */
static td_value ***slice_inputs(td_builder *builder, const scan *s, size_t *steps) {
    td_value ***slices = td_build_alloc(builder, s->inputs, sizeof(td_value **));
    for (size_t i = 0; i < s->inputs; i++) {
        td_value *x = scanned_input(builder, s, i);
        td_shape shape = x->shape;
        TD_REQUIRE(builder, i == 0 || (size_t)shape.sizes[0] == *steps,
                   "the scanned inputs have %zu and %" PRId64 " steps", *steps, shape.sizes[0]);
        *steps = (size_t)shape.sizes[0];
        shape.sizes[0] = 1;
        slices[i] = td_unstack(builder, *steps > 0 ? x : td_filled(builder, x->dtype, shape, 0));
    }
    return slices;
}

static size_t place(const scan *s, const char *directions, size_t index, size_t step,
                    size_t steps) {
    return setting(s, directions, index) ? steps - 1 - step : step;
}

static void expand_scan(td_builder *builder, const td_node *node, td_value **outputs) {
    scan s = describe(node);
    size_t steps = 0;
    td_value ***slices = slice_inputs(builder, &s, &steps);
    size_t trips = TD_MAX(steps, 1);
    td_value **given = td_build_alloc(builder, node->input_count, sizeof(td_value *));
    td_value **results = td_build_alloc(builder, s.body->output_count, sizeof(td_value *));
    td_value **collected = td_build_alloc(builder, s.outputs * trips, sizeof(td_value *));
    td_value *const *captures = node->inputs + node->input_count + s.body->first_capture;

    for (size_t step = 0; step < trips; step++) {
        for (size_t i = 0; i < s.states; i++)
            given[i] = step > 0 ? results[i] : node->inputs[i];
        for (size_t i = 0; i < s.inputs; i++)
            given[s.states + i] = slices[i][place(&s, "scan_input_directions", i, step, trips)];
        td_inline(builder, s.body, given, node->input_count, captures, results,
                  s.body->output_count);
        for (size_t i = 0; i < s.outputs; i++) {
            size_t at = place(&s, "scan_output_directions", i, step, trips);
            collected[(i * trips) + at] = results[s.states + i];
        }
    }

    for (size_t i = 0; i < TD_MIN(s.states, node->output_count); i++)
        outputs[i] = steps > 0 ? results[i] : node->inputs[i];
    for (size_t i = 0; s.states + i < node->output_count; i++) {
        int64_t axis = setting(&s, "scan_output_axes", i);
        td_value *y = td_stack(builder, axis, collected + (i * trips), trips);
        if (steps == 0)
            y = TD_OP(builder, "Slice", y, TD_INT_LIST(builder, 0), TD_INT_LIST(builder, 0),
                      TD_INT_LIST(builder, axis));
        outputs[s.states + i] = y;
    }
}

static td_status check_mapped_body(const td_node *node, td_error *error) {
    for (size_t i = 0; i < node->input_count; i++)
        if (!node->inputs[i])
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "input %zu cannot be left out", i);
    return check_body(node, error);
}

/* `tensors` has room for the body's inputs and outputs, and then for each output's items. */
static td_status map_items(td_call *call, const td_graph *body, size_t length,
                           td_tensor **tensors) {
    td_tensor **results = tensors + body->input_count, **items = results + body->output_count;
    for (size_t item = 0; item < length; item++) {
        for (size_t i = 0; i < body->input_count; i++) {
            td_tensor *input = call->inputs[i];
            tensors[i] = input->kind == TD_ARRAY ? input->items[item] : input;
        }
        TD_TRY(td_job_poll(call->job));
        TD_TRY(td_subgraph_run(call, body, (int64_t)item, tensors, results));
        for (size_t i = 0; i < body->output_count; i++)
            items[(i * length) + item] = results[i];
    }
    for (size_t i = 0; i < call->output_count; i++) {
        td_dtype dtype = length > 0 ? items[i * length]->dtype : body->desc->outputs[i].dtype;
        for (td_tensor **item = items + (i * length); item < items + ((i + 1) * length); item++)
            if ((*item)->kind != TD_DENSE || (*item)->dtype != dtype)
                return TD_FAIL(call->error, TD_INVALID_TYPE,
                               "the body's output %zu must be dense, and always of one dtype", i);
        td_tensor *array = NULL;
        TD_TRY(td_tensor_array(call->job, dtype, items + (i * length), length, &array));
        td_give_output(call, i, array);
    }
    return TD_OK;
}

static td_status run_sequence_map(td_call *call) {
    const td_graph *body = td_attr_graph(call->attrs, "body");
    size_t length = td_input(call, 0)->item_count;
    for (size_t i = 1; i < call->input_count; i++)
        if (td_input(call, i)->kind == TD_ARRAY && td_input(call, i)->item_count != length)
            return TD_REFUSE(call, "the sequences have %zu and %zu items", length,
                             td_input(call, i)->item_count);
    size_t ports = body->input_count + body->output_count, items = body->output_count * length;
    td_tensor **tensors =
        td_alloc_zeroed(call->job->account, ports + items, sizeof(td_tensor *), call->error);
    if (!tensors)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = map_items(call, body, length, tensors);
    td_tensors_release(tensors + ports, items);
    td_free(tensors);
    return status;
}

static const td_op ops[] = {
    {"SequenceMap",
     .inputs = {{"input_sequence", .kinds = TD_ONLY(TD_ARRAY)},
                {"additional_inputs", 0, TD_VARIADIC | TD_OPTIONAL,
                 TD_ONLY(TD_DENSE) | TD_ONLY(TD_ARRAY)}},
     .outputs = {{"out_sequence", .flags = TD_VARIADIC, .kinds = TD_ONLY(TD_ARRAY)}},
     .attrs = {{TD_REQUIRED_ATTR("body", TD_ATTR_GRAPH)}}, .check = check_mapped_body,
     .run = run_sequence_map},
    {"Scan", .inputs = {{"initial_state_and_scan_inputs", .flags = TD_VARIADIC}},
     .outputs = {{"final_state_and_scan_outputs", .flags = TD_VARIADIC}},
     .attrs = {{TD_REQUIRED_ATTR("body", TD_ATTR_GRAPH)},
               {TD_REQUIRED_ATTR("num_scan_inputs", TD_ATTR_INT), TD_POSITIVE},
               {TD_OPTIONAL_ATTR("scan_input_axes", TD_ATTR_INTS)},
               {TD_OPTIONAL_ATTR("scan_input_directions", TD_ATTR_INTS), TD_FLAG},
               {TD_OPTIONAL_ATTR("scan_output_axes", TD_ATTR_INTS)},
               {TD_OPTIONAL_ATTR("scan_output_directions", TD_ATTR_INTS), TD_FLAG}},
     .check = check_scan, .expand = expand_scan},
};
TD_REGISTER_OPS(ops);
