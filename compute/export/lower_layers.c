/* Lowers products, convolutions and recurrent layers. A runtime folds what here depends only on
 * weights. */
#include "compute/export/lower.h"
#include "compute/ops/quantized/integer_product.h"

#include <stdlib.h>

typedef td_export_value value;

static value *permuted(td_exporter *x, value *input, const int64_t *order, int rank) {
    return TD_EXPORT_WITH(x, "Transpose", TD_ATTRS(TD_INTS("perm", order, rank)), input);
}

static value *transposed(td_exporter *x, value *matrix) {
    return permuted(x, matrix, (int64_t[]){1, 0}, 2);
}

void td_lower_lora(td_exporter *x, td_export_node *node, value **outputs) {
    enum { Y, X, A, B };
    value *const *in = node->inputs;
    td_dtype dtype = td_export_dtype(in[A]);
    value *input = td_export_cast(x, in[X], dtype);
    value *narrow = TD_EXPORT(x, "MatMul", input, transposed(x, in[A]));
    narrow = td_export_times(x, narrow, td_attr_float(node->attrs, "scale"));
    value *change = TD_EXPORT(x, "MatMul", narrow, transposed(x, in[B]));
    value *sum = TD_EXPORT(x, "Add", td_export_cast(x, in[Y], dtype), change);
    outputs[0] = td_export_cast(x, sum, td_export_dtype(in[Y]));
}

/* The sizes are not known, and so neither is the cheapest order. */
void td_lower_multi_dot(td_exporter *x, td_export_node *node, value **outputs) {
    outputs[0] = node->inputs[0];
    for (size_t i = 1; i < node->input_count; i++)
        outputs[0] = TD_EXPORT(x, "MatMul", outputs[0], node->inputs[i]);
}

/* The first form serves any rank from 2, and the second a vector or a matrix. */
static value *swap_last_axes(td_exporter *x, value *a) {
    if (td_export_rank(a) != 1)
        return TD_EXPORT_WITH(x, "Einsum", TD_ATTRS(TD_STRING("equation", "...ij->...ji")), a);
    return TD_EXPORT(x, "Transpose", a);
}

/* Before opset 29, A had to be a matrix. */
void td_lower_gemm(td_exporter *x, td_export_node *node, value **outputs) {
    value *a = node->inputs[0], *b = node->inputs[1], *c = node->inputs[2];
    if (td_export_rank(a) == 2)
        return;
    if (td_attr_int(node->attrs, "transA"))
        a = swap_last_axes(x, a);
    if (td_attr_int(node->attrs, "transB"))
        b = transposed(x, b);
    value *y =
        td_export_times(x, TD_EXPORT(x, "MatMul", a, b), td_attr_float(node->attrs, "alpha"));
    double beta = td_attr_float(node->attrs, "beta");
    outputs[0] = c && beta != 0 ? TD_EXPORT(x, "Add", y, td_export_times(x, c, beta)) : y;
}

/* [M, 1, 1, K] @ [M, S, K, N] */
void td_lower_grouped_matmul(td_exporter *x, td_export_node *node, value **outputs) {
    enum { INPUT, WEIGHTS, GROUPS, BIAS };
    value *const *in = node->inputs;
    value *weights = in[WEIGHTS];
    if (td_attr_int(node->attrs, "transB"))
        weights = permuted(x, weights, (int64_t[]){0, 2, 1}, 3);
    value *rows = TD_EXPORT(x, "Unsqueeze", in[INPUT], TD_EXPORT_LIST(x, 1, 2));
    value *products = TD_EXPORT(x, "MatMul", rows, TD_EXPORT(x, "Gather", weights, in[GROUPS]));
    outputs[0] = TD_EXPORT(x, "Squeeze", products, TD_EXPORT_LIST(x, 2));
    if (in[BIAS])
        outputs[0] = TD_EXPORT(x, "Add", outputs[0], TD_EXPORT(x, "Gather", in[BIAS], in[GROUPS]));
}

/* ONNX Runtime needs `hidden_size`, although the weights tell it, and has no layout but time first.
 */
void td_lower_recurrent(td_exporter *x, td_export_node *node, value **outputs) {
    enum { SEQUENCES, RECURRENCE = 2, INITIAL_H = 5, INITIAL_C };
    static const int64_t first_two_swapped[] = {1, 0, 2}, batch_first[] = {2, 0, 1, 3};
    const td_shape *shape = &node->inputs[RECURRENCE]->example->shape;
    if (node->inputs[RECURRENCE]->is_fixed && shape->rank == 3 && shape->sizes[2] > 0)
        td_export_set_attr(x, node, (td_attr)TD_INT("hidden_size", shape->sizes[2]));
    bool is_batch_first = td_attr_int(node->attrs, "layout");
    td_export_set_attr(x, node, (td_attr){"layout"});
    if (!is_batch_first)
        return;
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && (i == SEQUENCES || i == INITIAL_H || i == INITIAL_C))
            node->inputs[i] = permuted(x, node->inputs[i], first_two_swapped, 3);
    td_export_append(x, node);
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            outputs[i] = i == SEQUENCES ? permuted(x, node->outputs[i], batch_first, 4)
                                        : permuted(x, node->outputs[i], first_two_swapped, 3);
}

/* ---- Dynamic quantization ---- */

enum { X, W, SCALE, BIAS };

/* All three are floats, and the input is about (codes - zero) * scale. */
typedef struct {
    value *codes, *zero, *scale;
} rounded;

