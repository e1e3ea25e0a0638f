/* ConvInteger becomes an IntegerConvolve. On a target without that kernel, it subtracts its zero
 * points and convolves in floats, in a way that keeps the sums exact. */
#include "compute/ops/quantized/conv_integer.h"

#include "compute/ops/common/expansion.h"
#include "compute/ops/quantized/integer_product.h"
#include "compute/ops/vision/conv.h"

#include <float.h>

static td_value *centered(td_builder *builder, td_value *x, td_value *zero_point) {
    td_value *wide = td_cast(builder, x, TD_FLOAT32);
    if (!zero_point)
        return wide;
    return TD_OP(builder, "Sub", wide,
                 td_along(builder, td_cast(builder, zero_point, TD_FLOAT32), 0, x->shape.rank));
}

static td_value *integer_sums(td_builder *builder, const td_attr *attrs, td_dtype dtype,
                              td_value *x, td_value *filter) {
    td_value *sums = TD_OP_WITH(builder, "Convolve", attrs, td_cast(builder, x, dtype),
                                td_cast(builder, filter, dtype));
    return td_cast_through(builder, sums, TD_INT32);
}

/* Sums of integers are exact in float32 only up to 2^24. So the filter is split into digits, in the
 * largest base at which a sum stays below that, and each digit is convolved separately. If even
 * base 4 is too large, it convolves once in float64. */
static td_value *convolve_by_digits(td_builder *builder, const td_attr *attrs, td_value *x,
                                    td_value *filter) {
    int64_t depth = td_shape_product(&filter->shape, 1, filter->shape.rank), base = 256;
    while (depth * UINT8_MAX > (1 << FLT_MANT_DIG) / base && base > 2)
        base /= 2;
    if (base == 2)
        return integer_sums(builder, attrs, TD_FLOAT64, x, filter);
    td_value *total = NULL;
    for (int64_t place = 1; place < 256; place *= base) {
        td_value *digit = filter;
        if (place * base < 256) {
            filter = TD_OP(builder, "Floor", td_times(builder, filter, 1 / (double)base));
            digit = TD_OP(builder, "Sub", digit, td_times(builder, filter, (double)base));
        }
        td_value *sums =
            td_times(builder, integer_sums(builder, attrs, TD_FLOAT32, x, digit), (double)place);
        total = total ? TD_OP(builder, "Add", total, sums) : sums;
    }
    return total;
}

td_value *td_convolve_bytes(td_builder *builder, const td_node *node, td_value *x, td_value *w,
                            td_value *x_zero, td_value *w_zero) {
    const td_window window = td_checked_conv_window(builder, node, false);
    const int64_t groups = td_attr_int(node->attrs, "group");
    x = td_channels_last(builder, x);
    if (!td_can_multiply_bytes(builder, td_shape_product(&w->shape, 1, w->shape.rank))) {
        const td_attr *attrs = td_window_attrs(
            builder, &window, TD_ATTRS(TD_INT("group", groups), TD_INT("exact", 1)));
        return td_channels_first(builder,
                                 convolve_by_digits(builder, attrs, centered(builder, x, x_zero),
                                                    centered(builder, w, w_zero)));
    }
    const td_integer_product product = {
        .inputs = {x, w, x_zero, w_zero},
        .shape = td_window_output_shape(&window, x->shape.sizes[0], w->shape.sizes[0]),
        .epilogue.dtype = TD_INT32,
        .has_window = true,
        .window = window,
        .groups = groups};
    return td_channels_first(builder, td_emit_integer_product(builder, &product));
}

enum { X, W, X_ZERO_POINT, W_ZERO_POINT };

static void check_zero_point(td_builder *builder, const td_node *node, int operand) {
    const td_value *x = node->inputs[operand], *zero_point = node->inputs[X_ZERO_POINT + operand];
    const char *name = node->op->inputs[X_ZERO_POINT + operand].name;
    if (!zero_point)
        return;
    if (zero_point->dtype != x->dtype)
        td_build_fail(builder, TD_INVALID_TYPE, "%s is %s, but its tensor is %s", name,
                      td_dtype_name(zero_point->dtype), td_dtype_name(x->dtype));
    const int64_t count = td_shape_count(&zero_point->shape);
    const bool may_vary = operand == W;
    TD_REQUIRE_SIZES(builder,
                     zero_point->shape.rank <= 1 &&
                         (count == 1 || (may_vary && count == x->shape.sizes[0])),
                     TD_SIZES(td_shape_sum(&zero_point->shape)), "%s is %s, but must be a scalar%s",
                     name, td_shape_text(&zero_point->shape).text,
                     may_vary ? " or have one element per output channel" : "");
}

static void expand_conv_integer(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    td_checked_conv_window(builder, node, false);
    check_zero_point(builder, node, X);
    check_zero_point(builder, node, W);
    outputs[0] = td_convolve_bytes(builder, node, in[X], in[W], in[X_ZERO_POINT], in[W_ZERO_POINT]);
}

static const td_op ops[] = {
    {"ConvInteger",
     .inputs = {{"x", TD_BYTES},
                {"w", TD_BYTES},
                {"x_zero_point", TD_BYTES, TD_OPTIONAL},
                {"w_zero_point", TD_BYTES, TD_OPTIONAL}},
     .outputs = {{"y"}}, .attrs = {TD_CONV_ATTRS}, .expand = expand_conv_integer},
};
TD_REGISTER_OPS(ops);
