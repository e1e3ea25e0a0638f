/* The classification losses. Their internal ops see [rows, classes] scores, with a label for each
 * row that CheckLabels has checked: a class, or -1 for a row that is ignored and costs 0.
 *
 *     LabelLoss      the label's score, negated
 *     CrossEntropy   the same of the scores' LogSoftmax
 */
#include "compute/ops/math/reduce.h"

#include <inttypes.h>

static td_status shape_of_row_losses(td_call *call) {
    td_set_output(call, 0, td_input(call, 0)->dtype, &td_input(call, 1)->shape);
    return TD_OK;
}

static void label_loss_gradient(td_builder *b, const td_node *node, td_value *const *dy,
                                td_value **dx) {
    td_shape column = TD_SHAPE(dy[0]->shape.sizes[0], 1);
    td_value *classes = td_positions(b, node->inputs[0], 1, TD_INT64);
    td_value *is_label = TD_OP(b, "Equal", classes, td_reshape(b, node->inputs[1], column));
    dx[0] = td_masked(b, is_label, td_reshape(b, TD_OP(b, "Neg", dy[0]), column));
}

TD_UNARY_GRADIENT(cross_entropy_gradient, TD_OP(b, "CrossEntropyGradient", x, node->inputs[1], dy))

static td_status shape_of_loss(td_call *call) {
    const td_tensor *scores = td_input(call, 0), *weights = td_input(call, 2);
    const td_shape *labels = &td_input(call, 1)->shape;
    if (scores->shape.rank < 2)
        return TD_REFUSE(call, "the scores have rank %d, and need axes for batch and classes",
                         scores->shape.rank);
    td_shape samples = {.rank = scores->shape.rank - 1};
    for (int axis = 0; axis < samples.rank; axis++)
        samples.sizes[axis] = scores->shape.sizes[axis ? axis + 1 : 0];
    if (!td_shape_equal(labels, &samples))
        return TD_REFUSE_SIZES(call, TD_SIZES(td_shape_sum(labels), td_shape_sum(&samples)),
                               "the labels have shape %s, and the scores need %s",
                               td_shape_text(labels).text, td_shape_text(&samples).text);
    int64_t classes = scores->shape.sizes[1];
    if (classes == 0)
        return TD_REFUSE(call, "the scores have 0 classes");
    if (weights && !td_shape_equal(&weights->shape, &TD_SHAPE(classes)))
        return TD_REFUSE_SIZES(call, TD_SIZES(td_shape_sum(&weights->shape), classes),
                               "the weights have shape %s for %" PRId64 " classes",
                               td_shape_text(&weights->shape).text, classes);
    bool is_reduced = !td_attr_is(call->attrs, "reduction", "none");
    td_set_output(call, 0, scores->dtype, is_reduced ? &(td_shape){0} : &samples);
    td_set_output(call, 1, scores->dtype, &scores->shape);
    return TD_OK;
}

/* [batch, classes, ...] as [rows, classes]. */
static td_value *classes_last(td_builder *b, td_value *x) {
    int64_t permutation[TD_MAX_RANK] = {0};
    for (int axis = 1; axis < x->shape.rank; axis++)
        permutation[axis] = axis + 1 < x->shape.rank ? axis + 1 : 1;
    td_lines lines = td_lines_of(&x->shape, 1, 2);
    return td_reshape(b, td_transpose(b, td_widen_half(b, x), permutation),
                      TD_SHAPE(lines.outer * lines.inner, lines.length));
}

static td_value *checked_labels(td_builder *b, const td_node *node) {
    td_value *labels = node->inputs[1];
    const td_attr *ignored = td_attr_get(node->attrs, "ignore_index");
    td_attr attrs[3] = {TD_INT("classes", node->inputs[0]->shape.sizes[1])};
    if (ignored)
        attrs[1] = *ignored;
    labels = td_reshape(b, labels, TD_SHAPE(td_shape_count(&labels->shape)));
    return TD_OP_WITH(b, "CheckLabels", attrs, td_cast(b, labels, TD_INT64));
}

