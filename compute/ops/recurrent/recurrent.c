/* RNN, GRU and LSTM. Their expansion checks the operands, brings them into one form, and emits the
 * whole layer as one node (recurrent.h). Narrow weights reach that node as they are stored. */
#include "compute/ops/recurrent/recurrent.h"

#include "compute/core/schema.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/common/kernel_query.h"
#include "compute/ops/quantized/weights.h"

#include <strings.h>

enum { MOST_FUNCTIONS = 6 }; /* three in each direction */

const td_cell_function_spec td_cell_functions[] = {
    [TD_CELL_SIGMOID] = {"Sigmoid"},
    [TD_CELL_TANH] = {"Tanh"},
    [TD_CELL_RELU] = {"Relu"},
    [TD_CELL_SOFTSIGN] = {"Softsign"},
    [TD_CELL_SOFTPLUS] = {"Softplus"},
    [TD_CELL_LEAKY_RELU] = {"LeakyRelu", 1, 0.01},
    [TD_CELL_THRESHOLDED_RELU] = {"ThresholdedRelu", 1, 1},
    [TD_CELL_ELU] = {"Elu", 1, 1},
    [TD_CELL_HARD_SIGMOID] = {"HardSigmoid", 2, 0.2, 0.5},
    [TD_CELL_AFFINE] = {"Affine", 2, 1, 0},
    [TD_CELL_SCALED_TANH] = {"ScaledTanh", 2, 1, 1},
};

/* ---- The functions ---- */

/* An RNN has one activation function, a GRU two and an LSTM three. */
static int64_t function_count(td_cell cell) {
    return cell == TD_RNN ? 1 : (int64_t)cell - 1;
}

static td_cell_function_kind default_function(td_cell cell, int64_t position) {
    return cell != TD_RNN && position == 0 ? TD_CELL_SIGMOID : TD_CELL_TANH;
}

static td_cell_function_kind function_named(td_builder *builder, const char *name) {
    for (size_t i = 0; i < TD_COUNT_OF(td_cell_functions); i++)
        if (strcasecmp(name, td_cell_functions[i].name) == 0)
            return (td_cell_function_kind)i;
    td_error_set(builder->error, "there is no activation '%.100s'; there are", name);
    for (size_t i = 0; i < TD_COUNT_OF(td_cell_functions); i++)
        td_error_append(builder->error, "%s %s", i ? "," : "", td_cell_functions[i].name);
    td_build_abort(builder, TD_INVALID_ARGUMENT);
}

/* Those of all directions, each with its own parameters. */
typedef struct {
    int64_t count, kinds[MOST_FUNCTIONS];
    double alphas[MOST_FUNCTIONS], betas[MOST_FUNCTIONS];
} function_list;

static double take_parameter(td_floats *left, double otherwise) {
    if (left->count == 0)
        return otherwise;
    left->count--;
    return *left->items++;
}

static function_list read_functions(td_builder *builder, const td_attr *attrs, td_cell cell,
                                    int64_t directions) {
    td_strings names = td_attr_strings(attrs, "activations");
    td_floats alphas = td_attr_floats(attrs, "activation_alpha");
    td_floats betas = td_attr_floats(attrs, "activation_beta");
    function_list list = {directions * function_count(cell)};
    TD_REQUIRE(builder, names.count == 0 || names.count >= (size_t)list.count,
               "activations has %zu names and needs %" PRId64, names.count, list.count);
    for (int64_t i = 0; i < list.count; i++) {
        list.kinds[i] = names.count ? function_named(builder, names.items[i])
                                    : default_function(cell, i % function_count(cell));
        const td_cell_function_spec *spec = &td_cell_functions[list.kinds[i]];
        list.alphas[i] = spec->parameters > 0 ? take_parameter(&alphas, spec->alpha) : 0;
        list.betas[i] = spec->parameters > 1 ? take_parameter(&betas, spec->beta) : 0;
    }
    return list;
}

td_cell_rule td_cell_rule_of(const td_attr *attrs, int64_t direction, bool has_peepholes) {
    td_cell_rule rule = {.cell = (td_cell)td_attr_int(attrs, "gates"),
                         .backwards = direction > 0 || td_attr_int(attrs, "reverse"),
                         .clip = td_attr_float(attrs, "clip"),
                         .couples_gates = td_attr_int(attrs, "couples_gates"),
                         .resets_first = td_attr_int(attrs, "resets_first")};
    rule.is_plain = !has_peepholes && rule.clip == 0 && !rule.couples_gates;
    for (int64_t i = 0; i < function_count(rule.cell); i++) {
        int64_t at = (direction * function_count(rule.cell)) + i;
        rule.functions[i] = (td_cell_function){
            (td_cell_function_kind)td_attr_ints(attrs, "functions").items[at],
            td_attr_floats(attrs, "alphas").items[at], td_attr_floats(attrs, "betas").items[at]};
        rule.is_plain &= rule.functions[i].kind == default_function(rule.cell, i);
    }
    return rule;
}

