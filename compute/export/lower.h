/* The rules that lower a node to others, and the shorthands that they share.
 *
 * A rule either emits nodes and stores their results in `outputs`, or leaves `outputs` alone. The
 * node is then written, with whatever changes the rule has made to it. */
#pragma once

#include "compute/export/exporter.h"

typedef void td_lowering(td_exporter *x, td_export_node *node, td_export_value **outputs);

/* lower_layers.c */
td_lowering td_lower_lora, td_lower_dynamic_matmul, td_lower_dynamic_conv, td_lower_multi_dot,
    td_lower_gemm, td_lower_grouped_matmul, td_lower_recurrent;

/* lower_norms.c */
td_lowering td_lower_simplified_norm, td_lower_batch_norm, td_lower_mean_variance;

/* lower_formulas.c */
td_lowering td_lower_expm1, td_lower_log1p, td_lower_swish, td_lower_gated, td_lower_hamming,
    td_lower_mod;

/* `op(value, number)`, with the number in the value's dtype. */
static inline td_export_value *td_export_with_number(td_exporter *x, const char *op,
                                                     td_export_value *value, double number) {
    return TD_EXPORT(x, op, value, td_export_scalar(x, td_export_dtype(value), number));
}

static inline td_export_value *td_export_times(td_exporter *x, td_export_value *value,
                                               double factor) {
    return factor == 1 ? value : td_export_with_number(x, "Mul", value, factor);
}

/* The engine computes formulas of float16 and bfloat16 values in float32. */
static inline td_export_value *td_export_widen_half(td_exporter *x, td_export_value *value) {
    bool is_half = td_dtype_in(td_export_dtype(value), TD_HALVES);
    return is_half ? td_export_cast(x, value, TD_FLOAT32) : value;
}

/* The list of a value's axes from `first` on, which may count from the end. */
static inline td_export_value *td_export_axes_from(td_exporter *x, td_export_value *value,
                                                   int64_t first) {
    if (first >= 0)
        return TD_EXPORT(x, "Range", td_export_scalar(x, TD_INT64, (double)first),
                         TD_EXPORT(x, "Size", TD_EXPORT(x, "Shape", value)),
                         td_export_scalar(x, TD_INT64, 1));
    int64_t axes[TD_MAX_RANK];
    size_t count = 0;
    for (int64_t axis = TD_MAX(first, -TD_MAX_RANK); axis < 0; axis++)
        axes[count++] = axis;
    return td_export_list(x, axes, count);
}