/* DynamicQuantizeLinear has one range for a whole tensor. This has one for each part that spans
 * `axes`, so that rows do not affect each other. */
static rounded round_to_bytes(td_exporter *x, value *input, value *axes) {
    value *none = td_export_scalar(x, TD_FLOAT32, 0), *most = td_export_scalar(x, TD_FLOAT32, 255);
    value *low = TD_EXPORT(x, "Min", TD_EXPORT(x, "ReduceMin", input, axes), none);
    value *high = TD_EXPORT(x, "Max", TD_EXPORT(x, "ReduceMax", input, axes), none);
    value *step = TD_EXPORT(x, "Div", TD_EXPORT(x, "Sub", high, low), most);
    value *is_flat = TD_EXPORT(x, "Equal", high, low);
    value *scale = TD_EXPORT(x, "Where", is_flat, td_export_scalar(x, TD_FLOAT32, 1), step);
    value *zero = TD_EXPORT(x, "Round", TD_EXPORT(x, "Div", TD_EXPORT(x, "Neg", low), scale));
    value *steps = TD_EXPORT(x, "Round", TD_EXPORT(x, "Div", input, scale));
    return (rounded){TD_EXPORT(x, "Clip", TD_EXPORT(x, "Add", steps, zero), none, most), zero,
                     scale};
}

/* Whether the op takes its sums in floats, as integers could overflow. */
static bool is_too_deep(const value *weight, int first_axis, int end_axis) {
    return weight->elements && end_axis <= td_export_rank(weight) &&
           td_shape_product(&weight->elements->shape, first_axis, end_axis) > TD_MAX_INTEGER_DEPTH;
}

static value *widened_weight(td_exporter *x, const td_export_node *node, int axis) {
    return TD_EXPORT_WITH(x, "DequantizeLinear", TD_ATTRS(TD_INT("axis", axis)), node->inputs[W],
                          node->inputs[SCALE]);
}

/* On AVX2, ONNX Runtime adds pairs of uint8 by int8 products in 16 bits, which is exact only for
 * weights up to this size. Those of graph.quantize are. */
#define MOST_EXACT_WEIGHT 64

static bool has_small_elements(td_exporter *x, const value *weight) {
    if (!weight->elements || weight->elements->dtype != TD_INT8)
        return false;
    td_tensor *plain = NULL;
    td_build_check(&x->builder, td_tensor_to_host(x->builder.job, weight->elements, &plain));
    const int8_t *elements = plain->data;
    bool is_small = true;
    for (int64_t i = 0, count = td_tensor_count(plain); i < count; i++)
        is_small &= abs(elements[i]) <= MOST_EXACT_WEIGHT;
    td_tensor_release(plain);
    return is_small;
}

/* The sums of (codes - zero) * weight. ONNX Runtime's MatMulInteger takes no zero point for each
 * row, so its share is subtracted afterwards. */
static value *integer_sums(td_exporter *x, rounded rows, value *weight) {
    value *weight_zero = NULL;
    if (!has_small_elements(x, weight)) {
        weight = td_export_with_number(x, "Add", td_export_cast(x, weight, TD_INT32), 128);
        weight = td_export_cast(x, weight, TD_UINT8);
        weight_zero = td_export_scalar(x, TD_UINT8, 128);
    }
    value *codes = td_export_cast(x, rows.codes, TD_UINT8);
    value *sums = TD_EXPORT(x, "MatMulInteger", codes, weight, NULL, weight_zero);
    value *shape = TD_EXPORT(x, "Shape", weight);
    value *depth = TD_EXPORT(x, "Gather", shape, TD_EXPORT_LIST(x, 0));
    value *ones = TD_EXPORT(x, "Expand", td_export_scalar(x, TD_UINT8, 1), depth);
    value *column_sums = TD_EXPORT(x, "MatMulInteger", ones, weight, NULL, weight_zero);
    value *share = TD_EXPORT(x, "Mul", td_export_cast(x, rows.zero, TD_INT32), column_sums);
    return TD_EXPORT(x, "Sub", sums, share);
}

void td_lower_dynamic_matmul(td_exporter *x, td_export_node *node, value **outputs) {
    value *const *in = node->inputs;
    if (is_too_deep(in[W], 0, 1)) {
        outputs[0] = TD_EXPORT(x, "MatMul", in[X], widened_weight(x, node, 1));
        return;
    }
    rounded rows = round_to_bytes(x, in[X], TD_EXPORT_LIST(x, -1));
    value *sums = integer_sums(x, rows, in[W]);
    value *y = TD_EXPORT(x, "Mul", td_export_cast(x, sums, TD_FLOAT32), rows.scale);
    outputs[0] = TD_EXPORT(x, "Mul", y, in[SCALE]);
}

/* ConvInteger cannot pad each image with a zero point of its own. So the images are rounded and
 * widened again, and the sums are taken in floats. */
void td_lower_dynamic_conv(td_exporter *x, td_export_node *node, value **outputs) {
    value *images = node->inputs[X];
    if (!is_too_deep(node->inputs[W], 1, td_export_rank(node->inputs[W]))) {
        rounded bytes = round_to_bytes(x, images, td_export_axes_from(x, images, 1));
        images = TD_EXPORT(x, "Mul", TD_EXPORT(x, "Sub", bytes.codes, bytes.zero), bytes.scale);
    }
    value *filters = widened_weight(x, node, 0);
    outputs[0] = TD_EXPORT_WITH(x, "Conv", node->given, images, filters, node->inputs[BIAS]);
}
