/* Batch normalisation, as a scale and a shift per channel that a convolution can absorb. */
#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"

#include <inttypes.h>

enum { X, SCALE, BIAS, MEAN, VARIANCE, BATCHES };
enum { Y, NEW_MEAN, NEW_VARIANCE, NEW_BATCHES };

static int64_t checked_channels(td_builder *builder, const td_node *node) {
    const td_shape *x = &node->inputs[X]->shape;
    if (x->rank == 0)
        TD_BUILD_REFUSE(builder, "the input needs a batch axis");
    int64_t channels = x->rank > 1 ? x->sizes[1] : 1;
    for (int input = SCALE; input <= VARIANCE; input++) {
        const td_shape *shape = &node->inputs[input]->shape;
        if (!td_shape_equal(shape, &TD_SHAPE(channels)))
            TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(td_shape_sum(shape), channels),
                                  "%s is %s, but the input has %" PRId64 " channels",
                                  node->op->inputs[input].name, td_shape_text(shape).text,
                                  channels);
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

/* With a count of batches, the average is that of all of them, and otherwise exponential. */
static td_value *running_average(td_builder *builder, const td_node *node, int input,
                                 td_value *current) {
    td_value *old = td_cast(builder, node->inputs[input], current->dtype), *kept, *added;
    td_value *batches = td_scalar_input(builder, node, BATCHES);
    if (batches) {
        td_value *count = td_plus(builder, td_cast(builder, batches, current->dtype), 1);
        kept = old;
        added = TD_OP(builder, "Div", TD_OP(builder, "Sub", current, old), count);
    } else {
        double momentum = td_attr_float(node->attrs, "momentum");
        kept = td_times(builder, old, momentum);
        added = td_times(builder, current, 1 - momentum);
    }
    return td_cast(builder, TD_OP(builder, "Add", kept, added), node->inputs[input]->dtype);
}

/* `variance` is the biased one, of `count` elements. */
static void update_statistics(td_builder *builder, const td_node *node, td_value *mean,
                              td_value *variance, int64_t count, td_value **outputs) {
    if (td_attr_int(node->attrs, "unbiased") && node->outputs[NEW_VARIANCE]) {
        if (count < 2)
            TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(td_shape_sum(&node->inputs[X]->shape)),
                                  "training needs more than one value per channel, not %s",
                                  td_shape_text(&node->inputs[X]->shape).text);
        variance = td_times(builder, variance, (double)count / (double)(count - 1));
    }
    outputs[NEW_MEAN] = running_average(builder, node, MEAN, mean);
    outputs[NEW_VARIANCE] = running_average(builder, node, VARIANCE, variance);
    if (node->inputs[BATCHES])
        outputs[NEW_BATCHES] = td_plus(builder, node->inputs[BATCHES], 1);
}

/* Instance normalisation, whose running statistics follow the mean of the samples' own. */
static void expand_per_sample(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *inputs = node->inputs;
    td_dtype dtype = inputs[X]->dtype;
    outputs[Y] =
        TD_OP_WITH(builder, "InstanceNormalization",
                   TD_ATTRS(TD_FLOAT("epsilon", td_attr_float(node->attrs, "epsilon"))), inputs[X],
                   td_cast(builder, inputs[SCALE], dtype), td_cast(builder, inputs[BIAS], dtype));
    if (!node->outputs[NEW_MEAN] && !node->outputs[NEW_VARIANCE] && !node->outputs[NEW_BATCHES])
        return;
    int64_t channels = checked_channels(builder, node);
    const td_shape *shape = &inputs[X]->shape;
    int64_t count = td_shape_product(shape, 2, shape->rank);
    td_value *x = td_reshape(builder, td_widen_half(builder, inputs[X]),
                             TD_SHAPE(shape->sizes[0], channels, count));
    td_value *means = TD_OP(builder, "ReduceMean", x, TD_INT_LIST(builder, 2));
    x = TD_OP(builder, "Sub", x, means);
    update_statistics(builder, node, channel_means(builder, means, channels),
                      channel_means(builder, TD_OP(builder, "Mul", x, x), channels), count,
                      outputs);
}

static td_value *normalising_scale(td_builder *builder, const td_node *node, td_value *variance) {
    td_value *with_epsilon = td_plus(builder, variance, td_attr_float(node->attrs, "epsilon"));
    return TD_OP(builder, "Div", td_cast(builder, node->inputs[SCALE], variance->dtype),
                 TD_OP(builder, "Sqrt", with_epsilon));
}

static void expand_batch_norm(td_builder *builder, const td_node *node, td_value **outputs) {
    if (node->outputs[NEW_BATCHES] && !node->inputs[BATCHES])
        TD_BUILD_REFUSE(builder, "running_batches needs the input input_batches");
    outputs[NEW_MEAN] = node->inputs[MEAN];
    outputs[NEW_VARIANCE] = node->inputs[VARIANCE];
    outputs[NEW_BATCHES] = node->inputs[BATCHES];

    /* An empty batch has no statistics, and leaves the running ones alone, as in PyTorch. */
    int64_t elements = td_shape_count(&node->inputs[X]->shape);
    bool is_training = td_attr_int(node->attrs, "training_mode") && elements > 0;
    if (is_training && td_attr_int(node->attrs, "per_sample")) {
        expand_per_sample(builder, node, outputs);
        return;
    }
    int64_t channels = checked_channels(builder, node);
    td_value *x = td_widen_half(builder, node->inputs[X]);
    td_dtype dtype = x->dtype;
    td_value *scale, *shift = td_cast(builder, node->inputs[BIAS], dtype);
    if (is_training) {
        td_value *mean = channel_means(builder, x, channels);
        x = TD_OP(builder, "Sub", x, per_channel(builder, mean, x));
        td_value *variance = channel_means(builder, TD_OP(builder, "Mul", x, x), channels);
        scale = normalising_scale(builder, node, variance);
        update_statistics(builder, node, mean, variance, elements / channels, outputs);
    } else {
        scale = normalising_scale(builder, node, td_cast(builder, node->inputs[VARIANCE], dtype));
        td_value *mean = td_cast(builder, node->inputs[MEAN], dtype);
        shift = TD_OP(builder, "Sub", shift, TD_OP(builder, "Mul", mean, scale));
    }
    td_value *y = TD_OP(builder, "Add", TD_OP(builder, "Mul", x, per_channel(builder, scale, x)),
                        per_channel(builder, shift, x));
    outputs[Y] = td_cast(builder, y, node->inputs[X]->dtype);
}

static const td_op ops[] = {
    {"BatchNormalization",
     .inputs = {{"X", TD_FLOATS, TD_KEEPS_ROWS},
                {"scale", TD_FLOATS},
                {"B", TD_FLOATS},
                {"input_mean", TD_FLOATS},
                {"input_var", TD_FLOATS},
                {"input_batches", TD_FLOATS, TD_OPTIONAL | TD_NO_GRADIENT}},
     .outputs = {{"Y"},
                 {"running_mean", .flags = TD_OPTIONAL},
                 {"running_var", .flags = TD_OPTIONAL},
                 {"running_batches", .flags = TD_OPTIONAL}},
     .attrs = {{TD_FLOAT("epsilon", 1e-5)},
               {TD_FLOAT("momentum", 0.9)},
               {TD_INT("training_mode", 0), .range = TD_FLAG},
               {TD_INT("trains", 0), .range = TD_FLAG},
               {TD_INT("unbiased", 0), .range = TD_FLAG},
               {TD_INT("per_sample", 0), .range = TD_FLAG}},
     .expand = expand_batch_norm},
};
TD_REGISTER_OPS(ops);
