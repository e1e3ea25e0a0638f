/* Batch normalisation, as a scale and a shift per channel that a convolution can absorb. */
#include "compute/ops/elementwise.h"
#include "compute/ops/operands.h"

#include <inttypes.h>

enum { X, SCALE, BIAS, MEAN, VARIANCE, INPUTS };

static int64_t checked_channels(td_builder *builder, const td_node *node) {
    const td_shape *x = &node->inputs[X]->shape;
    if (x->rank == 0)
        TD_BUILD_REFUSE(builder, "the input needs a batch axis");
    int64_t channels = x->rank > 1 ? x->sizes[1] : 1;
    for (int input = SCALE; input < INPUTS; input++) {
        const td_shape *shape = &node->inputs[input]->shape;
        if (!td_shape_equal(shape, &TD_SHAPE(channels)))
            TD_BUILD_REFUSE(builder, "%s is %s, but the input has %" PRId64 " channels",
                            node->op->inputs[input].name, td_shape_text(shape).text, channels);
    }
    return channels;
}

/* Lines a vector up with the channels of `x`. */
static td_value *per_channel(td_builder *builder, td_value *vector, const td_value *x) {
    td_shape shape = vector->shape;
    while (shape.rank < x->shape.rank - 1)
        shape.sizes[shape.rank++] = 1;
    return td_reshape(builder, vector, shape);
}

static td_value *channel_means(td_builder *builder, td_value *x, int64_t channels) {
    int64_t axes[TD_MAX_RANK] = {0};
    size_t count = 1;
    for (int axis = 2; axis < x->shape.rank; axis++)
        axes[count++] = axis;
    td_value *means = TD_OP(builder, "ReduceMean", x, td_int_list(builder, axes, count));
    return td_reshape(builder, means, TD_SHAPE(channels));
}

static td_value *running_average(td_builder *builder, const td_node *node, int input,
                                 td_value *current) {
    double momentum = td_attr_float(node->attrs, "momentum");
    td_value *kept =
        td_times(builder, td_cast(builder, node->inputs[input], current->dtype), momentum);
    td_value *added = td_times(builder, current, 1 - momentum);
    return td_cast(builder, TD_OP(builder, "Add", kept, added), node->inputs[input]->dtype);
}

static td_value *normalising_scale(td_builder *builder, const td_node *node, td_value *variance) {
    td_value *padded = td_plus(builder, variance, td_attr_float(node->attrs, "epsilon"));
    return TD_OP(builder, "Div", td_cast(builder, node->inputs[SCALE], variance->dtype),
                 TD_OP(builder, "Sqrt", padded));
}

static void expand_batch_norm(td_builder *builder, const td_node *node, td_value **outputs) {
    int64_t channels = checked_channels(builder, node);
    td_value *x = td_widen_half(builder, node->inputs[X]);
    td_dtype dtype = x->dtype;
    td_value *scale, *shift = td_cast(builder, node->inputs[BIAS], dtype);
    /* An empty batch has no statistics, and leaves the running ones alone, as in PyTorch. */
    if (td_attr_int(node->attrs, "training_mode") && td_shape_count(&x->shape) > 0) {
        td_value *mean = channel_means(builder, x, channels);
        x = TD_OP(builder, "Sub", x, per_channel(builder, mean, x));
        td_value *variance = channel_means(builder, TD_OP(builder, "Mul", x, x), channels);
        scale = normalising_scale(builder, node, variance);
        outputs[1] = running_average(builder, node, MEAN, mean);
        outputs[2] = running_average(builder, node, VARIANCE, variance);
    } else {
        scale = normalising_scale(builder, node, td_cast(builder, node->inputs[VARIANCE], dtype));
        td_value *mean = td_cast(builder, node->inputs[MEAN], dtype);
        shift = TD_OP(builder, "Sub", shift, TD_OP(builder, "Mul", mean, scale));
        outputs[1] = node->inputs[MEAN];
        outputs[2] = node->inputs[VARIANCE];
    }
    td_value *y = TD_OP(builder, "Add", TD_OP(builder, "Mul", x, per_channel(builder, scale, x)),
                        per_channel(builder, shift, x));
    outputs[0] = td_cast(builder, y, node->inputs[X]->dtype);
}

static const td_op ops[] = {
    {"BatchNormalization",
     .inputs = {{"X", TD_FLOATS, TD_KEEPS_ROWS},
                {"scale", TD_FLOATS},
                {"B", TD_FLOATS},
                {"input_mean", TD_FLOATS},
                {"input_var", TD_FLOATS}},
     .outputs = {{"Y"},
                 {"running_mean", .flags = TD_OPTIONAL},
                 {"running_var", .flags = TD_OPTIONAL}},
     .attrs = {{TD_FLOAT("epsilon", 1e-5)},
               {TD_FLOAT("momentum", 0.9)},
               {TD_INT("training_mode", 0), .range = TD_FLAG}},
     .expand = expand_batch_norm},
};
TD_REGISTER_OPS(ops);
