/* ONNX Runtime's norms, most of which add something first. They expand into additions and the
 * standard's norms. A bias is added before a residual, since that is the order in which the
 * epilogue of the product before them can take both. */
#include "compute/ops/contrib/contrib.h"
#include "compute/ops/math/reduce.h"

static td_attr epsilon_of(const td_node *node) {
    return (td_attr)TD_FLOAT("epsilon", td_attr_float(node->attrs, "epsilon"));
}

static td_value *inverse_root_mean_square(td_builder *builder, const td_node *node, td_value *x,
                                          int axis) {
    x = td_widen_half(builder, x);
    td_value *power =
        td_reduce(builder, TD_REDUCE_MEAN, TD_OP(builder, "Mul", x, x), axis, x->shape.rank);
    td_value *root = TD_OP(builder, "Sqrt", td_plus(builder, power, epsilon_of(node).real));
    return TD_OP(builder, "Reciprocal", root);
}

static void expand_simplified(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    outputs[0] = TD_OP_WITH(builder, "RMSNormalization", node->attrs, x, node->inputs[1]);
    if (!td_wants_output(node, 1))
        return;
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), x->shape.rank);
    outputs[1] = td_cast(builder, inverse_root_mean_square(builder, node, x, axis),
                         td_build_dtype(builder, node, "stash_type", TD_FLOATS));
}

/* ---- Layer norms after a residual ---- */

enum { INPUT, SKIP, GAMMA };
enum { OUTPUT, MEAN, INV_STD_VAR, SUM };

/* The skip may be the same for all samples. */
static td_value *sum_with_skip(td_builder *builder, const td_node *node, int bias) {
    td_value *x = node->inputs[INPUT], *skip = node->inputs[SKIP];
    td_require_rank(builder, node, INPUT, x->shape.rank == 2 ? 2 : 3);
    td_shape shape = x->shape;
    if (shape.rank == 3 && skip->shape.rank == 2)
        shape = TD_SHAPE(shape.sizes[1], shape.sizes[2]);
    else if (shape.rank == 3 && skip->shape.sizes[0] == 1)
        shape.sizes[0] = 1;
    td_require_shape(builder, node, SKIP, shape);
    td_require_shape(builder, node, GAMMA, TD_SHAPE(td_last_size(builder, x)));
    return TD_OP(builder, "Add", td_add_bias(builder, x, node, bias), skip);
}

static bool wants_statistics(const td_node *node) {
    return td_wants_output(node, MEAN) || td_wants_output(node, INV_STD_VAR);
}

static void expand_skip(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { BETA = 3, BIAS };
    td_value *sum = outputs[SUM] = sum_with_skip(builder, node, BIAS);
    td_require_shape(builder, node, BETA, node->inputs[GAMMA]->shape);
    td_emit_many(builder, "LayerNormalization", node->attrs,
                 TD_VALUES(sum, node->inputs[GAMMA], node->inputs[BETA]), outputs,
                 wants_statistics(node) ? INV_STD_VAR + 1 : 1);
}

static void expand_skip_simplified(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { BIAS = 3 };
    td_value *sum = outputs[SUM] = sum_with_skip(builder, node, BIAS);
    outputs[OUTPUT] =
        TD_OP_WITH(builder, "RMSNormalization", node->attrs, sum, node->inputs[GAMMA]);
    if (!wants_statistics(node))
        return;
    td_value *inverse = inverse_root_mean_square(builder, node, sum, sum->shape.rank - 1);
    outputs[MEAN] = td_filled(builder, TD_FLOAT32, inverse->shape, 0);
    outputs[INV_STD_VAR] = td_cast(builder, inverse, TD_FLOAT32);
}

/* ---- Group norms, as in diffusion models ---- */

static td_value *normalize_groups(td_builder *builder, const td_node *node, td_value *x) {
    enum { SCALE = 1, SHIFT };
    const td_attr *attrs =
        TD_ATTRS(epsilon_of(node), TD_INT("num_groups", td_attr_int(node->attrs, "groups")));
    td_value *y = TD_OP_WITH(builder, "GroupNormalization", attrs, x,
                             td_cast(builder, node->inputs[SCALE], x->dtype),
                             td_cast(builder, node->inputs[SHIFT], x->dtype));
    if (td_attr_int(node->attrs, "activation"))
        y = TD_OP(builder, "Swish", y);
    return td_to_node_layout(builder, node, y);
}

