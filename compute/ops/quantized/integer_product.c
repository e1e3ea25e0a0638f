#include "compute/ops/quantized/integer_product.h"

#include "compute/core/call.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/common/loops.h"

enum { GRID_FIELDS = 4 };

static td_grid read_grid(const td_attr *attrs, const char *name) {
    const td_floats fields = td_attr_floats(attrs, name);
    if (fields.count != GRID_FIELDS)
        return (td_grid){0};
    const double *at = fields.items;
    return (td_grid){(float)at[0], (float)at[1], (float)at[2], (float)at[3]};
}

/* Appends an attribute, unless there is no grid. */
static td_attr *write_grid(td_builder *builder, td_attr *next, const char *name, td_grid grid) {
    if (grid.scale == 0)
        return next;
    double *fields = td_build_alloc(builder, GRID_FIELDS, sizeof *fields);
    fields[0] = grid.scale;
    fields[1] = grid.zero;
    fields[2] = grid.low;
    fields[3] = grid.high;
    *next = (td_attr)TD_REALS(name, fields, GRID_FIELDS);
    return next + 1;
}

td_integer_product td_integer_product_read(const td_attr *attrs) {
    td_integer_product product = {
        .shape = td_loops_read_shape(attrs),
        .epilogue = {.dtype = td_dtype_from_onnx(td_attr_int(attrs, "to")),
                     .rounding = read_grid(attrs, "rounding"),
                     .rounded_scale = (float)td_attr_float(attrs, "rounded_scale"),
                     .residual = read_grid(attrs, "residual_grid"),
                     .activation = td_activation_read(attrs),
                     .output = read_grid(attrs, "output_grid")},
        .has_window = td_attr_find(attrs, "kernel") != NULL,
        .columns_first = td_attr_int_or(attrs, "columns_first", 1),
        .groups = td_attr_int_or(attrs, "group", 1)};
    if (product.has_window)
        product.window = td_window_of(attrs);
    return product;
}

td_integer_product td_integer_product_of(const td_node *node) {
    td_integer_product product = td_integer_product_read(node->attrs);
    for (int i = 0; i < TD_INTEGER_INPUTS; i++)
        product.inputs[i] = node->inputs[i];
    return product;
}

static int column_axis(const td_integer_product *product) {
    return product->has_window || product->columns_first ? 0 : 1;
}

int64_t td_integer_product_columns(const td_integer_product *product) {
    return product->inputs[TD_INTEGER_W]->shape.sizes[column_axis(product)];
}

bool td_can_multiply_bytes(const td_builder *builder, int64_t depth) {
    return depth > 0 && depth <= TD_MAX_INTEGER_DEPTH &&
           td_target_has_kernel(&builder->target, "IntegerProduct", TD_UINT8);
}

td_value *td_emit_integer_product(td_builder *builder, const td_integer_product *product) {
    const td_integer_epilogue *epilogue = &product->epilogue;
    td_attr attrs[TD_MAX_ATTRS + 1] = {
        TD_INTS("shape", product->shape.sizes, product->shape.rank),
        TD_INT("to", td_dtype_to_onnx(epilogue->dtype)),
    };
    td_attr *next = attrs + 2;
    *next++ = product->has_window ? (td_attr)TD_INT("group", product->groups)
                                  : (td_attr)TD_INT("columns_first", product->columns_first);
    next = write_grid(builder, next, "rounding", epilogue->rounding);
    if (epilogue->rounding.scale != 0)
        *next++ = (td_attr)TD_FLOAT("rounded_scale", epilogue->rounded_scale);
    next = write_grid(builder, next, "residual_grid", epilogue->residual);
    next = write_grid(builder, next, "output_grid", epilogue->output);
    td_activation_write(next, epilogue->activation);
    if (!product->has_window)
        return td_emit(builder, "IntegerProduct", attrs, product->inputs, TD_INTEGER_INPUTS);
    return td_emit(builder, "IntegerConvolve", td_window_attrs(builder, &product->window, attrs),
                   product->inputs, TD_INTEGER_INPUTS);
}

static td_status product_shape(td_call *call) {
    const td_shape shape = td_loops_read_shape(call->attrs);
    td_set_output(call, 0, td_dtype_from_onnx(td_attr_int(call->attrs, "to")), &shape);
    return TD_OK;
}

/* ---- Gradients ---- */

