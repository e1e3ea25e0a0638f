/* Fuses into a convolution the ops on either side of it, and then specialises it:
 *
 *     Convolve(x padded with zeros)                        ->  Convolve(x), with larger pads
 *     activation(Convolve(x) * scale + shift + residual)   ->  Convolve(x), with an epilogue
 *     depthwise Convolve(1 x 1 Convolve(x))                ->  PointwiseDepthwise(x)
 *     Convolve(x, constant filter)                         ->  the same, with the filter transposed
 *
 * The epilogue (compute/ops/common/epilogue.h) grows by one op for each match. */
#include "compute/ops/vision/conv.h"

#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/kernel_query.h"
#include "compute/ops/shape/strided.h"
#include "compute/passes/polynomial.h"

/* FIRST gives BETWEEN, which only SECOND reads, perhaps through a transpose. */
enum { SECOND, RESULT, FIRST, BETWEEN, TRANSPOSE, TRANSPOSED };

/* ---- Zero padding before ---- */

static bool pads_with_zeros(const td_node *pad, td_slicing *slicing) {
    double fill = 0;
    if ((pad->inputs[1] && !td_is_scalar(pad->inputs[1], &fill)) || fill != 0 ||
        !td_slicing_of(pad, slicing))
        return false;
    for (int axis = 0; axis < slicing->whole.rank; axis++)
        if (slicing->steps[axis] != 1)
            return false;
    return true;
}

static bool absorb_pad(td_builder *builder, const td_bound *match, bool channels_first) {
    const td_node *conv = match[SECOND].node, *pad = match[FIRST].node;
    td_value *x = pad->inputs[0];
    int rank = x->shape.rank, channel_axis = channels_first ? 1 : rank - 1;
    td_slicing slicing;
    if (!pads_with_zeros(pad, &slicing) || slicing.whole.sizes[0] != x->shape.sizes[0] ||
        slicing.whole.sizes[channel_axis] != x->shape.sizes[channel_axis])
        return false;
    td_window window = td_window_of(conv->attrs);
    for (int i = 0; i < window.rank; i++) {
        td_window_axis *axis = &window.axes[TD_WINDOW_AXES - window.rank + i];
        int spatial_axis = (channels_first ? 2 : 1) + i;
        int64_t size = x->shape.sizes[spatial_axis], start = slicing.starts[spatial_axis];
        axis->before += start;
        axis->after += axis->input - size - start;
        axis->input = size;
    }
    td_value_replace(match[RESULT].value,
                     TD_OP_WITH(builder, "Convolve", td_window_attrs(builder, &window, conv->attrs),
                                channels_first ? td_channels_last(builder, x) : x,
                                conv->inputs[TD_CONV_FILTER], conv->inputs[TD_CONV_SHIFT]));
    return true;
}

static bool absorb_channels_last_pad(td_builder *builder, const td_bound *match) {
    return absorb_pad(builder, match, false);
}

static bool absorb_channels_first_pad(td_builder *builder, const td_bound *match) {
    return td_makes_channels_last(match[TRANSPOSE].node) && absorb_pad(builder, match, true);
}

/* ---- The epilogue ---- */

static bool lacks_activation(const td_node *conv, const td_pattern_node *self) {
    (void)self;
    return td_activation_read(conv->attrs).kind == TD_ACTIVATE_NOTHING;
}

static void replace_conv(td_builder *builder, const td_bound *match, const td_attr *attrs,
                         td_value *shift, td_value *scale, td_value *residual) {
    const td_node *conv = match[FIRST].node;
    td_value_replace(match[RESULT].value,
                     TD_OP_WITH(builder, conv->op->name, attrs, conv->inputs[TD_CONV_X],
                                conv->inputs[TD_CONV_FILTER], shift, scale, residual));
}

/* The binary op's operand other than the convolution's result; NULL if it is the same value, or if
 * it broadcasts the result to a larger shape. */
static td_value *other_operand(const td_bound *match) {
    td_value *sums = match[BETWEEN].value, *other = td_other_input(match[SECOND].node, sums);
    if (other == sums || !td_shape_equal(&sums->shape, &match[RESULT].value->shape))
        return NULL;
    return other;
}

static bool varies_only_by_channel(const td_bound *match) {
    const td_value *other = other_operand(match);
    return other && (other->shape.rank == 0 ||
                     td_shape_count(&other->shape) == td_channel_count(&other->shape));
}

static td_value *channel_vector(td_builder *builder, const td_bound *match) {
    td_value *other = other_operand(match);
    return td_broadcast_to(builder,
                           td_reshape(builder, other, TD_SHAPE(td_shape_count(&other->shape))),
                           TD_SHAPE(td_channel_count(&match[RESULT].value->shape)));
}