static void expand_group_norm(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] =
        normalize_groups(builder, node, td_from_node_layout(builder, node, node->inputs[0]));
}

/* The skip is an image like X, or has one number for each channel of each sample. */
static void expand_skip_group_norm(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { X, IMAGE_SKIP = 3, BIAS };
    td_value *x = node->inputs[X], *skip = node->inputs[IMAGE_SKIP];
    td_require_rank(builder, node, X, 4);
    if (!td_attr_int(node->attrs, "channels_last"))
        td_build_fail(builder, TD_UNSUPPORTED, "only channels_last 1 is supported");
    const int64_t batch = x->shape.sizes[0], channels = x->shape.sizes[3];
    const bool is_matrix = skip->shape.rank == 2;
    const bool is_uniform = is_matrix || (skip->shape.sizes[1] == 1 && skip->shape.sizes[2] == 1);
    const td_shape shape = is_uniform ? TD_SHAPE(batch, 1, 1, channels) : x->shape;
    td_require_shape(builder, node, IMAGE_SKIP, is_matrix ? TD_SHAPE(batch, channels) : shape);
    skip = td_reshape(builder, skip, shape);
    outputs[1] = TD_OP(builder, "Add", td_add_bias(builder, x, node, BIAS), skip);
    outputs[0] = normalize_groups(builder, node, td_from_node_layout(builder, node, outputs[1]));
}

// clang-format off
#define FLOATS(name, flags) {name, TD_FLOATS, TD_SAME_DTYPE | (flags)}
#define SKIP_INPUTS {"input", TD_FLOATS}, FLOATS("skip", 0), FLOATS("gamma", 0)
#define SKIP_OUTPUTS_AND_ATTRS                                                                     \
    .outputs = {{"output"}, {"mean", 0, TD_OPTIONAL}, {"inv_std_var", 0, TD_OPTIONAL},             \
                {"input_skip_bias_sum", 0, TD_OPTIONAL}},                                          \
    .attrs = {{TD_FLOAT("epsilon", 1e-12)}}
#define GROUP_INPUTS {"X", TD_FLOATS}, {"gamma", TD_FLOATS}, {"beta", TD_FLOATS}
#define GROUP_ATTRS                                                                                \
    .attrs = {{TD_REQUIRED_ATTR("groups", TD_ATTR_INT), TD_POSITIVE},                              \
              {TD_REQUIRED_ATTR("activation", TD_ATTR_INT), TD_FLAG},                              \
              {TD_FLOAT("epsilon", 1e-5)}, {TD_INT("channels_last", 1), .range = TD_FLAG}}
// clang-format on

static const td_op ops[] = {
    /* ONNX Runtime has this one in the default domain. */
    {"SimplifiedLayerNormalization", .inputs = {{"X", TD_FLOATS}, {"scale", TD_FLOATS}},
     .outputs = {{"Y"}, {"inv_std_var", 0, TD_OPTIONAL}},
     .attrs = {{TD_INT("axis", -1)}, {TD_FLOAT("epsilon", 1e-5)}, {TD_INT("stash_type", 1)}},
     .expand = expand_simplified},
    {"com.microsoft.SkipLayerNormalization",
     .inputs = {SKIP_INPUTS, FLOATS("beta", TD_OPTIONAL), FLOATS("bias", TD_OPTIONAL)},
     SKIP_OUTPUTS_AND_ATTRS, .expand = expand_skip},
    {"com.microsoft.SkipSimplifiedLayerNormalization",
     .inputs = {SKIP_INPUTS, FLOATS("bias", TD_OPTIONAL)}, SKIP_OUTPUTS_AND_ATTRS,
     .expand = expand_skip_simplified},
    {"com.microsoft.GroupNorm", .inputs = {GROUP_INPUTS}, .outputs = {{"Y"}}, GROUP_ATTRS,
     .expand = expand_group_norm},
    {"com.microsoft.SkipGroupNorm",
     .inputs = {GROUP_INPUTS, FLOATS("skip", 0), FLOATS("bias", TD_OPTIONAL)},
     .outputs = {{"Y"}, {"S", 0, TD_OPTIONAL}}, GROUP_ATTRS, .expand = expand_skip_group_norm},
};
TD_REGISTER_OPS(ops);
