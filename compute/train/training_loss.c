#include "compute/train/training_loss.h"

#include "compute/ops/common/expansion.h"
#include "compute/ops/math/reduce.h"

enum { SUM, COUNT, MEAN }; /* the outputs */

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

/* The attribute `weights` as a vector, or NULL if there are none. */
static td_value *class_weights(td_builder *builder, const td_node *node, td_dtype dtype) {
    td_floats weights = td_attr_floats(node->attrs, "weights");
    if (weights.count == 0)
        return NULL;
    td_shape shape = TD_SHAPE((int64_t)weights.count);
    return td_cast(builder, td_constant_data(builder, TD_FLOAT64, shape, weights.items), dtype);
}

static void require_weight_for_each(td_builder *builder, const td_value *weights, int64_t classes) {
    int64_t count = weights ? weights->shape.sizes[0] : classes;
    TD_REQUIRE_SIZES(builder, count == classes, TD_SIZES(count, classes),
                     "there are %" PRId64 " weights for %" PRId64 " classes", count, classes);
}

/* Broadcasting [n] against [n, 1] would train on nonsense, with no error. */
static td_value *target_like(td_builder *builder, td_value *target, const td_value *output) {
    TD_REQUIRE_SIZES(builder, td_shape_equal(&output->shape, &target->shape),
                     TD_SIZES(td_shape_sum(&target->shape), td_shape_sum(&output->shape)),
                     "the target has shape %s, and the output %s",
                     td_shape_text(&target->shape).text, td_shape_text(&output->shape).text);
    return td_cast(builder, target, output->dtype);
}

/* The log-probabilities, each times the weight of its class. */
static td_value *weighted_log_softmax(td_builder *builder, td_value *scores, int axis,
                                      td_value *weights) {
    td_value *logs = TD_OP_WITH(builder, "LogSoftmax", TD_ATTRS(TD_INT("axis", axis)), scores);
    if (!weights)
        return logs;
    return TD_OP(builder, "Mul", logs, td_along(builder, weights, axis, scores->shape.rank));
}

/* The summed cross entropy with the uniform distribution, over the targets that count. */
static td_value *uniform_cross_entropy(td_builder *builder, td_value *scores, td_value *weights,
                                       td_value *counts) {
    td_value *logs = weighted_log_softmax(builder, scores, 1, weights);
    td_value *means =
        td_reshape(builder, td_reduce(builder, TD_REDUCE_MEAN, logs, 1, 2), counts->shape);
    return TD_OP(builder, "Neg", sum_of_all(builder, td_masked(builder, counts, means)));
}

/* The number of targets that count, or else the sum of their classes' weights. */
static td_value *count_targets(td_builder *builder, td_value *labels, td_value *weights,
                               td_value *counts) {
    if (!weights)
        return sum_of_all(builder, td_cast(builder, counts, TD_FLOAT64));
    /* A label that is no class is the loss's to refuse. */
    td_value *classes = td_clip(builder, labels, 0, (double)weights->shape.sizes[0] - 1);
    td_value *each = TD_OP(builder, "Gather", td_cast(builder, weights, TD_FLOAT64), classes);
    return sum_of_all(builder, td_masked(builder, counts, each));
}

static td_value *ignored_label(td_builder *builder, const td_node *node) {
    int64_t ignored = td_attr_int(node->attrs, "ignore_index");
    return td_constant_data(builder, TD_INT64, (td_shape){0}, &ignored);
}

/* With the classes on the last axis, the scores are only reshaped, and are read row by row. */
static void cross_entropy(td_builder *builder, const td_node *node, td_value *scores, int axis,
                          td_value *labels, td_value **outputs) {
    td_value *weights = class_weights(builder, node, scores->dtype);
    require_weight_for_each(builder, weights, scores->shape.sizes[axis]);
    arrange_classes(builder, axis, &scores, &labels);
    const td_attr *attrs =
        TD_ATTRS(TD_STRING("reduction", "sum"), *td_attr_get(node->attrs, "ignore_index"));
    outputs[SUM] = TD_OP_WITH(builder, "SoftmaxCrossEntropyLoss", attrs, scores, labels, weights);

    labels = td_cast(builder, labels, TD_INT64);
    td_value *counts =
        TD_OP(builder, "Not", TD_OP(builder, "Equal", labels, ignored_label(builder, node)));
    outputs[COUNT] = count_targets(builder, labels, weights, counts);
    double smoothing = td_attr_float(node->attrs, "label_smoothing");
    if (smoothing == 0)
        return;
    td_value *uniform = uniform_cross_entropy(builder, scores, weights, counts);
    outputs[SUM] = TD_OP(builder, "Add", td_times(builder, outputs[SUM], 1 - smoothing),
                         td_times(builder, uniform, smoothing));
}

/* As in PyTorch, each distribution counts once, whatever the weights. */
static void soft_cross_entropy(td_builder *builder, const td_node *node, td_value *scores, int axis,
                               td_value **outputs) {
    int64_t classes = scores->shape.sizes[axis];
    td_value *weights = class_weights(builder, node, scores->dtype);
    TD_REQUIRE(builder, classes > 0, "the scores have 0 classes");
    require_weight_for_each(builder, weights, classes);
    td_value *target = target_like(builder, node->inputs[1], scores);
    double smoothing = td_attr_float(node->attrs, "label_smoothing");
    if (smoothing > 0)
        target = td_affine(builder, target, 1 - smoothing, smoothing / (double)classes);
    td_value *terms =
        TD_OP(builder, "Mul", target, weighted_log_softmax(builder, scores, axis, weights));
    outputs[SUM] = TD_OP(builder, "Neg", sum_of_all(builder, terms));
    int64_t count = td_shape_count(&scores->shape) / classes;
    outputs[COUNT] = td_scalar(builder, TD_FLOAT64, (double)count);
}