static bool can_scale(const td_bound *match) {
    return varies_only_by_channel(match) && !match[FIRST].node->inputs[TD_CONV_RESIDUAL];
}

static bool absorb_scale(td_builder *builder, const td_bound *match) {
    const td_node *conv = match[FIRST].node;
    td_value *shift = conv->inputs[TD_CONV_SHIFT], *scale = conv->inputs[TD_CONV_SCALE];
    td_value *factor = channel_vector(builder, match);
    const char *op = match[SECOND].node->op->name;
    if (!scale && td_node_is(match[SECOND].node, "Div"))
        scale = td_scalar(builder, factor->dtype, 1);
    replace_conv(builder, match, conv->attrs, shift ? TD_OP(builder, op, shift, factor) : NULL,
                 scale ? TD_OP(builder, op, scale, factor) : factor, NULL);
    return true;
}

static bool absorb_shift(td_builder *builder, const td_bound *match) {
    td_value *const *inputs = match[FIRST].node->inputs;
    td_value *term = channel_vector(builder, match);
    if (td_node_is(match[SECOND].node, "Sub"))
        term = TD_OP(builder, "Neg", term);
    replace_conv(builder, match, match[FIRST].node->attrs,
                 inputs[TD_CONV_SHIFT] ? TD_OP(builder, "Add", inputs[TD_CONV_SHIFT], term) : term,
                 inputs[TD_CONV_SCALE], inputs[TD_CONV_RESIDUAL]);
    return true;
}

static bool adds_residual(const td_bound *match) {
    const td_value *other = other_operand(match);
    return other && td_shape_equal(&other->shape, &match[RESULT].value->shape) &&
           !match[FIRST].node->inputs[TD_CONV_RESIDUAL];
}

static bool absorb_residual(td_builder *builder, const td_bound *match) {
    const td_node *conv = match[FIRST].node;
    replace_conv(builder, match, conv->attrs, conv->inputs[TD_CONV_SHIFT],
                 conv->inputs[TD_CONV_SCALE], other_operand(match));
    return true;
}

static bool is_activation(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_activation activation;
    return td_activation_of(node, &activation);
}

static bool absorb_activation(td_builder *builder, const td_bound *match) {
    const td_node *conv = match[FIRST].node;
    td_activation activation;
    td_activation_of(match[SECOND].node, &activation);
    replace_conv(builder, match, td_attrs_with_activation(builder, conv->attrs, activation),
                 conv->inputs[TD_CONV_SHIFT], conv->inputs[TD_CONV_SCALE],
                 conv->inputs[TD_CONV_RESIDUAL]);
    return true;
}

/* ---- A 1 x 1 convolution before a depthwise one ---- */

/* Bounds the input channels of the 1 x 1 convolution, and so the work of one tile. */
#define MAX_POINTWISE_INPUTS 1024

static td_conv conv_of(const td_node *node) {
    return td_conv_of(node->attrs, &node->inputs[TD_CONV_X]->shape,
                      &node->inputs[TD_CONV_FILTER]->shape);
}

static bool is_pointwise(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_conv conv = conv_of(node);
    return conv.groups == 1 && td_window_is_pointwise(&conv.window) &&
           conv.inputs <= MAX_POINTWISE_INPUTS &&
           td_shape_count(&node->inputs[TD_CONV_X]->shape) > 0 && !node->inputs[TD_CONV_RESIDUAL];
}

/* The fused kernel computes the 1 x 1 convolution for one band of image lines at a time, and bands
 * overlap by the window's height. So the window must be short, and lie mostly on the image, or too
 * many lines would be computed twice. */
static bool is_depthwise_in_bands(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_conv conv = conv_of(node);
    const td_window_axis *down = &conv.window.axes[1], *across = &conv.window.axes[2];
    return td_conv_is_depthwise(&conv) && node->outputs[0]->dtype == TD_FLOAT32 &&
           conv.window.rank == 2 &&
           across->input <= TD_MOST_BAND_PIXELS / (2 * td_window_span(down)) &&
           down->output <= down->input && across->output <= across->input &&
           across->kernel <= across->input + 2;
}

static bool activate_alike(const td_bound *match) {
    td_activation first = td_activation_read(match[FIRST].node->attrs);
    td_activation second = td_activation_read(match[SECOND].node->attrs);
    return first.kind == second.kind && first.low == second.low && first.high == second.high;
}

static bool fuse_pointwise_depthwise(td_builder *builder, const td_bound *match) {
    td_value *const *first = match[FIRST].node->inputs, *const *second = match[SECOND].node->inputs;
    td_value *inputs[] = {first[TD_CONV_X],      second[TD_CONV_FILTER],   second[TD_CONV_SHIFT],
                          second[TD_CONV_SCALE], second[TD_CONV_RESIDUAL], first[TD_CONV_FILTER],
                          first[TD_CONV_SHIFT],  first[TD_CONV_SCALE]};
    const td_attr *attrs = match[SECOND].node->attrs;
    if (!td_would_support(builder, "PointwiseDepthwise", attrs, inputs, TD_COUNT_OF(inputs), 1))
        return false;
    td_value_replace(match[RESULT].value,
                     td_emit(builder, "PointwiseDepthwise", attrs, inputs, TD_COUNT_OF(inputs)));
    return true;
}

