/* RNN, GRU and LSTM. For each direction, one MatMul projects the inputs of all steps at once. What
 * depends on the previous step is one Recurrence node (recurrent.h) if the layer has the default
 * activations and options, and otherwise is unrolled into plain ops. The reverse direction reverses
 * its input and its output. */
#include "compute/ops/nn/recurrent.h"

#include "compute/ops/common/expansion.h"

#include <string.h>
#include <strings.h>

enum { X, W, R, BIASES, LENGTHS, INITIAL_H, INITIAL_C, PEEPHOLES };

typedef struct {
    const char *name;
    int parameters;
    double alpha, beta;
} activation;

static const activation ACTIVATIONS[] = {
    {"Sigmoid"},
    {"Tanh"},
    {"Relu"},
    {"Softsign"},
    {"Softplus"},
    {"LeakyRelu", 1, 0.01},
    {"ThresholdedRelu", 1, 1},
    {"Elu", 1, 1},
    {"HardSigmoid", 2, 0.2, 0.5},
    {"Affine", 2, 1, 0},
    {"ScaledTanh", 2, 1, 1},
};

typedef struct {
    td_builder *builder;
    const td_node *node;
    td_cell cell;
    td_dtype dtype; /* that it is computed in */
    int64_t steps, batch, size, directions;
    bool batch_first;
    td_value *x;       /* [steps, batch, features] */
    td_value *lengths; /* int64[batch], or NULL */
    td_value *is_used; /* bool[steps, batch, 1] if there are lengths */

    /* These change with the direction that is being emitted. */
    activation functions[3];
    size_t functions_read, alphas_read, betas_read;
    td_value *weights, *bias, *peepholes;
} layer;

typedef struct {
    td_value *hidden, *cell;
} state;

/* An RNN has one activation function, a GRU two and an LSTM three. */
static int function_count(td_cell cell) {
    return cell == TD_RNN ? 1 : (int)cell - 1;
}

static const activation *default_function(td_cell cell, int position) {
    const activation *sigmoid = &ACTIVATIONS[0], *hyperbolic_tangent = &ACTIVATIONS[1];
    return cell != TD_RNN && position == 0 ? sigmoid : hyperbolic_tangent;
}

static double next_parameter(const layer *l, const char *list, size_t *read, double otherwise) {
    td_floats values = td_attr_floats(l->node->attrs, list);
    return *read < values.count ? values.items[(*read)++] : otherwise;
}

static activation next_function(layer *l, int position) {
    td_strings names = td_attr_strings(l->node->attrs, "activations");
    if (names.count == 0)
        return *default_function(l->cell, position);
    TD_REQUIRE(l->builder, l->functions_read < names.count,
               "activations has %zu names and needs %" PRId64, names.count,
               l->directions * function_count(l->cell));
    const char *name = names.items[l->functions_read++];
    for (size_t i = 0; i < TD_COUNT_OF(ACTIVATIONS); i++) {
        activation found = ACTIVATIONS[i];
        if (strcasecmp(name, found.name) != 0)
            continue;
        if (found.parameters > 0)
            found.alpha = next_parameter(l, "activation_alpha", &l->alphas_read, found.alpha);
        if (found.parameters > 1)
            found.beta = next_parameter(l, "activation_beta", &l->betas_read, found.beta);
        return found;
    }
    td_error_set(l->builder->error, "there is no activation '%.100s'; there are", name);
    for (size_t i = 0; i < TD_COUNT_OF(ACTIVATIONS); i++)
        td_error_append(l->builder->error, "%s %s", i ? "," : "", ACTIVATIONS[i].name);
    td_build_check(l->builder, TD_INVALID_ARGUMENT);
    return (activation){0};
}

static td_value *activate(const layer *l, int position, td_value *x) {
    const activation *f = &l->functions[position];
    if (!strcmp(f->name, "Affine"))
        return td_affine(l->builder, x, f->alpha, f->beta);
    if (!strcmp(f->name, "ScaledTanh"))
        return td_affine(l->builder,
                         TD_OP(l->builder, "Tanh", td_affine(l->builder, x, f->beta, 0)), f->alpha,
                         0);
    td_attr attrs[] = {TD_FLOAT("alpha", f->alpha), TD_FLOAT("beta", f->beta), {0}};
    attrs[f->parameters] = (td_attr){0};
    return TD_OP_WITH(l->builder, f->name, attrs, x);
}

