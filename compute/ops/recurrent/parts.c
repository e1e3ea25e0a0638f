/* A recurrent layer in ops that have gradients, for training and for targets without a kernel. For
 * each direction, one MatMul projects the inputs of all steps at once. What depends on the previous
 * step is one Recurrence node (recurrent.h) if the layer has the usual options, and otherwise is
 * unrolled into plain ops. The reverse direction reverses its input and its output. */
#include "compute/ops/common/expansion.h"
#include "compute/ops/recurrent/recurrent.h"

typedef struct {
    td_builder *builder;
    const td_node *node;
    td_dtype dtype;
    int64_t steps, batch, size;
    td_value *x;       /* [steps, batch, features] */
    td_value *lengths; /* int64[batch], or NULL */
    td_value *is_used; /* bool[steps, batch, 1] if there are lengths */

    /* These change with the direction that is being emitted. */
    td_cell_rule rule;
    td_value *weights, *bias, *peepholes;
} layer;

typedef struct {
    td_value *hidden, *cell;
} state;

static td_value *activate(const layer *l, int position, td_value *x) {
    td_builder *b = l->builder;
    const td_cell_function *f = &l->rule.functions[position];
    if (f->kind == TD_CELL_AFFINE)
        return td_affine(b, x, f->alpha, f->beta);
    if (f->kind == TD_CELL_SCALED_TANH)
        return td_affine(b, TD_OP(b, "Tanh", td_affine(b, x, f->beta, 0)), f->alpha, 0);
    td_attr attrs[] = {TD_FLOAT("alpha", f->alpha), TD_FLOAT("beta", f->beta), {0}};
    attrs[td_cell_functions[f->kind].parameters] = (td_attr){0};
    return TD_OP_WITH(b, td_cell_functions[f->kind].name, attrs, x);
}

static td_value *activate_gate(const layer *l, int function, td_value *sum) {
    double bound = l->rule.clip;
    return activate(l, function, bound > 0 ? td_clip(l->builder, sum, -bound, bound) : sum);
}

/* One gate's part of an axis that has them all. */
static td_value *gate(const layer *l, td_value *all, int axis, int64_t index) {
    return td_slice(l->builder, all, axis, index * l->size, (index + 1) * l->size);
}

static td_value *linear(td_builder *builder, td_value *x, td_value *weights, td_value *bias) {
    return TD_OP(builder, "Add", TD_OP(builder, "MatMul", x, td_move_axis(builder, weights, 0, 1)),
                 bias);
}

static td_value *lstm_gate(const layer *l, td_value *sums, int64_t index, td_value *cell) {
    td_value *sum = gate(l, sums, 1, index);
    if (l->peepholes)
        sum = TD_OP(l->builder, "Add", sum,
                    TD_OP(l->builder, "Mul", gate(l, l->peepholes, 0, index), cell));
    return activate_gate(l, 0, sum);
}

static state lstm_step(const layer *l, td_value *sums, td_value *cell) {
    td_builder *b = l->builder;
    td_value *input = lstm_gate(l, sums, TD_INPUT_GATE, cell);
    td_value *forget = l->rule.couples_gates ? td_affine(b, input, -1, 1)
                                             : lstm_gate(l, sums, TD_FORGET_GATE, cell);
    cell = TD_OP(b, "Add", TD_OP(b, "Mul", forget, cell),
                 TD_OP(b, "Mul", input, activate_gate(l, 1, gate(l, sums, 1, TD_CELL_GATE))));
    return (state){TD_OP(b, "Mul", lstm_gate(l, sums, TD_OUTPUT_GATE, cell), activate(l, 2, cell)),
                   cell};
}