/* ---- The order of the filter ---- */

static bool has_constant_filter(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return node->inputs[TD_CONV_FILTER]->constant && !node->inputs[TD_CONV_X]->constant &&
           !td_attr_int(node->attrs, "taps_first");
}

/* The kernel would otherwise transpose the filter in every run. */
static bool put_taps_first(td_builder *builder, const td_bound *match) {
    const td_node *node = match[SECOND].node;
    td_value *const *inputs = node->inputs, *filter = inputs[TD_CONV_FILTER];
    td_conv conv = conv_of(node);
    td_shape stack = td_conv_filter_stack(&conv);
    if (stack.sizes[1] < 2 || stack.sizes[2] < 2 ||
        !td_target_has_kernel(&builder->target, "Convolve", filter->dtype) ||
        !td_target_has_trait(&builder->target, "Convolve", filter->dtype, TD_PREFERS_TAPS_FIRST))
        return false;
    td_value *transposed =
        td_transpose(builder, td_reshape(builder, filter, stack), (int64_t[]){0, 2, 1});
    const td_attr *attrs = td_attrs_with_activation(
        builder,
        td_window_attrs(builder, &conv.window,
                        TD_ATTRS(TD_INT("group", conv.groups), TD_INT("taps_first", 1))),
        td_activation_read(node->attrs));
    td_value_replace(match[RESULT].value, TD_OP_WITH(builder, "Convolve", attrs, inputs[TD_CONV_X],
                                                     td_reshape(builder, transposed, filter->shape),
                                                     inputs[TD_CONV_SHIFT], inputs[TD_CONV_SCALE],
                                                     inputs[TD_CONV_RESIDUAL]));
    return true;
}

#define CONVOLUTIONS "Convolve|ConvolveTransposed"
#define ONE(ops, predicate)                                                                        \
    [SECOND] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, ops, predicate}, [RESULT] = {TD_VALUE_NODE,      \
                                                                               TD_ROLE_OUTPUT}
#define TWO(first, first_predicate, second, second_predicate)                                      \
    ONE(second, second_predicate),                                                                 \
        [FIRST] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, first, first_predicate},                      \
        [BETWEEN] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE}
#define IN_A_ROW .edges = {{FIRST, BETWEEN, 0}, {BETWEEN, SECOND, 0}, {SECOND, RESULT, 0}}
#define EPILOGUE(ops, predicate)                                                                   \
    .nodes = {TWO(CONVOLUTIONS, lacks_activation, ops, predicate)}, IN_A_ROW

static const td_pattern patterns[] = {
    {"conv of a pad", TD_SIMPLIFY, .handle = absorb_channels_last_pad,
     .nodes = {TWO("StridedWrite", NULL, "Convolve", NULL)}, IN_A_ROW},
    {"conv of a padded input", TD_SIMPLIFY, .handle = absorb_channels_first_pad,
     .nodes = {TWO("StridedWrite", NULL, "Convolve", NULL),
               [TRANSPOSE] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Transpose"},
               [TRANSPOSED] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE}},
     .edges = {{FIRST, BETWEEN, 0},
               {BETWEEN, TRANSPOSE, 0},
               {TRANSPOSE, TRANSPOSED, 0},
               {TRANSPOSED, SECOND, 0},
               {SECOND, RESULT, 0}}},

    {"conv and scale", TD_FUSE, .accept = can_scale, .handle = absorb_scale,
     EPILOGUE("Mul|Div", NULL)},
    {"conv and shift", TD_FUSE, .accept = varies_only_by_channel, .handle = absorb_shift,
     EPILOGUE("Add|Sub", NULL)},
    {"conv and skip", TD_FUSE, .accept = adds_residual, .handle = absorb_residual,
     EPILOGUE("Add", NULL)},
    {"conv and activation", TD_FUSE, .handle = absorb_activation, EPILOGUE(NULL, is_activation)},

    {"pointwise and depthwise", TD_FUSE, .rank = 1, .accept = activate_alike,
     .handle = fuse_pointwise_depthwise,
     .nodes = {TWO("Convolve", is_pointwise, "Convolve", is_depthwise_in_bands)}, IN_A_ROW},
    {"taps first", TD_FUSE, .rank = 1, .handle = put_taps_first,
     .nodes = {ONE("Convolve", has_constant_filter)}, .edges = {{SECOND, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