static td_value *activate_gate(const layer *l, int function, td_value *sum) {
    double bound = td_attr_float(l->node->attrs, "clip");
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

enum { INPUT_GATE, OUTPUT_GATE, FORGET_GATE, CELL_GATE }; /* of an LSTM */
enum { UPDATE_GATE, RESET_GATE, HIDDEN_GATE };            /* of a GRU */

static td_value *lstm_gate(const layer *l, td_value *sums, int64_t index, td_value *cell) {
    td_value *sum = gate(l, sums, 1, index);
    if (l->peepholes)
        sum = TD_OP(l->builder, "Add", sum,
                    TD_OP(l->builder, "Mul", gate(l, l->peepholes, 0, index), cell));
    return activate_gate(l, 0, sum);
}

static state lstm_step(const layer *l, td_value *sums, td_value *cell) {
    td_builder *b = l->builder;
    td_value *input = lstm_gate(l, sums, INPUT_GATE, cell);
    td_value *forget = td_attr_int(l->node->attrs, "input_forget")
                           ? td_affine(b, input, -1, 1)
                           : lstm_gate(l, sums, FORGET_GATE, cell);
    cell = TD_OP(b, "Add", TD_OP(b, "Mul", forget, cell),
                 TD_OP(b, "Mul", input, activate_gate(l, 1, gate(l, sums, 1, CELL_GATE))));
    return (state){TD_OP(b, "Mul", lstm_gate(l, sums, OUTPUT_GATE, cell), activate(l, 2, cell)),
                   cell};
}

static td_value *gru_step(const layer *l, td_value *projected, td_value *recurrent,
                          td_value *hidden) {
    td_builder *b = l->builder;
    td_value *sums = TD_OP(b, "Add", projected, recurrent);
    td_value *update = activate_gate(l, 0, gate(l, sums, 1, UPDATE_GATE));
    td_value *reset = activate_gate(l, 0, gate(l, sums, 1, RESET_GATE));
    td_value *remembered =
        td_attr_int(l->node->attrs, "linear_before_reset")
            ? TD_OP(b, "Mul", reset, gate(l, recurrent, 1, HIDDEN_GATE))
            : linear(b, TD_OP(b, "Mul", reset, hidden), gate(l, l->weights, 0, HIDDEN_GATE),
                     gate(l, l->bias, 0, HIDDEN_GATE));
    td_value *candidate =
        activate_gate(l, 1, TD_OP(b, "Add", gate(l, projected, 1, HIDDEN_GATE), remembered));
    return TD_OP(b, "Add", candidate, TD_OP(b, "Mul", update, TD_OP(b, "Sub", hidden, candidate)));
}

static state step(const layer *l, td_value *projected, state before) {
    td_value *recurrent = linear(l->builder, before.hidden, l->weights, l->bias);
    if (l->cell == TD_GRU)
        return (state){gru_step(l, projected, recurrent, before.hidden)};
    td_value *sums = TD_OP(l->builder, "Add", projected, recurrent);
    return l->cell == TD_LSTM ? lstm_step(l, sums, before.cell)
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

static bool has_default_options(const layer *l) {
    const td_attr *attrs = l->node->attrs;
    for (int i = 0; i < function_count(l->cell); i++)
        if (l->functions[i].name != default_function(l->cell, i)->name)
            return false;
    return !l->peepholes && !td_attr_get(attrs, "clip") &&
           (l->cell != TD_LSTM || !td_attr_int(attrs, "input_forget")) &&
           (l->cell != TD_GRU || td_attr_int(attrs, "linear_before_reset"));
}

/* All states, from the first on: [steps + 1, batch, size]. */
static state run_through_time(const layer *l, td_value *projected, state first) {
    if (!has_default_options(l) ||
        !td_target_has_kernel_or_fallback(&l->builder->target, "Recurrence", l->dtype))
        return unroll(l, projected, first);
    td_value *all[2] = {0};
    td_emit_many(l->builder, "Recurrence", TD_ATTRS(TD_INT("gates", l->cell)),
                 TD_VALUES(projected, l->weights, l->bias, first.hidden, first.cell), all,
                 first.cell ? 2 : 1);
    return (state){all[0], all[1]};
}

/* One direction's part of an input, or zeros if that is absent. */
static td_value *direction_part(const layer *l, int position, int axis, int64_t direction,
                                td_shape shape) {
    td_value *x = l->node->inputs[position];
    if (!x)
        return td_filled(l->builder, l->dtype, shape, 0);
    x = td_slice(l->builder, x, axis, direction, direction + 1);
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

/* Stores the direction's part of each output. */
static void run_direction(layer *l, int64_t direction, td_value **results) {
    td_builder *b = l->builder;
    int64_t width = l->cell * l->size;
    for (int i = 0; i < function_count(l->cell); i++)
        l->functions[i] = next_function(l, i);
    td_value *biases = direction_part(l, BIASES, 0, direction, TD_SHAPE(2 * width));
    l->bias = td_slice(b, biases, 0, width, 2 * width);
    l->weights = direction_part(l, R, 0, direction, TD_SHAPE(width, l->size));
    if (l->cell == TD_LSTM && l->node->inputs[PEEPHOLES])
        l->peepholes = direction_part(l, PEEPHOLES, 0, direction, TD_SHAPE(3 * l->size));
    td_shape one = TD_SHAPE(l->batch, l->size);
    state first = {direction_part(l, INITIAL_H, l->batch_first, direction, one),
                   l->cell == TD_LSTM ? direction_part(l, INITIAL_C, l->batch_first, direction, one)
                                      : NULL};

    bool backwards = direction > 0 || td_attr_is(l->node->attrs, "direction", "reverse");
    td_value *projected =
        linear(b, backwards ? reversed(l, l->x) : l->x,
               direction_part(l, W, 0, direction, TD_SHAPE(width, l->x->shape.sizes[2])),
               td_slice(b, biases, 0, 0, width));
    state all = run_through_time(l, projected, first);
    td_value *y = without_padding(l, td_slice(b, all.hidden, 0, 1, l->steps + 1));
    results[0] = backwards ? reversed(l, y) : y;
    results[1] = last_state(l, all.hidden);
    results[2] = all.cell ? last_state(l, all.cell) : NULL;
}

static layer describe(td_builder *builder, const td_node *node) {
    td_require_rank(builder, node, X, 3);
    td_require_rank(builder, node, R, 3);
    layer l = {builder, node, *(const td_cell *)node->op->details,
               td_working_dtype(node->inputs[X]->dtype)};
    l.batch_first = td_attr_int(node->attrs, "layout");
    l.x = td_move_axis(builder, td_cast(builder, node->inputs[X], l.dtype), l.batch_first, 0);
    l.steps = l.x->shape.sizes[0];
    l.batch = l.x->shape.sizes[1];
    l.size = node->inputs[R]->shape.sizes[2];
    l.directions = td_attr_is(node->attrs, "direction", "bidirectional") ? 2 : 1;

    int64_t width = l.cell * l.size, stated = td_attr_int(node->attrs, "hidden_size");
    td_shape states = l.batch_first ? TD_SHAPE(l.batch, l.directions, l.size)
                                    : TD_SHAPE(l.directions, l.batch, l.size);
    td_require_shape(builder, node, R, TD_SHAPE(l.directions, width, stated ? stated : l.size));
    td_require_shape(builder, node, W, TD_SHAPE(l.directions, width, l.x->shape.sizes[2]));
    td_require_shape(builder, node, BIASES, TD_SHAPE(l.directions, 2 * width));
    td_require_shape(builder, node, LENGTHS, TD_SHAPE(l.batch));
    td_require_shape(builder, node, INITIAL_H, states);
    if (l.cell == TD_LSTM) {
        td_require_shape(builder, node, INITIAL_C, states);
        td_require_shape(builder, node, PEEPHOLES, TD_SHAPE(l.directions, 3 * l.size));
    }
    return l;
}

static void expand_recurrent(td_builder *builder, const td_node *node, td_value **outputs) {
    layer l = describe(builder, node);
    if (node->inputs[LENGTHS]) {
        /* A negative length would be a valid index from the end, so it is moved out of range. */
        td_value *given = td_cast(builder, node->inputs[LENGTHS], TD_INT64);
        l.lengths = TD_OP(builder, "Where", td_with_number(builder, "Less", given, 0),
                          td_affine(builder, given, 1, -(double)l.steps - 1), given);
        l.is_used = TD_OP(builder, "Less", td_along(builder, td_arange(builder, l.steps), 0, 3),
                          td_along(builder, l.lengths, 1, 3));
        l.x = without_padding(&l, l.x);
    }
    td_value *results[2][3] = {0};
    for (int64_t direction = 0; direction < l.directions; direction++)
        run_direction(&l, direction, results[direction]);

    for (size_t i = 0; i < node->output_count; i++) {
        int direction_axis = i == 0 ? 1 : 0; /* Y has the steps before the directions. */
        td_value *y = td_stack(builder, direction_axis,
                               (td_value *[]){results[0][i], results[1][i]}, (size_t)l.directions);
        if (l.batch_first)
            y = td_move_axis(builder, y, y->shape.rank - 2, 0);
        outputs[i] = td_cast(builder, y, node->inputs[X]->dtype);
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

// clang-format off
#define OPTIONAL_FLOATS TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE
#define LAYER_INPUTS                                                                               \
    {"X", TD_FLOATS},                                                                              \
    {"W", TD_FLOATS, TD_SAME_DTYPE},                                                               \
    {"R", TD_FLOATS, TD_SAME_DTYPE},                                                               \
    {"B", OPTIONAL_FLOATS},                                                                        \
    {"sequence_lens", TD_INDICES, TD_OPTIONAL},                                                    \
    {"initial_h", OPTIONAL_FLOATS}
#define LAYER_OUTPUTS {"Y", .flags = TD_OPTIONAL}, {"Y_h", .flags = TD_OPTIONAL}
#define LAYER_ATTRS                                                                                \
    {TD_OPTIONAL_ATTR("activation_alpha", TD_ATTR_FLOATS)},                                        \
    {TD_OPTIONAL_ATTR("activation_beta", TD_ATTR_FLOATS)},                                         \
    {TD_OPTIONAL_ATTR("activations", TD_ATTR_STRINGS)},                                            \
    {TD_OPTIONAL_ATTR("clip", TD_ATTR_FLOAT), TD_POSITIVE},                                        \
    {TD_STRING("direction", "forward"), .choices = "forward|reverse|bidirectional"},               \
    {TD_OPTIONAL_ATTR("hidden_size", TD_ATTR_INT), TD_POSITIVE},                                   \
    {TD_INT("layout", 0), .range = TD_FLAG}
// clang-format on

static const td_op ops[] = {
    {"RNN", .inputs = {LAYER_INPUTS}, .outputs = {LAYER_OUTPUTS}, .attrs = {LAYER_ATTRS},
     .expand = expand_recurrent, .details = &(const td_cell){TD_RNN}},
    {"GRU", .inputs = {LAYER_INPUTS}, .outputs = {LAYER_OUTPUTS},
     .attrs = {LAYER_ATTRS, {TD_INT("linear_before_reset", 0)}}, .expand = expand_recurrent,
     .details = &(const td_cell){TD_GRU}},
    {"LSTM", .inputs = {LAYER_INPUTS, {"initial_c", OPTIONAL_FLOATS}, {"P", OPTIONAL_FLOATS}},
     .outputs = {LAYER_OUTPUTS, {"Y_c", .flags = TD_OPTIONAL}},
     .attrs = {LAYER_ATTRS, {TD_INT("input_forget", 0), .range = TD_FLAG}},
     .expand = expand_recurrent, .details = &(const td_cell){TD_LSTM}},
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