/* ---- The operands ---- */

typedef struct {
    td_builder *builder;
    const td_node *node;
    td_cell cell;
    bool quantized, batch_first;
    td_dtype dtype; /* that it is computed in */
    int64_t directions, batch, size, width;
    td_value *operands[TD_LAYER_INPUTS];
} layer;

static td_shape weights_shape(const layer *l, int64_t depth) {
    return l->quantized ? TD_SHAPE(l->directions, depth, l->width)
                        : TD_SHAPE(l->directions, l->width, depth);
}

static void check_shapes(layer *l) {
    td_builder *b = l->builder;
    const td_node *node = l->node;
    td_require_rank(b, node, TD_LAYER_X, 3);
    td_require_rank(b, node, TD_LAYER_R, 3);
    const int64_t *x = node->inputs[TD_LAYER_X]->shape.sizes;
    l->directions = td_attr_is(node->attrs, "direction", "bidirectional") ? 2 : 1;
    l->batch = x[l->batch_first ? 0 : 1];
    l->size = node->inputs[TD_LAYER_R]->shape.sizes[l->quantized ? 1 : 2];
    l->width = l->cell * l->size;

    int64_t stated = td_attr_int(node->attrs, "hidden_size");
    td_shape states = l->batch_first ? TD_SHAPE(l->batch, l->directions, l->size)
                                     : TD_SHAPE(l->directions, l->batch, l->size);
    td_require_shape(b, node, TD_LAYER_R, weights_shape(l, stated ? stated : l->size));
    td_require_shape(b, node, TD_LAYER_W, weights_shape(l, x[2]));
    td_require_shape(b, node, TD_LAYER_BIASES, TD_SHAPE(l->directions, 2 * l->width));
    td_require_shape(b, node, TD_LAYER_LENGTHS, TD_SHAPE(l->batch));
    td_require_shape(b, node, TD_LAYER_HIDDEN, states);
    if (l->cell == TD_LSTM) {
        td_require_shape(b, node, TD_LAYER_CELL, states);
        td_require_shape(b, node, TD_LAYER_PEEPHOLES, TD_SHAPE(l->directions, 3 * l->size));
    }
}

/* An input in the layer's dtype, or zeros of that shape if it is absent. */
static td_value *floats_or_zeros(const layer *l, size_t position, td_shape shape) {
    td_value *x = l->node->inputs[position];
    return x ? td_cast(l->builder, x, l->dtype) : td_filled(l->builder, l->dtype, shape, 0);
}

static td_value *first_state(const layer *l, size_t position) {
    td_value *x = floats_or_zeros(l, position, TD_SHAPE(l->directions, l->batch, l->size));
    return l->node->inputs[position] ? td_move_axis(l->builder, x, l->batch_first, 0) : x;
}

/* A scale or zero point, which is for a whole weight or for each of its rows, as [D, width].
 * `along` is the shape in which it broadcasts to that. Accepts NULL. */
static td_value *for_each_row(const layer *l, td_value *parameter, td_shape along) {
    return parameter ? td_broadcast_to(l->builder, td_reshape(l->builder, parameter, along),
                                       TD_SHAPE(l->directions, l->width))
                     : NULL;
}

static void take_quantized_weights(layer *l, size_t position) {
    size_t scale = td_layer_scale_of(position);
    l->operands[position] = l->node->inputs[position];
    for (size_t i = scale; i <= scale + 1; i++) {
        td_value *parameter = l->node->inputs[i];
        bool is_by_column = parameter->shape.rank > 1;
        td_require_shape(l->builder, l->node, (int)i,
                         is_by_column ? TD_SHAPE(l->directions, l->width)
                                      : TD_SHAPE(l->directions));
        l->operands[i] =
            for_each_row(l, parameter, TD_SHAPE(l->directions, is_by_column ? l->width : 1));
    }
    l->operands[scale] = td_cast(l->builder, l->operands[scale], l->dtype);
}

/* For for_each_row; of rank 0 unless each row of the weight has one scale. */
static td_shape scales_along(const layer *l, const td_node *dequantize) {
    int64_t count = td_shape_count(&dequantize->inputs[TD_WEIGHT_SCALE]->shape);
    int64_t axis = td_attr_int(dequantize->attrs, "axis");
    if (count == 1)
        return TD_SHAPE(1, 1);
    if (td_attr_int(dequantize->attrs, "block_size") > 0)
        return axis == 2 && count == l->directions * l->width ? TD_SHAPE(l->directions, l->width)
                                                              : (td_shape){0};
    if (axis == 2)
        return (td_shape){0};
    return axis == 0 ? TD_SHAPE(l->directions, 1) : TD_SHAPE(1, l->width);
}