/* Weighs and reduces what the op `row_loss` gives for each row of `scores`. */
static td_value *total_loss(td_builder *b, const td_node *node, const char *row_loss,
                            td_value *scores) {
    td_value *labels = checked_labels(b, node);
    td_value *loss = TD_OP(b, row_loss, scores, labels);
    td_value *weights = NULL;
    if (node->inputs[2]) {
        weights = TD_OP(b, "Gather", td_widen_half(b, node->inputs[2]), labels);
        loss = TD_OP(b, "Mul", loss, weights);
    }
    if (td_attr_is(node->attrs, "reduction", "none"))
        return td_reshape(b, loss, node->inputs[1]->shape);

    if (td_attr_is(node->attrs, "reduction", "sum")) {
        loss = td_reduce(b, TD_REDUCE_SUM, loss, 0, 1);
    } else if (!weights && !td_attr_get(node->attrs, "ignore_index")) {
        loss = td_reduce(b, TD_REDUCE_MEAN, loss, 0, 1);
    } else {
        td_value *counts = TD_OP(b, "GreaterOrEqual", labels, td_number(b, labels, 0));
        weights = weights ? td_masked(b, counts, weights) : td_cast(b, counts, loss->dtype);
        loss = TD_OP(b, "Div", td_reduce(b, TD_REDUCE_SUM, loss, 0, 1),
                     td_reduce(b, TD_REDUCE_SUM, weights, 0, 1));
    }
    return td_reshape(b, loss, (td_shape){0});
}

static void expand_likelihood(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    outputs[0] = td_cast(b, total_loss(b, node, "LabelLoss", classes_last(b, x)), x->dtype);
}

static void expand_cross_entropy(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0], *scores = classes_last(b, x);
    td_value *loss = x->shape.sizes[1] <= TD_MAX_ROW
                         ? total_loss(b, node, "CrossEntropy", scores)
                         : total_loss(b, node, "LabelLoss", TD_OP(b, "LogSoftmax", scores));
    outputs[0] = td_cast(b, loss, x->dtype);
    if (node->output_count > 1 && node->outputs[1])
        outputs[1] = TD_OP_WITH(b, "LogSoftmax", TD_ATTRS(TD_INT("axis", 1)), x);
}

// clang-format off
#define IGNORE_INDEX {TD_OPTIONAL_ATTR("ignore_index", TD_ATTR_INT)}
#define ROWS {"scores", TD_FLOATS}, {"labels", TD_ONLY(TD_INT64)}
// clang-format on
#define LOSS(scores, labels, weights)                                                              \
    .inputs = {{scores, TD_FLOATS},                                                                \
               {labels, TD_INDICES},                                                               \
               {weights, TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE}},                                 \
    .attrs = {IGNORE_INDEX, {TD_STRING("reduction", "mean"), .choices = "none|sum|mean"}},         \
    .shape = shape_of_loss

static const td_op ops[] = {
    {"CheckLabels", .inputs = {{"labels", TD_ONLY(TD_INT64)}}, .outputs = {{"checked"}},
     .attrs = {{TD_REQUIRED_ATTR("classes", TD_ATTR_INT)}, IGNORE_INDEX}, .flags = TD_OP_INTERNAL,
     .shape = td_shape_like_input},
    {"LabelLoss", .inputs = {ROWS}, .outputs = {{"loss"}}, .flags = TD_OP_INTERNAL,
     .shape = shape_of_row_losses, .gradient = label_loss_gradient},
    {"CrossEntropy", .inputs = {ROWS}, .outputs = {{"loss"}}, .flags = TD_OP_INTERNAL,
     .shape = shape_of_row_losses, .gradient = cross_entropy_gradient},
    {"CrossEntropyGradient", .inputs = {ROWS, {"dLoss", TD_FLOATS, TD_SAME_DTYPE}},
     .outputs = {{"dScores"}}, .flags = TD_OP_INTERNAL, .shape = td_shape_like_input},

    {"NegativeLogLikelihoodLoss", LOSS("input", "target", "weight"), .outputs = {{"loss"}},
     .expand = expand_likelihood},
    {"SoftmaxCrossEntropyLoss", LOSS("scores", "labels", "weights"),
     .outputs = {{"output"}, {"log_prob", 0, TD_OPTIONAL}}, .expand = expand_cross_entropy},
};
TD_REGISTER_OPS(ops);