/* Bytes less their zero points, of which there is one or a vector along the axis, in float32. */
static td_value *centered(td_builder *builder, td_value *x, td_value *zero_point, int axis) {
    const td_shape vector = TD_SHAPE(zero_point ? td_shape_count(&zero_point->shape) : 1);
    return TD_OP_WITH(builder, "DequantizeLinear", TD_ATTRS(TD_INT("axis", axis)), x,
                      td_filled(builder, TD_FLOAT32, vector, 1),
                      zero_point ? td_reshape(builder, zero_point, vector) : NULL);
}

static void product_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                             td_value **gradients) {
    td_value *const *in = node->inputs;
    const int64_t depth = in[TD_INTEGER_W]->shape.sizes[0];
    const int64_t rows = td_shape_count(&in[TD_INTEGER_X]->shape) / depth;
    td_value *x = centered(builder, td_reshape(builder, in[TD_INTEGER_X], TD_SHAPE(rows, depth)),
                           in[TD_INTEGER_X_ZERO], 0);
    td_value *w = centered(builder, in[TD_INTEGER_W], in[TD_INTEGER_W_ZERO], 1);
    td_value *given = td_reshape(builder, dy[0], TD_SHAPE(rows, w->shape.sizes[1]));
    td_value *dx = TD_OP_WITH(builder, "Gemm", TD_ATTRS(TD_INT("transB", 1)), given, w);
    gradients[TD_INTEGER_X] = td_reshape(builder, dx, in[TD_INTEGER_X]->shape);
    gradients[TD_INTEGER_W] = TD_OP_WITH(builder, "Gemm", TD_ATTRS(TD_INT("transA", 1)), x, given);
}

static void convolve_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                              td_value **gradients) {
    const td_integer_product product = td_integer_product_of(node);
    td_value *const *in = product.inputs;
    const td_attr *attrs =
        td_window_attrs(builder, &product.window, TD_ATTRS(TD_INT("group", product.groups)));
    td_value *x = centered(builder, in[TD_INTEGER_X], in[TD_INTEGER_X_ZERO], 0);
    td_value *w = centered(builder, in[TD_INTEGER_W], in[TD_INTEGER_W_ZERO], 0);
    gradients[TD_INTEGER_X] = TD_OP_WITH(builder, "ConvolveTransposed", attrs, dy[0], w);
    gradients[TD_INTEGER_W] = TD_OP_WITH(builder, "ConvolveFilterGradient", attrs, x, dy[0]);
}

// clang-format off
#define EXTRA (TD_OPTIONAL | TD_NO_GRADIENT)
#define OPERANDS                                                                                   \
    .inputs = {{"X", TD_BYTES}, {"W", TD_BYTES}, {"x_zero", TD_BYTES, EXTRA},                      \
               {"w_zero", TD_BYTES, EXTRA}, {"bias", TD_ONLY(TD_INT32), EXTRA},                    \
               {"x_scale", TD_ONLY(TD_FLOAT32), EXTRA}, {"scale", TD_ONLY(TD_FLOAT32), EXTRA},     \
               {"shift", TD_ONLY(TD_FLOAT32), EXTRA},                                              \
               {"residual", TD_BYTES | TD_ONLY(TD_FLOAT32), EXTRA}},                               \
    .outputs = {{"Y"}}, .flags = TD_OP_INTERNAL, .shape = product_shape
/* A grid is the list of its four fields. */
#define SHARED_ATTRS                                                                               \
    {TD_REQUIRED_ATTR("shape", TD_ATTR_INTS)}, {TD_REQUIRED_ATTR("to", TD_ATTR_INT)},              \
    {TD_OPTIONAL_ATTR("rounding", TD_ATTR_FLOATS)},                                                \
    {TD_OPTIONAL_ATTR("rounded_scale", TD_ATTR_FLOAT)},                                            \
    {TD_OPTIONAL_ATTR("residual_grid", TD_ATTR_FLOATS)},                                           \
    {TD_OPTIONAL_ATTR("output_grid", TD_ATTR_FLOATS)}, TD_ACTIVATION_ATTRS
// clang-format on

static const td_op ops[] = {
    {"IntegerProduct", OPERANDS, .attrs = {SHARED_ATTRS, {TD_INT("columns_first", 0)}},
     .gradient = product_gradient},
    {"IntegerConvolve", OPERANDS, .attrs = {SHARED_ATTRS, TD_WINDOW_ATTRS, {TD_INT("group", 1)}},
     .gradient = convolve_gradient},
};
TD_REGISTER_OPS(ops);