/* What a float32 weight was widened from, if the kernel can read that; else the weight itself. */
static td_value *stored_form(const layer *l, td_value *weights) {
    const td_node *cast = td_produced_by(weights, "Cast");
    if (cast && td_dtype_in(cast->inputs[0]->dtype, TD_HALVES) && td_node_is_static(cast))
        return cast->inputs[0];
    const td_node *dequantize = td_produced_by(weights, "DequantizeWeights");
    if (dequantize && td_node_is_static(dequantize) && scales_along(l, dequantize).rank > 0)
        return dequantize->inputs[TD_WEIGHT_CODES];
    return weights;
}

static void take_float_weights(layer *l, size_t position, bool as_stored) {
    td_value *weights = td_cast(l->builder, l->node->inputs[position], l->dtype);
    l->operands[position] = as_stored ? stored_form(l, weights) : weights;
    const td_node *dequantize = td_produced_by(weights, "DequantizeWeights");
    if (!dequantize || l->operands[position] == weights)
        return;
    td_value **scale = &l->operands[td_layer_scale_of(position)];
    td_shape along = scales_along(l, dequantize);
    scale[0] =
        for_each_row(l, td_cast(l->builder, dequantize->inputs[TD_WEIGHT_SCALE], l->dtype), along);
    scale[1] = for_each_row(l, dequantize->inputs[TD_WEIGHT_ZERO_POINT], along);
}

static void take_weights(layer *l, bool as_stored) {
    for (size_t position = TD_LAYER_W; position <= TD_LAYER_R; position++) {
        td_value **scale = &l->operands[td_layer_scale_of(position)];
        scale[0] = scale[1] = NULL;
        if (l->quantized)
            take_quantized_weights(l, position);
        else
            take_float_weights(l, position, as_stored);
    }
}

static void take_other_operands(layer *l) {
    td_builder *b = l->builder;
    td_value *const *inputs = l->node->inputs, **operands = l->operands;
    operands[TD_LAYER_X] =
        td_move_axis(b, td_cast(b, inputs[TD_LAYER_X], l->dtype), l->batch_first, 0);
    operands[TD_LAYER_BIASES] =
        floats_or_zeros(l, TD_LAYER_BIASES, TD_SHAPE(l->directions, 2 * l->width));
    if (inputs[TD_LAYER_LENGTHS])
        operands[TD_LAYER_LENGTHS] = td_cast(b, inputs[TD_LAYER_LENGTHS], TD_INT64);
    operands[TD_LAYER_HIDDEN] = first_state(l, TD_LAYER_HIDDEN);
    if (l->cell != TD_LSTM)
        return;
    operands[TD_LAYER_CELL] = first_state(l, TD_LAYER_CELL);
    if (inputs[TD_LAYER_PEEPHOLES])
        operands[TD_LAYER_PEEPHOLES] = td_cast(b, inputs[TD_LAYER_PEEPHOLES], l->dtype);
}

/* ---- The layer ---- */

static bool has_own_kernel(const layer *l, const td_attr *attrs) {
    return td_would_support(l->builder, "RecurrentLayer", attrs, l->operands, TD_LAYER_INPUTS, 3);
}

/* A GPU projects the inputs itself if it is given the parts, so it falls back on the CPU's kernel
 * only to be spared the unrolling. */
static bool should_fall_back(const layer *l, const td_attr *attrs) {
    const td_target *target = &l->builder->target;
    if (l->quantized || td_target_has_kernel(target, "RecurrentLayer", l->dtype) ||
        !td_target_has_kernel_or_fallback(target, "RecurrentLayer", l->dtype))
        return false;
    td_attr *checked = NULL;
    td_build_check(l->builder, td_attrs_check(td_op_find("RecurrentLayer"), attrs,
                                              &l->builder->arena, &checked, l->builder->error));
    bool unrolls = false;
    for (int64_t i = 0; i < l->directions; i++) {
        td_cell_rule rule = td_cell_rule_of(checked, i, l->operands[TD_LAYER_PEEPHOLES] != NULL);
        unrolls |= !rule.is_plain || rule.resets_first;
    }
    return unrolls;
}