static td_value *gru_step(const layer *l, td_value *projected, td_value *recurrent,
                          td_value *hidden) {
    td_builder *b = l->builder;
    td_value *sums = TD_OP(b, "Add", projected, recurrent);
    td_value *update = activate_gate(l, 0, gate(l, sums, 1, TD_UPDATE_GATE));
    td_value *reset = activate_gate(l, 0, gate(l, sums, 1, TD_RESET_GATE));
    td_value *remembered =
        !l->rule.resets_first
            ? TD_OP(b, "Mul", reset, gate(l, recurrent, 1, TD_HIDDEN_GATE))
            : linear(b, TD_OP(b, "Mul", reset, hidden), gate(l, l->weights, 0, TD_HIDDEN_GATE),
                     gate(l, l->bias, 0, TD_HIDDEN_GATE));
    td_value *candidate =
        activate_gate(l, 1, TD_OP(b, "Add", gate(l, projected, 1, TD_HIDDEN_GATE), remembered));
    return TD_OP(b, "Add", candidate, TD_OP(b, "Mul", update, TD_OP(b, "Sub", hidden, candidate)));
}

static state step(const layer *l, td_value *projected, state before) {
    td_value *recurrent = linear(l->builder, before.hidden, l->weights, l->bias);
    if (l->rule.cell == TD_GRU)
        return (state){gru_step(l, projected, recurrent, before.hidden)};
    td_value *sums = TD_OP(l->builder, "Add", projected, recurrent);
    return l->rule.cell == TD_LSTM ? lstm_step(l, sums, before.cell)
                                   : (state){activate_gate(l, 0, sums)};
}

static state unroll(const layer *l, td_value *projected, state first) {
    td_value **inputs = td_unstack(l->builder, projected);
    size_t count = (size_t)l->steps + 1;
    td_value **hidden = td_build_alloc(l->builder, 2 * count, sizeof(td_value *));
    td_value **cell = hidden + count;
    for (size_t t = 0; t < count; t++) {
        state now = t == 0 ? first : step(l, inputs[t - 1], (state){hidden[t - 1], cell[t - 1]});
        hidden[t] = now.hidden;
        cell[t] = now.cell;
    }
    return (state){td_stack(l->builder, 0, hidden, count),
                   first.cell ? td_stack(l->builder, 0, cell, count) : NULL};
}

/* All states, from the first on: [steps + 1, batch, size]. */
static state run_through_time(const layer *l, td_value *projected, state first) {
    if (!l->rule.is_plain || l->rule.resets_first ||
        !td_target_has_kernel_or_fallback(&l->builder->target, "Recurrence", l->dtype))
        return unroll(l, projected, first);
    td_value *all[2] = {0};
    td_emit_many(l->builder, "Recurrence", TD_ATTRS(TD_INT("gates", l->rule.cell)),
                 TD_VALUES(projected, l->weights, l->bias, first.hidden, first.cell), all,
                 first.cell ? 2 : 1);
    return (state){all[0], all[1]};
}

/* One direction's part of an input, or NULL if that is absent. */
static td_value *direction_part(const layer *l, size_t position, int64_t direction,
                                td_shape shape) {
    td_value *x = l->node->inputs[position];
    if (!x)
        return NULL;
    x = td_slice(l->builder, x, 0, direction, direction + 1);
    return td_cast(l->builder, td_reshape(l->builder, x, shape), l->dtype);
}

static td_value *without_padding(const layer *l, td_value *x) {
    return l->lengths ? td_masked(l->builder, l->is_used, x) : x;
}

static td_value *reversed(const layer *l, td_value *x) {
    td_builder *b = l->builder;
    if (l->lengths)
        return TD_OP(b, "ReverseSequence", x, l->lengths);
    return TD_OP(b, "Slice", x, TD_INT_LIST(b, -1), TD_INT_LIST(b, INT64_MIN), TD_INT_LIST(b, 0),
                 TD_INT_LIST(b, -1));
}

/* The recurrence runs on over a sequence's padding, so its last state is gathered at its length. A
 * sequence of no steps gets zeros. */
static td_value *last_state(const layer *l, td_value *states) {
    td_builder *b = l->builder;
    td_shape shape = TD_SHAPE(l->batch, l->size);
    if (!l->lengths && l->steps == 0)
        return td_filled(b, l->dtype, shape, 0);
    if (!l->lengths)
        return td_reshape(b, td_slice(b, states, 0, l->steps, l->steps + 1), shape);
    td_value *places = td_stack(b, 1, TD_VALUES(l->lengths, td_arange(b, l->batch)));
    td_value *has_steps = td_with_number(b, "Greater", td_along(b, l->lengths, 0, 2), 0);
    return td_masked(b, has_steps, TD_OP(b, "GatherND", states, places));
}

