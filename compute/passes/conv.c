/* Merges into a convolution the ops on either side of it, and picks its algorithm. */
#include "compute/ops/vision/conv.h"

#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/support.h"
#include "compute/ops/shape/box.h"

#include <math.h>

/* FIRST gives BETWEEN, which only SECOND reads, perhaps through a transpose. */
enum { SECOND, RESULT, FIRST, BETWEEN, TRANSPOSE, TRANSPOSED };

static bool replace_if_supported(td_builder *builder, const td_bound *match, const char *op,
                                 const td_attr *attrs, td_value *const *inputs, size_t count) {
    if (!td_would_support(builder, op, attrs, inputs, count, 1))
        return false;
    td_value_replace(match[RESULT].value, td_emit(builder, op, attrs, inputs, count));
    return true;
}

/* ---- Zero padding before ---- */

static bool pads_with_zeros(const td_node *pad, td_box *box) {
    double fill = 0;
    if ((pad->inputs[1] && !td_is_scalar(pad->inputs[1], &fill)) || fill != 0 ||
        !td_box_of(pad, box))
        return false;
    for (int axis = 0; axis < box->whole.rank; axis++)
        if (box->steps[axis] != 1)
            return false;
    return true;
}

static bool absorb_pad(td_builder *builder, const td_bound *match, bool channels_first) {
    const td_node *conv = match[SECOND].node, *pad = match[FIRST].node;
    td_value *x = pad->inputs[0];
    int rank = x->shape.rank, channel_axis = channels_first ? 1 : rank - 1;
    td_box box;
    if (!pads_with_zeros(pad, &box) || box.whole.sizes[0] != x->shape.sizes[0] ||
        box.whole.sizes[channel_axis] != x->shape.sizes[channel_axis])
        return false;
    td_window window = td_window_of(conv->attrs);
    for (int i = 0; i < window.rank; i++) {
        td_window_axis *axis = &window.axes[TD_WINDOW_AXES - window.rank + i];
        int64_t size = x->shape.sizes[1 + channels_first + i];
        int64_t start = box.starts[1 + channels_first + i];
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

/* The other operand of the binary op, if that leaves the result like the convolution's. */
static td_value *other_operand(const td_bound *match) {
    td_value *const *operands = match[SECOND].node->inputs, *sums = match[BETWEEN].value;
    td_value *other = operands[operands[0] == sums];
    return other != sums && td_shape_equal(&sums->shape, &match[RESULT].value->shape) ? other
                                                                                      : NULL;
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

/* Bounds what a tile has to do. */
#define MOST_POINTWISE_INPUTS 1024

static td_conv conv_of(const td_node *node) {
    return td_conv_of(node->attrs, &node->inputs[TD_CONV_X]->shape,
                      &node->inputs[TD_CONV_FILTER]->shape);
}

static bool is_pointwise(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_conv conv = conv_of(node);
    return conv.groups == 1 && td_window_is_pointwise(&conv.window) &&
           conv.inputs <= MOST_POINTWISE_INPUTS &&
           td_shape_count(&node->inputs[TD_CONV_X]->shape) > 0 && !node->inputs[TD_CONV_RESIDUAL];
}

/* The window must be low, and mostly on the image, or too many lines would be made twice. */
static bool is_depthwise_in_bands(const td_node *node, const td_pattern_node *self) {
    (void)self;
    td_conv conv = conv_of(node);
    const td_window_axis *down = &conv.window.axes[1], *across = down + 1;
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

static bool merge_pair(td_builder *builder, const td_bound *match) {
    td_value *const *first = match[FIRST].node->inputs, *const *second = match[SECOND].node->inputs;
    td_value *inputs[] = {first[TD_CONV_X],      second[TD_CONV_FILTER],   second[TD_CONV_SHIFT],
                          second[TD_CONV_SCALE], second[TD_CONV_RESIDUAL], first[TD_CONV_FILTER],
                          first[TD_CONV_SHIFT],  first[TD_CONV_SCALE]};
    return replace_if_supported(builder, match, "PointwiseDepthwise", match[SECOND].node->attrs,
                                inputs, TD_COUNT_OF(inputs));
}

/* ---- Winograd's method ---- */

/* Costs are counted in multiply-adds at the processor's peak. These are for each element that is
 * fetched from main memory, or goes through an image's or a filter's transform. */
#define FETCH_COST 13.0
#define IMAGE_TRANSFORM_COST 16.0
#define FILTER_TRANSFORM_COST 40.0

/* Of `rows` rows against `weights` elements of a filter, whose fetching mostly overlaps them. */
static double product_cost(double rows, double weights) {
    return weights * (fmax(rows, FETCH_COST) + (fmin(rows, FETCH_COST) / 4));
}

/* The side of the squares that make the convolution cheapest, or 0 if the direct way is. */
static int64_t best_tile(const td_conv *conv, bool filter_is_constant) {
    double weights = (double)(conv->inputs * td_round_up(conv->outputs, TD_PANEL_WIDTH));
    double pixels = (double)(conv->batch * td_window_outputs(&conv->window));
    double least = product_cost(pixels, 9 * weights);
    int64_t best = 0;
    for (int64_t tile = 2; tile <= 4; tile += 2) {
        double points = (double)td_winograd_points(tile);
        double squares = (double)(conv->batch * td_winograd_squares(&conv->window, tile));
        double channels = (double)(td_round_up(conv->inputs, TD_PANEL_WIDTH) +
                                   td_round_up(conv->outputs, TD_PANEL_WIDTH));
        double block = fmin(squares, (double)td_winograd_block((int64_t)points, conv->inputs));
        double cost = (product_cost(block, points * weights) * squares / block) +
                      (squares * points * channels * IMAGE_TRANSFORM_COST) +
                      (filter_is_constant ? 0 : points * weights * FILTER_TRANSFORM_COST);
        if (cost < least) {
            least = cost;
            best = tile;
        }
    }
    return best;
}

static bool suits_winograd(const td_node *node, const td_pattern_node *self) {
    (void)self;
    const td_value *x = node->inputs[0], *other = node->inputs[1], *result = node->outputs[0];
    const td_shape *filter =
        td_node_is(node, "ConvolveFilterGradient") ? &result->shape : &other->shape;
    if (x->dtype != TD_FLOAT32 || x->shape.rank != 4 || td_attr_int(node->attrs, "group") != 1 ||
        td_attr_int_or(node->attrs, "exact", 0) ||
        TD_MAX(filter->sizes[0], filter->sizes[1]) > TD_WINOGRAD_CHANNELS ||
        td_shape_count(&x->shape) == 0 || td_shape_count(&other->shape) == 0 ||
        td_shape_count(&result->shape) == 0)
        return false;
    td_window window = td_window_of(node->attrs);
    for (const td_window_axis *axis = window.axes + 1; axis < window.axes + TD_WINDOW_AXES; axis++)
        if (axis->kernel != 3 || axis->stride != 1 || axis->dilation != 1)
            return false;
    return true;
}

/* With a stride of 1, a transposed convolution is a plain one with the filter turned round. */
static td_conv as_plain(td_conv conv) {
    for (td_window_axis *axis = conv.window.axes + 1; axis < conv.window.axes + TD_WINDOW_AXES;
         axis++)
        *axis = (td_window_axis){axis->output,
                                 axis->input,
                                 axis->kernel,
                                 1,
                                 1,
                                 axis->kernel - 1 - axis->before,
                                 axis->kernel - 1 - axis->after};
    return td_conv_with_channels_swapped(conv);
}

static bool use_winograd(td_builder *builder, const td_bound *match) {
    const td_node *node = match[SECOND].node;
    td_value *const *inputs = node->inputs, *filter = inputs[TD_CONV_FILTER];
    bool transposed = td_node_is(node, "ConvolveTransposed");
    td_conv conv = transposed ? as_plain(conv_of(node)) : conv_of(node);
    int64_t tile = best_tile(&conv, filter->constant != NULL);
    if (tile == 0 || !td_target_has_kernel(&builder->target, "WinogradConvolve", TD_FLOAT32))
        return false;
    const td_attr *attrs = td_attrs_with_activation(
        builder,
        td_window_attrs(builder, &conv.window,
                        TD_ATTRS(TD_INT("tile", tile), TD_INT("channels", conv.outputs),
                                 TD_INT("transposed", transposed))),
        td_activation_read(node->attrs));
    td_value transformed =
        td_placeholder(TD_FLOAT32, td_winograd_filter_shape(&filter->shape, tile, transposed));
    td_value *operands[] = {inputs[TD_CONV_X],        &transformed,
                            inputs[TD_CONV_SHIFT],    inputs[TD_CONV_SCALE],
                            inputs[TD_CONV_RESIDUAL], filter};
    if (!td_would_support(builder, "WinogradConvolve", attrs, operands, TD_COUNT_OF(operands), 1))
        return false;
    operands[TD_CONV_FILTER] =
        TD_OP_WITH(builder, "WinogradFilter",
                   TD_ATTRS(TD_INT("tile", tile), TD_INT("transposed", transposed)), filter);
    td_value_replace(match[RESULT].value,
                     td_emit(builder, "WinogradConvolve", attrs, operands, TD_COUNT_OF(operands)));
    return true;
}

static bool use_winograd_for_gradient(td_builder *builder, const td_bound *match) {
    const td_node *node = match[SECOND].node;
    td_conv conv = td_conv_of(node->attrs, &node->inputs[0]->shape, &match[RESULT].value->shape);
    int64_t tile = best_tile(&conv, false);
    if (tile == 0 || !td_target_has_kernel(&builder->target, "WinogradFilterGradient", TD_FLOAT32))
        return false;
    const td_attr *attrs = td_window_attrs(builder, &conv.window, TD_ATTRS(TD_INT("tile", tile)));
    return replace_if_supported(builder, match, "WinogradFilterGradient", attrs, node->inputs, 2);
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
    td_value *turned =
        td_transpose(builder, td_reshape(builder, filter, stack), (int64_t[]){0, 2, 1});
    const td_attr *attrs = td_attrs_with_activation(
        builder,
        td_window_attrs(builder, &conv.window,
                        TD_ATTRS(TD_INT("group", conv.groups), TD_INT("taps_first", 1))),
        td_activation_read(node->attrs));
    td_value_replace(match[RESULT].value,
                     TD_OP_WITH(builder, "Convolve", attrs, inputs[TD_CONV_X],
                                td_reshape(builder, turned, filter->shape), inputs[TD_CONV_SHIFT],
                                inputs[TD_CONV_SCALE], inputs[TD_CONV_RESIDUAL]));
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

    {"pointwise and depthwise", TD_FUSE, .rank = 1, .accept = activate_alike, .handle = merge_pair,
     .nodes = {TWO("Convolve", is_pointwise, "Convolve", is_depthwise_in_bands)}, IN_A_ROW},
    {"taps first", TD_FUSE, .rank = 1, .handle = put_taps_first,
     .nodes = {ONE("Convolve", has_constant_filter)}, .edges = {{SECOND, RESULT, 0}}},
    {"winograd", TD_FUSE, .rank = 1, .handle = use_winograd,
     .nodes = {ONE(CONVOLUTIONS, suits_winograd)}, .edges = {{SECOND, RESULT, 0}}},
    {"winograd gradient", TD_FUSE, .rank = 1, .handle = use_winograd_for_gradient,
     .nodes = {ONE("ConvolveFilterGradient", suits_winograd)}, .edges = {{SECOND, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
