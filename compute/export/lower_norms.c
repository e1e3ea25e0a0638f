/* Lowers normalizations. */
#include "compute/export/lower.h"

typedef td_export_value value;

static value *plus_epsilon(td_exporter *x, const td_export_node *node, value *variance) {
    return td_export_with_number(x, "Add", variance, td_attr_float(node->attrs, "epsilon"));
}

/* These are the nodes that ONNX Runtime fuses into that op again. */
void td_lower_simplified_norm(td_exporter *x, td_export_node *node, value **outputs) {
    value *input = td_export_widen_half(x, node->inputs[0]), *scale = node->inputs[1];
    value *squares = td_export_with_number(x, "Pow", input, 2);
    value *axes = td_export_axes_from(x, input, td_attr_int(node->attrs, "axis"));
    value *mean = TD_EXPORT(x, "ReduceMean", squares, axes);
    value *root = TD_EXPORT(x, "Sqrt", plus_epsilon(x, node, mean));
    value *y = td_export_cast(x, TD_EXPORT(x, "Div", input, root), td_export_dtype(scale));
    outputs[0] =
        td_export_cast(x, TD_EXPORT(x, "Mul", y, scale), td_export_dtype(node->outputs[0]));
    if (node->outputs[1])
        outputs[1] =
            td_export_cast(x, TD_EXPORT(x, "Reciprocal", root), td_export_dtype(node->outputs[1]));
}

/* Before opset 29 it had no `epsilon`. */
void td_lower_mean_variance(td_exporter *x, td_export_node *node, value **outputs) {
    td_ints listed = td_attr_ints(node->attrs, "axes");
    value *input = td_export_widen_half(x, node->inputs[0]);
    value *axes = td_export_list(x, listed.items, listed.count);
    value *centered = TD_EXPORT(x, "Sub", input, TD_EXPORT(x, "ReduceMean", input, axes));
    value *variance = TD_EXPORT(x, "ReduceMean", TD_EXPORT(x, "Mul", centered, centered), axes);
    value *deviation = plus_epsilon(x, node, TD_EXPORT(x, "Sqrt", variance));
    outputs[0] = td_export_cast(x, TD_EXPORT(x, "Div", centered, deviation),
                                td_export_dtype(node->inputs[0]));
}

/* ---- Batch normalization ---- */

enum { X, SCALE, BIAS, MEAN, VARIANCE, BATCHES };
enum { Y, NEW_MEAN, NEW_VARIANCE, NEW_BATCHES };

static value *joined(td_exporter *x, value *first, value *second) {
    return TD_EXPORT_WITH(x, "Concat", TD_ATTRS(TD_INT("axis", 0)), first, second);
}

/* The mean over all axes but the channels', or if `per_sample`, but the samples' too. */
static value *mean_of(td_exporter *x, value *input, bool per_sample) {
    value *axes = td_export_axes_from(x, input, 2);
    if (!per_sample)
        axes = joined(x, TD_EXPORT_LIST(x, 0), axes);
    return TD_EXPORT_WITH(x, "ReduceMean", TD_ATTRS(TD_INT("noop_with_empty_axes", 1)), input,
                          axes);
}

/* A vector as wide as `like`, and lined up with its channels. */
static value *per_channel(td_exporter *x, value *vector, value *like) {
    value *ones = TD_EXPORT(x, "Sign", td_export_axes_from(x, like, 2));
    return TD_EXPORT(x, "Reshape", td_export_cast(x, vector, td_export_dtype(like)),
                     joined(x, TD_EXPORT_LIST(x, -1), ones));
}

static value *running_average(td_exporter *x, const td_export_node *node, int input,
                              value *statistics) {
    td_dtype dtype = td_export_dtype(statistics);
    value *current = TD_EXPORT(x, "Reshape", mean_of(x, statistics, false), TD_EXPORT_LIST(x, -1));
    value *old = td_export_cast(x, node->inputs[input], dtype), *weight = NULL;
    if (node->inputs[BATCHES]) {
        value *batches = td_export_cast(x, node->inputs[BATCHES], dtype);
        weight = TD_EXPORT(x, "Reciprocal", td_export_with_number(x, "Add", batches, 1));
    } else {
        weight = td_export_scalar(x, dtype, 1 - td_attr_float(node->attrs, "momentum"));
    }
    value *step = TD_EXPORT(x, "Mul", TD_EXPORT(x, "Sub", current, old), weight);
    return td_export_cast(x, TD_EXPORT(x, "Add", old, step), td_export_dtype(node->inputs[input]));
}

static value *unbiased(td_exporter *x, value *variance, value *input) {
    value *elements = TD_EXPORT(x, "Size", input);
    value *count = TD_EXPORT(x, "Div", elements, TD_EXPORT(x, "Size", variance));
    count = td_export_cast(x, count, td_export_dtype(variance));
    value *factor = TD_EXPORT(x, "Div", count, td_export_with_number(x, "Sub", count, 1));
    return TD_EXPORT(x, "Mul", variance, factor);
}

/* Few runtimes have the training mode, and none has tensord's options for it. */
static void lower_training_mode(td_exporter *x, const td_export_node *node, value **outputs) {
    value *const *in = node->inputs;
    bool per_sample = td_attr_int(node->attrs, "per_sample");
    value *input = td_export_widen_half(x, in[X]), *mean = mean_of(x, input, per_sample);
    value *centered = TD_EXPORT(x, "Sub", input, mean);
    value *variance = mean_of(x, TD_EXPORT(x, "Mul", centered, centered), per_sample);
    value *y = TD_EXPORT(x, "Div", centered, TD_EXPORT(x, "Sqrt", plus_epsilon(x, node, variance)));
    y = TD_EXPORT(x, "Mul", y, per_channel(x, in[SCALE], input));
    y = TD_EXPORT(x, "Add", y, per_channel(x, in[BIAS], input));
    outputs[Y] = td_export_cast(x, y, td_export_dtype(in[X]));

    if (td_attr_int(node->attrs, "unbiased"))
        variance = unbiased(x, variance, input);
    outputs[NEW_MEAN] = running_average(x, node, MEAN, mean);
    outputs[NEW_VARIANCE] = running_average(x, node, VARIANCE, variance);
    if (in[BATCHES])
        outputs[NEW_BATCHES] = td_export_with_number(x, "Add", in[BATCHES], 1);
}

void td_lower_batch_norm(td_exporter *x, td_export_node *node, value **outputs) {
    if (td_attr_int(node->attrs, "training_mode")) {
        lower_training_mode(x, node, outputs);
        return;
    }
    outputs[NEW_MEAN] = node->inputs[MEAN];
    outputs[NEW_VARIANCE] = node->inputs[VARIANCE];
    outputs[NEW_BATCHES] = node->inputs[BATCHES];
    value *operands[VARIANCE + 1];
    for (int i = X; i <= VARIANCE; i++)
        operands[i] = td_export_cast(x, node->inputs[i], td_export_dtype(node->inputs[X]));
    outputs[Y] = td_export_emit(x, "BatchNormalization", node->given, operands, VARIANCE + 1);
    outputs[Y]->producer->name = node->name;
}
