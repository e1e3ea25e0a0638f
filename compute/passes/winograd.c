/* Uses Winograd's method for a float32 3 x 3 convolution, where a cost model says that it is
 * faster:
 *
 *     Convolve(x, w)                 ->  WinogradConvolve(x, WinogradFilter(w))
 *     ConvolveFilterGradient(x, dy)  ->  WinogradFilterGradient(x, dy)
 *
 * The method computes a square of 2 x 2 or 4 x 4 outputs with fewer multiplications, but has to
 * transform the image and the filter. A constant filter is transformed only once. */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/kernel_query.h"
#include "compute/ops/vision/conv.h"

#include <math.h>

enum { OP, RESULT };

/* Costs are counted in multiply-adds at the processor's peak. These are for each element that is
 * fetched from main memory, or goes through an image's or a filter's transform. */
#define FETCH_COST 13.0
#define IMAGE_TRANSFORM_COST 16.0
#define FILTER_TRANSFORM_COST 40.0

/* The cost of multiplying `rows` rows by `weights` elements of a filter. Fetching the filter mostly
 * overlaps the arithmetic. */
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

/* With a stride of 1, a transposed convolution is a plain one with the filter flipped. */
static td_conv as_plain(td_conv conv) {
    for (int i = 1; i < TD_WINDOW_AXES; i++) {
        const td_window_axis old = conv.window.axes[i];
        conv.window.axes[i] = (td_window_axis){.input = old.output,
                                               .output = old.input,
                                               .kernel = old.kernel,
                                               .stride = 1,
                                               .dilation = 1,
                                               .before = old.kernel - 1 - old.before,
                                               .after = old.kernel - 1 - old.after};
    }
    return td_conv_with_channels_swapped(conv);
}

static bool use_winograd(td_builder *builder, const td_bound *match) {
    const td_node *node = match[OP].node;
    td_value *const *inputs = node->inputs, *filter = inputs[TD_CONV_FILTER];
    bool transposed = td_node_is(node, "ConvolveTransposed");
    td_conv conv = td_conv_of(node->attrs, &inputs[TD_CONV_X]->shape, &filter->shape);
    if (transposed)
        conv = as_plain(conv);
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
    const td_node *node = match[OP].node;
    td_conv conv = td_conv_of(node->attrs, &node->inputs[0]->shape, &match[RESULT].value->shape);
    int64_t tile = best_tile(&conv, false);
    if (tile == 0 || !td_target_has_kernel(&builder->target, "WinogradFilterGradient", TD_FLOAT32))
        return false;
    const td_attr *attrs = td_window_attrs(builder, &conv.window, TD_ATTRS(TD_INT("tile", tile)));
    if (!td_would_support(builder, "WinogradFilterGradient", attrs, node->inputs, 2, 1))
        return false;
    td_value_replace(match[RESULT].value,
                     td_emit(builder, "WinogradFilterGradient", attrs, node->inputs, 2));
    return true;
}

#define ONE_OP(names)                                                                              \
    .nodes = {[OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, names, suits_winograd},                    \
              [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},                                         \
    .edges = {{OP, RESULT, 0}}

static const td_pattern patterns[] = {
    {"winograd", TD_FUSE, .rank = 1, .handle = use_winograd, ONE_OP("Convolve|ConvolveTransposed")},
    {"winograd gradient", TD_FUSE, .rank = 1, .handle = use_winograd_for_gradient,
     ONE_OP("ConvolveFilterGradient")},
};
TD_REGISTER_PATTERNS(patterns);
