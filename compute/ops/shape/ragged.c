/* Ops over the segments of a ragged tensor's innermost level. Two internal ops read and attach
 * offsets, and the rest is dense indexing:
 *
 *   Segments(X)                   its elements, dense; the offsets, int64[segments + 1]; and each
 *                                 row's segment, int64[rows]
 *   WithLevels(Y, like; dropped)  Y with the offsets of `like`, less the innermost if `dropped`
 */
#include "compute/core/call.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/shape/index.h"

#include <math.h>

typedef struct {
    int64_t count;
    td_value *of_rows;          /* int64[rows] */
    td_value *starts, *lengths; /* int64[count, 1] */
    td_value *rows;             /* the elements, as a matrix */
    td_shape per_segment;       /* that of a matrix with a row for each segment */
} segments;

static segments segments_of(td_builder *builder, td_value *x) {
    td_value *found[3];
    td_emit_many(builder, "Segments", NULL, &x, 1, found, 3);
    int64_t count = found[1]->shape.sizes[0] - 1;
    int64_t width = td_shape_product(&x->shape, 1, x->shape.rank);
    td_value *offsets = td_reshape(builder, found[1], TD_SHAPE(count + 1, 1));
    td_value *starts = td_slice(builder, offsets, 0, 0, count);
    return (segments){count,
                      found[2],
                      starts,
                      TD_OP(builder, "Sub", td_slice(builder, offsets, 0, 1, count + 1), starts),
                      td_reshape(builder, found[0], TD_SHAPE(x->shape.sizes[0], width)),
                      td_checked_shape(builder, TD_SHAPE(count, width))};
}

/* Gives `y` that shape and the offsets of `x`. If `x` is a constant, the op is being run, and its
 * own definition (`offsets` or TD_KEEPS_ROWS) passes the offsets on instead. */
static td_value *with_levels(td_builder *builder, td_value *y, td_shape shape, td_value *x,
                             int dropped) {
    y = td_reshape(builder, y, shape);
    if (x->constant || x->levels == dropped)
        return y;
    return TD_OP_WITH(builder, "WithLevels", TD_ATTRS(TD_INT("dropped", dropped)), y, x);
}

static td_value *widened(td_builder *builder, td_value *x) {
    return td_dtype_in(x->dtype, TD_HALVES) ? td_cast(builder, x, TD_FLOAT32) : x;
}

static td_value *reduced(td_builder *builder, const segments *all, td_value *rows,
                         const char *reduction, double start) {
    return td_scatter_rows(builder, td_filled(builder, rows->dtype, all->per_segment, start),
                           all->of_rows, rows, reduction);
}

/* The rows at `places`, int64[count, n], as [count, n, width]. A place outside the tensor, which
 * the caller must mask, gives any row. */
static td_value *rows_at(td_builder *builder, const segments *all, td_value *places) {
    const int64_t *sizes = all->rows->shape.sizes;
    if (sizes[0] == 0)
        return td_filled(builder, all->rows->dtype,
                         TD_SHAPE(all->count, places->shape.sizes[1], sizes[1]), 0);
    return TD_OP(builder, "Gather", all->rows,
                 TD_OP(builder, "Min", places, TD_INT_LIST(builder, sizes[0] - 1)));
}

static td_value *pooled(td_builder *builder, const segments *all, const td_attr *attrs) {
    td_value *one = TD_INT_LIST(builder, 1), *picked = NULL;
    if (td_attr_is(attrs, "mode", "sum"))
        return reduced(builder, all, all->rows, "add", 0);
    if (td_attr_is(attrs, "mode", "mean")) {
        td_value *sums = reduced(builder, all, widened(builder, all->rows), "add", 0);
        td_value *counts = td_cast(builder, TD_OP(builder, "Max", all->lengths, one), sums->dtype);
        return td_cast(builder, TD_OP(builder, "Div", sums, counts), all->rows->dtype);
    }
    if (td_attr_is(attrs, "mode", "max")) {
        picked = reduced(builder, all, all->rows, "max", -INFINITY);
    } else {
        td_value *places = all->starts;
        if (td_attr_is(attrs, "mode", "last"))
            places = TD_OP(builder, "Add", places, TD_OP(builder, "Sub", all->lengths, one));
        picked = td_reshape(builder, rows_at(builder, all, places), all->per_segment);
    }
    return TD_OP(builder, "Where", TD_OP(builder, "Less", all->lengths, one),
                 td_scalar(builder, picked->dtype, 0), picked);
}

/* A segment without rows gives zeros. */
static void expand_pool(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    segments all = segments_of(builder, x);
    td_shape shape = x->shape;
    shape.sizes[0] = all.count;
    outputs[0] = with_levels(builder, pooled(builder, &all, node->attrs), shape, x, 1);
}

/* For each row, the reduction of `rows` over its segment. */
static td_value *reduced_per_row(td_builder *builder, const segments *all, td_value *rows,
                                 const char *reduction, double start) {
    return TD_OP(builder, "Gather", reduced(builder, all, rows, reduction, start), all->of_rows);
}

/* Down each column of each segment. */
static void expand_softmax(td_builder *builder, const td_node *node, td_value **outputs) {
    segments all = segments_of(builder, node->inputs[0]);
    td_value *x = widened(builder, all.rows);
    td_value *largest =
        reduced_per_row(builder, &all, TD_OP(builder, "StopGradient", x), "max", -INFINITY);
    td_value *weights = TD_OP(builder, "Exp", TD_OP(builder, "Sub", x, largest));
    td_value *y = TD_OP(builder, "Div", weights, reduced_per_row(builder, &all, weights, "add", 0));
    outputs[0] = with_levels(builder, td_cast(builder, y, all.rows->dtype), node->inputs[0]->shape,
                             node->inputs[0], 0);
}

