#include "compute/train/training_loss.h"

#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"

static td_value *sum_of_all(td_builder *builder, td_value *x) {
    return TD_OP_WITH(builder, "ReduceSum", TD_ATTRS(TD_INT("keepdims", 0)), x);
}

/* Brings the classes to axis 1, where ONNX wants them. */
static void arrange_classes(td_builder *builder, int axis, td_value **scores, td_value **target) {
    td_shape shape = (*scores)->shape, rest = {0};
    for (int other = 0; other < shape.rank; other++)
        if (other != axis)
            rest.sizes[rest.rank++] = shape.sizes[other];
    if (!td_shape_equal(&rest, &(*target)->shape))
        TD_BUILD_REFUSE_SIZES(
            builder, TD_SIZES(td_shape_sum(&(*target)->shape), td_shape_sum(&rest)),
            "the target has shape %s, and scores of shape %s with their classes on axis "
            "%d need %s",
            td_shape_text(&(*target)->shape).text, td_shape_text(&shape).text, axis,
            td_shape_text(&rest).text);
    int64_t before = td_shape_product(&shape, 0, axis), classes = shape.sizes[axis];
    int64_t after = td_shape_product(&shape, axis + 1, shape.rank);
    *scores = td_reshape(builder, *scores,
                         after == 1 ? TD_SHAPE(before, classes) : TD_SHAPE(before, classes, after));
    *target = td_reshape(builder, *target, after == 1 ? TD_SHAPE(before) : TD_SHAPE(before, after));
}

static void cross_entropy(td_builder *builder, const td_node *node, td_value *scores,
                          td_value **outputs) {
    td_value *target = node->inputs[1];
    int64_t ignored = td_attr_int(node->attrs, "ignore_index");
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), scores->shape.rank);
    arrange_classes(builder, axis, &scores, &target);
    outputs[0] = TD_OP_WITH(
        builder, "SoftmaxCrossEntropyLoss",
        TD_ATTRS(TD_STRING("reduction", "sum"), TD_INT("ignore_index", ignored)), scores, target);
    td_value *skipped = TD_OP(builder, "Equal", td_cast(builder, target, TD_INT64),
                              td_constant_data(builder, TD_INT64, (td_shape){0}, &ignored));
    outputs[1] = sum_of_all(builder, td_cast(builder, TD_OP(builder, "Not", skipped), TD_FLOAT64));
}

/* A loss that the graph computes is taken to be the mean over its batch's rows. Where batches are
 * combined, it therefore counts once for each row. */
static void weigh_own_loss(td_builder *builder, const td_node *node, td_value *loss,
                           td_value **outputs) {
    if (td_shape_count(&loss->shape) != 1)
        TD_BUILD_REFUSE(builder, "a loss must have one element; reduce it, or give a kind");
    const td_value *batch = node->inputs[2];
    bool is_combined = td_attr_int(node->attrs, "accumulates") || builder->job->group;
    double rows = is_combined && batch && batch->shape.rank > 0 ? (double)batch->shape.sizes[0] : 1;
    outputs[0] = rows == 0 ? td_number(builder, loss, 0) /* The mean of no rows is NaN. */
                           : td_times(builder, td_reshape(builder, loss, (td_shape){0}), rows);
    outputs[1] = td_scalar(builder, TD_FLOAT64, rows);
}

static void sum_and_count(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *output = node->inputs[0], *target = node->inputs[1];
    output = td_widen_half(builder, output);
    if (td_attr_is(node->attrs, "kind", "cross_entropy")) {
        cross_entropy(builder, node, output, outputs);
        return;
    }
    if (!target) {
        weigh_own_loss(builder, node, output, outputs);
        return;
    }
    outputs[1] = td_scalar(builder, TD_FLOAT64, (double)td_shape_count(&output->shape));
    /* Broadcasting [n] against [n, 1] would train on nonsense, with no error. */
    if (!td_shape_equal(&output->shape, &target->shape))
        TD_BUILD_REFUSE_SIZES(
            builder, TD_SIZES(td_shape_sum(&target->shape), td_shape_sum(&output->shape)),
            "the target has shape %s, and the output %s", td_shape_text(&target->shape).text,
            td_shape_text(&output->shape).text);
    td_value *difference = TD_OP(builder, "Sub", output, td_cast(builder, target, output->dtype));
    bool squared = td_attr_is(node->attrs, "kind", "mse");
    outputs[0] = sum_of_all(builder, squared ? TD_OP(builder, "Mul", difference, difference)
                                             : TD_OP(builder, "Abs", difference));
}

td_value *td_at_least_one(td_builder *builder, td_value *x) {
    return TD_OP(builder, "Max", x, td_scalar(builder, TD_FLOAT64, 1));
}

td_value *td_mean_loss(td_builder *builder, td_value *sum, td_value *count) {
    return TD_OP(builder, "Div", sum,
                 TD_OP(builder, "CastLike", td_at_least_one(builder, count), sum));
}

static void expand_loss(td_builder *builder, const td_node *node, td_value **outputs) {
    sum_and_count(builder, node, outputs);
    outputs[2] = td_mean_loss(builder, outputs[0], outputs[1]);
}

static const td_op ops[] = {
    {.name = "TrainingLoss",
     .inputs = {{"output", TD_FLOATS},
                {"target", TD_NUMBERS, TD_OPTIONAL},
                {"batch", 0, TD_OPTIONAL | TD_SHAPE_ONLY | TD_NO_GRADIENT}},
     .outputs = {{"sum"}, {"count"}, {"mean"}},
     .attrs = {{TD_OPTIONAL_ATTR("kind", TD_ATTR_STRING), .choices = "cross_entropy|mse|l1"},
               {TD_INT("axis", 1)},
               {TD_INT("ignore_index", 0)},
               {TD_INT("accumulates", 0)}},
     .flags = TD_OP_INTERNAL,
     .expand = expand_loss},
};
TD_REGISTER_OPS(ops);