/* Takes the weights, in the form that suits the op that it names. */
static const char *choose_op(layer *l, const td_attr *attrs) {
    bool is_empty = td_shape_count(&l->operands[TD_LAYER_X]->shape) == 0 || l->size == 0;
    take_weights(l, true);
    if (!is_empty && has_own_kernel(l, attrs))
        return "RecurrentLayer";
    take_weights(l, false);
    if (!is_empty && (has_own_kernel(l, attrs) || should_fall_back(l, attrs)))
        return "RecurrentLayer";
    return "RecurrentParts";
}

void td_emit_recurrent_layer(td_builder *builder, const td_node *node, td_cell cell, bool quantized,
                             td_value **outputs) {
    td_dtype dtype = node->inputs[TD_LAYER_X]->dtype;
    layer l = {builder,
               node,
               cell,
               quantized,
               td_attr_int_or(node->attrs, "layout", 0),
               td_working_dtype(dtype)};
    check_shapes(&l);
    take_other_operands(&l);
    function_list functions = read_functions(builder, node->attrs, cell, l.directions);
    const td_attr *attrs =
        TD_ATTRS(TD_INT("gates", cell), TD_INT("quantized", quantized),
                 TD_INT("reverse", td_attr_is(node->attrs, "direction", "reverse")),
                 TD_INTS("functions", functions.kinds, functions.count),
                 TD_REALS("alphas", functions.alphas, functions.count),
                 TD_REALS("betas", functions.betas, functions.count),
                 TD_FLOAT("clip", td_attr_float(node->attrs, "clip")),
                 TD_INT("couples_gates", td_attr_int_or(node->attrs, "input_forget", 0)),
                 TD_INT("resets_first", !td_attr_int_or(node->attrs, "linear_before_reset", 1)));

    const char *op = choose_op(&l, attrs);
    td_value *results[3] = {0};
    td_emit_many(builder, op, attrs, l.operands, TD_LAYER_INPUTS, results, cell == TD_LSTM ? 3 : 2);
    for (size_t i = 0; i < node->output_count; i++) {
        td_value *y = results[i];
        if (l.batch_first)
            y = td_move_axis(builder, y, y->shape.rank - 2, 0);
        outputs[i] = td_cast(builder, y, dtype);
    }
}

static void expand_recurrent(td_builder *builder, const td_node *node, td_value **outputs) {
    td_emit_recurrent_layer(builder, node, *(const td_cell *)node->op->details, false, outputs);
}

static td_status layer_shape(td_call *call) {
    const td_tensor *x = td_input(call, TD_LAYER_X);
    const td_shape *state = &td_input(call, TD_LAYER_HIDDEN)->shape;
    td_set_output(call, 0, x->dtype,
                  &TD_SHAPE(x->shape.sizes[0], state->sizes[0], state->sizes[1], state->sizes[2]));
    td_set_output(call, 1, x->dtype, state);
    td_set_output(call, 2, x->dtype, state);
    return TD_OK;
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
#define LAYER_ATTRS TD_RECURRENT_ATTRS, {TD_INT("layout", 0), .range = TD_FLAG}
#define INTERNAL_LAYER                                                                             \
    .inputs = {{"X"}, {"W", TD_STORED_DTYPES}, {"R", TD_STORED_DTYPES}, {"B"},                     \
               {"lengths", TD_INDICES, TD_OPTIONAL}, {"first_hidden"},                             \
               {"first_cell", OPTIONAL_FLOATS}, {"P", OPTIONAL_FLOATS},                            \
               {"W_scale", OPTIONAL_FLOATS}, {"W_zero", TD_STORED_DTYPES, TD_OPTIONAL},            \
               {"R_scale", OPTIONAL_FLOATS}, {"R_zero", TD_STORED_DTYPES, TD_OPTIONAL}},           \
    .outputs = {{"Y"}, {"last_hidden"}, {"last_cell", .flags = TD_OPTIONAL}},                      \
    .attrs = {{TD_REQUIRED_ATTR("gates", TD_ATTR_INT)}, {TD_INT("quantized", 0)},                  \
              {TD_INT("reverse", 0)}, {TD_REQUIRED_ATTR("functions", TD_ATTR_INTS)},               \
              {TD_REQUIRED_ATTR("alphas", TD_ATTR_FLOATS)},                                        \
              {TD_REQUIRED_ATTR("betas", TD_ATTR_FLOATS)}, {TD_FLOAT("clip", 0)},                  \
              {TD_INT("couples_gates", 0)}, {TD_INT("resets_first", 0)}},                          \
    .flags = TD_OP_INTERNAL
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
    {"RecurrentLayer", INTERNAL_LAYER, .shape = layer_shape},
    {"RecurrentParts", INTERNAL_LAYER, .expand = td_expand_recurrent_parts},
};
TD_REGISTER_OPS(ops);
