/* Lowers element-wise ops and windows, most of which are new in opsets 24 to 29. */
#include "compute/export/lower.h"

typedef td_export_value value;

static value *equals(td_exporter *x, value *operand, double number) {
    return td_export_with_number(x, "Equal", operand, number);
}

/* Kahan's formula, in which the rounding errors of u - 1 and of log(u) cancel. */
void td_lower_expm1(td_exporter *x, td_export_node *node, value **outputs) {
    value *input = td_export_widen_half(x, node->inputs[0]);
    value *u = TD_EXPORT(x, "Exp", input), *plain = td_export_with_number(x, "Sub", u, 1);
    value *ratio = TD_EXPORT(x, "Div", input, TD_EXPORT(x, "Log", u));
    value *corrected = TD_EXPORT(x, "Mul", plain, ratio);
    value *near_zero = TD_EXPORT(x, "Where", equals(x, u, 1), input, corrected);
    value *is_small = td_export_with_number(x, "Less", TD_EXPORT(x, "Abs", input), 1);
    outputs[0] = td_export_cast(x, TD_EXPORT(x, "Where", is_small, near_zero, plain),
                                td_export_dtype(node->inputs[0]));
}

/* The same for log(1 + x). */
void td_lower_log1p(td_exporter *x, td_export_node *node, value **outputs) {
    value *input = td_export_widen_half(x, node->inputs[0]);
    value *u = td_export_with_number(x, "Add", input, 1), *plain = TD_EXPORT(x, "Log", u);
    value *ratio = TD_EXPORT(x, "Div", input, td_export_with_number(x, "Sub", u, 1));
    value *corrected = TD_EXPORT(x, "Mul", plain, ratio);
    value *near_zero = TD_EXPORT(x, "Where", equals(x, u, 1), input, corrected);
    value *is_small = td_export_with_number(x, "Less", TD_EXPORT(x, "Abs", input), 1);
    outputs[0] = td_export_cast(x, TD_EXPORT(x, "Where", is_small, near_zero, plain),
                                td_export_dtype(node->inputs[0]));
}

static value *swish(td_exporter *x, const td_export_node *node, value *input) {
    value *scaled = td_export_times(x, input, td_attr_float(node->attrs, "alpha"));
    return TD_EXPORT(x, "Mul", input, TD_EXPORT(x, "Sigmoid", scaled));
}

void td_lower_swish(td_exporter *x, td_export_node *node, value **outputs) {
    value *y = swish(x, node, td_export_widen_half(x, node->inputs[0]));
    outputs[0] = td_export_cast(x, y, td_export_dtype(node->inputs[0]));
}

void td_lower_gated(td_exporter *x, td_export_node *node, value **outputs) {
    value *gate = td_export_widen_half(x, node->inputs[0]);
    gate = td_export_is(node, "SwiGLU") ? swish(x, node, gate)
                                        : TD_EXPORT_WITH(x, "Gelu", node->given, gate);
    value *y = TD_EXPORT(x, "Mul", gate, td_export_widen_half(x, node->inputs[1]));
    outputs[0] = td_export_cast(x, y, td_export_dtype(node->inputs[0]));
}

/* Before opset 29 its coefficients were fixed, and others than today's defaults. It is
 * alpha - beta * cos, and Hann's window is (1 - cos) / 2. */
void td_lower_hamming(td_exporter *x, td_export_node *node, value **outputs) {
    td_dtype dtype = td_export_dtype(node->outputs[0]);
    td_dtype working = dtype == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32;
    double alpha = td_attr_float(node->attrs, "alpha"), beta = td_attr_float(node->attrs, "beta");
    value *hann = TD_EXPORT_WITH(x, "HannWindow",
                                 TD_ATTRS(TD_INT("periodic", td_attr_int(node->attrs, "periodic")),
                                          TD_INT("output_datatype", td_dtype_to_onnx(working))),
                                 node->inputs[0]);
    value *y = td_export_with_number(x, "Add", td_export_times(x, hann, 2 * beta), alpha - beta);
    outputs[0] = td_export_cast(x, y, dtype);
}

/* Before opset 28, floats had only C's remainder, which has the sign of the dividend. */
void td_lower_mod(td_exporter *x, td_export_node *node, value **outputs) {
    value *dividend = node->inputs[0], *divisor = node->inputs[1];
    if (td_attr_int(node->attrs, "fmod") || !td_dtype_in(td_export_dtype(dividend), TD_FLOATS))
        return;
    value *rest = TD_EXPORT_WITH(x, "Mod", TD_ATTRS(TD_INT("fmod", 1)), dividend, divisor);
    value *sign = TD_EXPORT(x, "Sign", rest);
    value *differs = td_export_with_number(x, "Less", TD_EXPORT(x, "Mul", sign, divisor), 0);
    outputs[0] = TD_EXPORT(x, "Where", differs, TD_EXPORT(x, "Add", rest, divisor), rest);
}