/* One direction's part of W or R, as [gates * size, depth] in the layer's dtype. */
static td_value *direction_weights(const layer *l, size_t position, int64_t direction) {
    td_builder *b = l->builder;
    const int64_t *sizes = l->node->inputs[position]->shape.sizes;
    td_value *weights = direction_part(l, position, direction, TD_SHAPE(sizes[1], sizes[2]));
    if (td_attr_int(l->node->attrs, "quantized"))
        weights = td_move_axis(b, weights, 0, 1);
    size_t scale = td_layer_scale_of(position);
    td_shape column = TD_SHAPE(weights->shape.sizes[0], 1);
    if (l->node->inputs[scale + 1])
        weights = TD_OP(b, "Sub", weights, direction_part(l, scale + 1, direction, column));
    if (l->node->inputs[scale])
        weights = TD_OP(b, "Mul", weights, direction_part(l, scale, direction, column));
    return weights;
}

/* Stores the direction's part of each output. */
static void run_direction(layer *l, int64_t direction, td_value **results) {
    td_builder *b = l->builder;
    bool has_peepholes = l->node->inputs[TD_LAYER_PEEPHOLES] != NULL;
    l->rule = td_cell_rule_of(l->node->attrs, direction, has_peepholes);
    int64_t width = l->rule.cell * l->size;
    td_value *biases = direction_part(l, TD_LAYER_BIASES, direction, TD_SHAPE(2 * width));
    l->bias = td_slice(b, biases, 0, width, 2 * width);
    l->weights = direction_weights(l, TD_LAYER_R, direction);
    l->peepholes = direction_part(l, TD_LAYER_PEEPHOLES, direction, TD_SHAPE(3 * l->size));
    td_shape one = TD_SHAPE(l->batch, l->size);
    state first = {direction_part(l, TD_LAYER_HIDDEN, direction, one),
                   direction_part(l, TD_LAYER_CELL, direction, one)};

    td_value *projected =
        linear(b, l->rule.backwards ? reversed(l, l->x) : l->x,
               direction_weights(l, TD_LAYER_W, direction), td_slice(b, biases, 0, 0, width));
    state all = run_through_time(l, projected, first);
    td_value *y = without_padding(l, td_slice(b, all.hidden, 0, 1, l->steps + 1));
    results[0] = l->rule.backwards ? reversed(l, y) : y;
    results[1] = last_state(l, all.hidden);
    results[2] = all.cell ? last_state(l, all.cell) : NULL;
}

void td_expand_recurrent_parts(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[TD_LAYER_X];
    const int64_t *states = node->inputs[TD_LAYER_HIDDEN]->shape.sizes, directions = states[0];
    layer l = {builder, node, x->dtype, x->shape.sizes[0], states[1], states[2], x};
    if (node->inputs[TD_LAYER_LENGTHS]) {
        /* A negative length would be a valid index from the end, so it is moved out of range. */
        td_value *given = td_cast(builder, node->inputs[TD_LAYER_LENGTHS], TD_INT64);
        l.lengths = TD_OP(builder, "Where", td_with_number(builder, "Less", given, 0),
                          td_affine(builder, given, 1, -(double)l.steps - 1), given);
        l.is_used = TD_OP(builder, "Less", td_along(builder, td_arange(builder, l.steps), 0, 3),
                          td_along(builder, l.lengths, 1, 3));
        l.x = without_padding(&l, l.x);
    }
    td_value *results[2][3] = {0};
    for (int64_t direction = 0; direction < directions; direction++)
        run_direction(&l, direction, results[direction]);

    for (size_t i = 0; i < node->output_count && results[0][i]; i++) {
        int direction_axis = i == 0 ? 1 : 0; /* Y has the steps before the directions. */
        outputs[i] = td_stack(builder, direction_axis, (td_value *[]){results[0][i], results[1][i]},
                              (size_t)directions);
    }
}

