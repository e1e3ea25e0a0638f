/* Scan. Its trip count is a size, which is known when the graph is planned, so it is unrolled: that
 * gives it gradients, and lets its steps be fused with the rest. */
#include "compute/ops/control/scan.h"

#include "compute/ops/common/expansion.h"

#include <assert.h>
#include <string.h>

typedef struct {
    const td_node *node;
    const td_loaded_graph *body;
    size_t states, inputs, outputs; /* the last two are the scanned ones */
} scan;

static scan describe(const td_node *node) {
    scan s = {node, td_attr_graph(node->attrs, "body")};
    assert(s.body);
    s.inputs = (size_t)td_attr_int(node->attrs, "num_scan_inputs");
    s.states = node->input_count - TD_MIN(s.inputs, node->input_count);
    s.outputs = s.body->ir.output_count - TD_MIN(s.states, s.body->ir.output_count);
    return s;
}

td_status td_check_body(const td_node *node, td_error *error) {
    const td_loaded_graph *body = td_attr_graph(node->attrs, "body");
    if (body->ir.input_count != node->input_count || body->ir.output_count < node->output_count)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "the body takes %zu inputs and gives %zu outputs, but the node %zu and %zu",
                       body->ir.input_count, body->ir.output_count, node->input_count,
                       node->output_count);
    return TD_OK;
}

static td_status check_scan(const td_node *node, td_error *error) {
    TD_TRY(td_check_body(node, error));
    scan s = describe(node);
    if (s.inputs > node->input_count || s.states > s.body->ir.output_count)
        return TD_FAIL(
            error, TD_INVALID_ARGUMENT,
            "num_scan_inputs is %zu, but the body takes %zu inputs and gives %zu outputs", s.inputs,
            s.body->ir.input_count, s.body->ir.output_count);
    for (const td_attr *list = node->attrs; list->name; list++) {
        size_t needed = strstr(list->name, "input") ? s.inputs : s.outputs;
        if (list->type == TD_ATTR_INTS && list->ints.count != 0 && list->ints.count != needed)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s has %zu values and needs %zu",
                           list->name, list->ints.count, needed);
    }
    return TD_OK;
}

/* The item of a list that has one for each scanned input or output; 0 if there is no list. */
static int64_t list_item(const scan *s, const char *name, size_t index) {
    td_ints list = td_attr_ints(s->node->attrs, name);
    return list.count > 0 ? list.items[index] : 0;
}

/* A scanned input, with the axis that it is scanned along first. */
static td_value *scanned_input(td_builder *builder, const scan *s, size_t index) {
    td_value *x = s->node->inputs[s->states + index];
    int axis = td_build_axis(builder, list_item(s, "scan_input_axes", index), x->shape.rank);
    return td_move_axis(builder, x, axis, 0);
}

/* The slices of each scanned input. With no steps, each has one slice of zeros, so that the body
 * can still be emitted once to find its outputs' shapes. */
static td_value ***slice_inputs(td_builder *builder, const scan *s, size_t *steps) {
    td_value ***slices = td_build_alloc(builder, s->inputs, sizeof(td_value **));
    for (size_t i = 0; i < s->inputs; i++) {
        td_value *x = scanned_input(builder, s, i);
        td_shape shape = x->shape;
        TD_REQUIRE_SIZES(
            builder, i == 0 || (size_t)shape.sizes[0] == *steps, TD_SIZES(*steps, shape.sizes[0]),
            "the scanned inputs have %zu and %" PRId64 " steps", *steps, shape.sizes[0]);
        *steps = (size_t)shape.sizes[0];
        shape.sizes[0] = 1;
        slices[i] = td_unstack(builder, *steps > 0 ? x : td_filled(builder, x->dtype, shape, 0));
    }
    return slices;
}

static size_t position_of_step(const scan *s, const char *directions, size_t index, size_t step,
                               size_t steps) {
    return list_item(s, directions, index) ? steps - 1 - step : step;
}

static void expand_scan(td_builder *builder, const td_node *node, td_value **outputs) {
    scan s = describe(node);
    size_t steps = 0;
    td_value ***slices = slice_inputs(builder, &s, &steps);
    size_t trips = TD_MAX(steps, 1);
    td_value **given = td_build_alloc(builder, node->input_count, sizeof(td_value *));
    td_value **results = td_build_alloc(builder, s.body->ir.output_count, sizeof(td_value *));
    td_value **collected = td_build_alloc(builder, s.outputs * trips, sizeof(td_value *));
    td_value *const *captures = node->inputs + node->input_count + s.body->first_capture;

    for (size_t step = 0; step < trips; step++) {
        for (size_t i = 0; i < s.states; i++)
            given[i] = step > 0 ? results[i] : node->inputs[i];
        for (size_t i = 0; i < s.inputs; i++)
            given[s.states + i] =
                slices[i][position_of_step(&s, "scan_input_directions", i, step, trips)];
        td_inline(builder, s.body, given, node->input_count, captures, results,
                  s.body->ir.output_count);
        for (size_t i = 0; i < s.outputs; i++) {
            size_t at = position_of_step(&s, "scan_output_directions", i, step, trips);
            collected[(i * trips) + at] = results[s.states + i];
        }
    }

    for (size_t i = 0; i < TD_MIN(s.states, node->output_count); i++)
        outputs[i] = steps > 0 ? results[i] : node->inputs[i];
    for (size_t i = 0; s.states + i < node->output_count; i++) {
        int64_t axis = list_item(&s, "scan_output_axes", i);
        td_value *y = td_stack(builder, axis, collected + (i * trips), trips);
        if (steps == 0)
            y = TD_OP(builder, "Slice", y, TD_INT_LIST(builder, 0), TD_INT_LIST(builder, 0),
                      TD_INT_LIST(builder, axis));
        outputs[s.states + i] = y;
    }
}

static const td_op ops[] = {
    {"Scan", .inputs = {{"initial_state_and_scan_inputs", TD_STORED_DTYPES, TD_VARIADIC}},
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