/* Gives each token the label of the next, and the last of a row none. Shifting the labels rather
 * than the logits spares a copy of those. */
static td_value *next_labels(td_builder *builder, const td_node *node) {
    td_value *labels = node->inputs[1];
    TD_REQUIRE(builder, labels->shape.rank > 0 && td_dtype_in(labels->dtype, TD_INDICES),
               "the labels must be integers, with an axis of tokens");
    int axis = labels->shape.rank - 1;
    int64_t length = labels->shape.sizes[axis];
    if (length == 0)
        return labels;
    td_shape column = labels->shape;
    column.sizes[axis] = 1;
    td_value *later = td_slice(builder, td_cast(builder, labels, TD_INT64), axis, 1, length);
    td_value *none = td_broadcast_to(builder, ignored_label(builder, node), column);
    return td_concat(builder, axis, TD_VALUES(later, none));
}

static void classification_loss(td_builder *builder, const td_node *node, td_value *scores,
                                td_value **outputs) {
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), scores->shape.rank);
    if (td_attr_is(node->attrs, "kind", "next_token"))
        cross_entropy(builder, node, scores, axis, next_labels(builder, node), outputs);
    else if (td_attr_int(node->attrs, "soft_targets"))
        soft_cross_entropy(builder, node, scores, axis, outputs);
    else
        cross_entropy(builder, node, scores, axis, node->inputs[1], outputs);
}

/* -log(sigmoid(x)) is Softplus(-x), which neither overflows nor cancels. */
static td_value *binary_cross_entropy(td_builder *builder, const td_node *node, td_value *logits,
                                      td_value *target) {
    td_value *if_positive = TD_OP(builder, "Softplus", TD_OP(builder, "Neg", logits));
    td_value *if_negative = TD_OP(builder, "Softplus", logits);
    td_value *weights = class_weights(builder, node, logits->dtype);
    if (weights && weights->shape.sizes[0] == 1) {
        if_positive = TD_OP(builder, "Mul", if_positive, weights);
    } else if (weights) {
        int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), logits->shape.rank);
        require_weight_for_each(builder, weights, logits->shape.sizes[axis]);
        if_positive = TD_OP(builder, "Mul", if_positive,
                            td_along(builder, weights, axis, logits->shape.rank));
    }
    return TD_OP(builder, "Add", TD_OP(builder, "Mul", target, if_positive),
                 TD_OP(builder, "Mul", td_affine(builder, target, -1, 1), if_negative));
}

static td_value *loss_of_each_element(td_builder *builder, const td_node *node, td_value *output) {
    td_value *target = target_like(builder, node->inputs[1], output);
    if (td_attr_is(node->attrs, "kind", "bce"))
        return binary_cross_entropy(builder, node, output, target);
    td_value *difference = TD_OP(builder, "Sub", output, target);
    if (td_attr_is(node->attrs, "kind", "mse"))
        return TD_OP(builder, "Mul", difference, difference);
    return TD_OP(builder, "Abs", difference);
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
    outputs[SUM] = rows == 0 ? td_number(builder, loss, 0) /* The mean of no rows is NaN. */
                             : td_times(builder, td_reshape(builder, loss, (td_shape){0}), rows);
    outputs[COUNT] = td_scalar(builder, TD_FLOAT64, rows);
}

td_value *td_divisor(td_builder *builder, td_value *count) {
    td_value *has_terms = TD_OP(builder, "Greater", count, td_scalar(builder, TD_FLOAT64, 0));
    return TD_OP(builder, "Where", has_terms, count, td_scalar(builder, TD_FLOAT64, 1));
}

td_value *td_mean_loss(td_builder *builder, td_value *sum, td_value *count) {
    return TD_OP(builder, "Div", sum, TD_OP(builder, "CastLike", td_divisor(builder, count), sum));
}

static void expand_loss(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *output = td_widen_half(builder, node->inputs[0]);
    if (!node->inputs[1]) {
        weigh_own_loss(builder, node, output, outputs);
    } else if (td_attr_is(node->attrs, "kind", "cross_entropy") ||
               td_attr_is(node->attrs, "kind", "next_token")) {
        classification_loss(builder, node, output, outputs);
    } else {
        outputs[SUM] = sum_of_all(builder, loss_of_each_element(builder, node, output));
        outputs[COUNT] = td_scalar(builder, TD_FLOAT64, (double)td_shape_count(&output->shape));
    }
    outputs[MEAN] = td_mean_loss(builder, outputs[SUM], outputs[COUNT]);
}

static const td_op ops[] = {
    {.name = "TrainingLoss",
     .inputs = {{"output", TD_FLOATS},
                {"target", TD_NUMBERS, TD_OPTIONAL},
                {"batch", 0, TD_OPTIONAL | TD_SHAPE_ONLY | TD_NO_GRADIENT}},
     .outputs = {{"sum"}, {"count"}, {"mean"}},
     .attrs = {{TD_OPTIONAL_ATTR("kind", TD_ATTR_STRING),
                .choices = "cross_entropy|next_token|bce|mse|l1"},
               {TD_INT("axis", 1)},
               {TD_INT("ignore_index", 0)},
               {TD_OPTIONAL_ATTR("weights", TD_ATTR_FLOATS)},
               {TD_FLOAT("label_smoothing", 0)},
               {TD_INT("soft_targets", 0)},
               {TD_INT("accumulates", 0)}},
     .flags = TD_OP_INTERNAL,
     .expand = expand_loss},
};
TD_REGISTER_OPS(ops);