static td_status recurrence_shape(td_call *call) {
    td_dtype dtype = td_input(call, TD_PROJECTED)->dtype;
    const td_shape *projected = &td_input(call, TD_PROJECTED)->shape;
    td_shape states = TD_SHAPE(projected->sizes[0] + 1, projected->sizes[1],
                               td_input(call, TD_WEIGHTS)->shape.sizes[1]);
    td_set_output(call, 0, dtype, &states);
    td_set_output(call, 1, dtype, &states);
    return TD_OK;
}

static td_status recurrence_gradient_shape(td_call *call) {
    td_dtype dtype = td_input(call, TD_PROJECTED)->dtype;
    const td_shape *projected = &td_input(call, TD_PROJECTED)->shape;
    td_shape one = TD_SHAPE(projected->sizes[1], td_input(call, TD_WEIGHTS)->shape.sizes[1]);
    td_set_output(call, TD_D_PROJECTED, dtype, projected);
    td_set_output(call, TD_D_FIRST_HIDDEN, dtype, &one);
    td_set_output(call, TD_D_FIRST_CELL, dtype, &one);
    td_set_output(call, TD_D_RECURRENT, dtype, projected);
    return TD_OK;
}

/* The gates are not kept: with all states known, one product gives them again. */
static void recurrence_gradient(td_builder *builder, const td_node *node,
                                td_value *const *gradients, td_value **input_gradients) {
    td_value *projected = node->inputs[TD_PROJECTED], *weights = node->inputs[TD_WEIGHTS];
    td_value *hidden = node->outputs[0];
    const int64_t *sizes = projected->shape.sizes;
    td_value *before = td_reshape(builder, td_slice(builder, hidden, 0, 0, sizes[0]),
                                  TD_SHAPE(sizes[0] * sizes[1], hidden->shape.sizes[2]));
    td_value *recurrent = linear(builder, before, weights, node->inputs[TD_BIAS]);
    td_value *d_hidden =
        gradients[0] ? gradients[0] : td_filled(builder, hidden->dtype, hidden->shape, 0);

    bool is_gru = td_attr_int(node->attrs, "gates") == TD_GRU;
    td_value *d[4];
    td_emit_many(
        builder, "RecurrenceGradient", node->attrs,
        TD_VALUES(projected, weights, recurrent, hidden, node->outputs[1], d_hidden, gradients[1]),
        d, is_gru ? 4 : 3);
    td_value *d_recurrent =
        td_reshape(builder, d[is_gru ? TD_D_RECURRENT : TD_D_PROJECTED], recurrent->shape);
    input_gradients[TD_PROJECTED] = d[TD_D_PROJECTED];
    input_gradients[TD_WEIGHTS] =
        TD_OP(builder, "MatMul", td_move_axis(builder, d_recurrent, 0, 1), before);
    input_gradients[TD_BIAS] = d_recurrent;
    input_gradients[TD_FIRST_HIDDEN] = d[TD_D_FIRST_HIDDEN];
    input_gradients[TD_FIRST_CELL] = node->inputs[TD_FIRST_CELL] ? d[TD_D_FIRST_CELL] : NULL;
}

#define OPTIONAL_FLOATS TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE

static const td_op ops[] = {
    {"Recurrence",
     .inputs =
         {{"projected"}, {"weights"}, {"bias"}, {"first_hidden"}, {"first_cell", OPTIONAL_FLOATS}},
     .outputs = {{"hidden"}, {"cell", .flags = TD_OPTIONAL}},
     .attrs = {{TD_REQUIRED_ATTR("gates", TD_ATTR_INT)}}, .flags = TD_OP_INTERNAL,
     .shape = recurrence_shape, .gradient = recurrence_gradient},
    {"RecurrenceGradient",
     .inputs = {{"projected"},
                {"weights"},
                {"recurrent"},
                {"hidden"},
                {"cell", OPTIONAL_FLOATS},
                {"d_hidden"},
                {"d_cell", OPTIONAL_FLOATS}},
     .outputs = {{"d_projected"},
                 {"d_first_hidden"},
                 {"d_first_cell"},
                 {"d_recurrent", .flags = TD_OPTIONAL}},
     .attrs = {{TD_REQUIRED_ATTR("gates", TD_ATTR_INT)}}, .flags = TD_OP_INTERNAL,
     .shape = recurrence_gradient_shape},
};
TD_REGISTER_OPS(ops);