static void pad_to(td_builder *builder, const td_node *node, int64_t length, td_value **outputs) {
    td_value *x = node->inputs[0], *fill = td_scalar_input(builder, node, 1);
    segments all = segments_of(builder, x);
    td_shape shape = TD_SHAPE(all.count, length);
    for (int axis = 1; axis < x->shape.rank; axis++)
        td_build_check(builder, td_shape_append(&shape, x->shape.sizes[axis], builder->error));
    shape = td_checked_shape(builder, shape);

    td_value *steps = td_arange(builder, length);
    td_value *inside = td_reshape(builder, TD_OP(builder, "Less", steps, all.lengths),
                                  TD_SHAPE(all.count, length, 1));
    td_value *padded = TD_OP(builder, "Where", inside,
                             rows_at(builder, &all, TD_OP(builder, "Add", all.starts, steps)),
                             fill ? fill : td_scalar(builder, x->dtype, 0));
    outputs[0] = with_levels(builder, padded, shape, x, 1);
    outputs[1] =
        td_reshape(builder, TD_OP(builder, "Min", all.lengths, TD_INT_LIST(builder, length)),
                   TD_SHAPE(all.count));
}

/* With `length`, longer segments are cut and the shape is known ahead of the run. */
static void expand_pad(td_builder *builder, const td_node *node, td_value **outputs) {
    if (td_attr_get(node->attrs, "length"))
        pad_to(builder, node, td_attr_int(node->attrs, "length"), outputs);
    else
        td_emit_many(builder, "RaggedPadToLongest", NULL, node->inputs, 2, outputs, 2);
}

static void expand_pad_to_longest(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_tensor *x = node->inputs[0]->constant;
    td_ints offsets = td_tensor_offsets(x, x->levels - 1);
    int64_t longest = 0;
    for (size_t i = 1; i < offsets.count; i++)
        longest = TD_MAX(longest, offsets.items[i] - offsets.items[i - 1]);
    pad_to(builder, node, longest, outputs);
}

static td_status segments_shape(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    td_set_output(call, 1, TD_INT64, &TD_SHAPE((int64_t)td_tensor_offsets(x, x->levels - 1).count));
    td_set_output(call, 2, TD_INT64, &TD_SHAPE(x->shape.sizes[0]));
    return td_shape_like_input(call);
}

static td_status with_levels_shape(td_call *call) {
    int levels = 0;
    TD_TRY(td_shape_like_input(call));
    if (!call->building)
        return TD_OK;
    TD_TRY(td_get_levels(call, 1, &levels));
    return td_set_levels(call, 0, levels - (int)td_attr_int(call->attrs, "dropped"));
}

static void attach_levels(td_call *call) {
    const td_tensor *like = td_input(call, 1);
    td_tensor_share_offsets(td_output(call, 0), like,
                            like->levels - (int)td_attr_int(call->attrs, "dropped"));
}

static void keep_outer_levels(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    td_tensor_share_offsets(td_output(call, 0), x, x->levels - 1);
}

static void pass_gradient(td_builder *builder, const td_node *node,
                          td_value *const *output_gradients, td_value **input_gradients) {
    (void)builder;
    (void)node;
    input_gradients[0] = output_gradients[0];
}

#define RAGGED TD_ONLY(TD_RAGGED)
#define PAD_VALUE "pad_value", 0, TD_OPTIONAL | TD_SAME_DTYPE

static const td_op ops[] = {
    {"RaggedPool", .inputs = {{"X", TD_FLOATS, 0, RAGGED}}, .outputs = {{"Y"}},
     .attrs = {{TD_STRING("mode", "sum"), .choices = "sum|mean|max|first|last"}},
     .expand = expand_pool, .offsets = keep_outer_levels},
    {"RaggedSoftmax", .inputs = {{"X", TD_FLOATS, TD_KEEPS_ROWS, RAGGED}}, .outputs = {{"Y"}},
     .expand = expand_softmax},
    {"RaggedPad", .inputs = {{"X", 0, 0, RAGGED}, {PAD_VALUE}},
     .outputs = {{"Y"}, {"lengths", 0, TD_OPTIONAL}},
     .attrs = {{TD_OPTIONAL_ATTR("length", TD_ATTR_INT), TD_NOT_NEGATIVE}}, .expand = expand_pad,
     .offsets = keep_outer_levels},
    {"RaggedPadToLongest", .inputs = {{"X", 0, TD_SIZING, RAGGED}, {PAD_VALUE}},
     .outputs = {{"Y"}, {"lengths"}}, .flags = TD_OP_INTERNAL, .expand = expand_pad_to_longest,
     .offsets = keep_outer_levels},
    {"Segments", .inputs = {{"X", 0, 0, RAGGED}}, .outputs = {{"values"}, {"offsets"}, {"ids"}},
     .flags = TD_OP_INTERNAL, .shape = segments_shape, .gradient = pass_gradient},
    {"WithLevels", .inputs = {{"Y"}, {"like", 0, TD_NO_GRADIENT, RAGGED}}, .outputs = {{"output"}},
     .attrs = {{TD_INT("dropped", 0)}}, .offsets = attach_levels, .flags = TD_OP_INTERNAL,
     .shape = with_levels_shape, .gradient = pass_gradient},
};
TD_REGISTER_OPS(ops);
