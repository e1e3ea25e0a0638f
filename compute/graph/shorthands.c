/* The few ops that nearly every rule emits. */
#include "compute/graph/builder.h"

static td_value *sizes_of(td_builder *builder, const td_shape *shape) {
    return td_int_list(builder, shape->sizes, (size_t)shape->rank);
}

td_value *td_reshape(td_builder *builder, td_value *x, td_shape shape) {
    x = td_value_current(x);
    if (x->sized && td_shape_equal(&x->shape, &shape))
        return x;
    const td_node *view = td_produced_by(x, "View");
    if (view && td_node_is_static(view))
        return td_reshape(builder, view->inputs[0], shape);
    return TD_OP_WITH(builder, "View", TD_ATTRS(TD_INTS("shape", shape.sizes, shape.rank)), x);
}

td_value *td_cast(td_builder *builder, td_value *x, td_dtype dtype) {
    if (x->sized && x->dtype == dtype)
        return x;
    return TD_OP_WITH(builder, "Cast", TD_ATTRS(TD_INT("to", td_dtype_to_onnx(dtype))), x);
}

td_value *td_transpose(td_builder *builder, td_value *x, const int64_t *permutation) {
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (permutation[axis] != axis)
            return TD_OP_WITH(builder, "Transpose",
                              TD_ATTRS(TD_INTS("perm", permutation, x->shape.rank)), x);
    return x;
}

td_value *td_broadcast_to(td_builder *builder, td_value *x, td_shape shape) {
    td_shape result;
    td_build_check(builder, td_shape_broadcast(&x->shape, &shape, &result, builder->error));
    if (x->sized && td_shape_count(&x->shape) == td_shape_count(&result))
        return td_reshape(builder, x, result);
    return TD_OP(builder, "Expand", x, sizes_of(builder, &shape));
}

td_value *td_sum_to(td_builder *builder, td_value *x, td_shape shape) {
    int64_t axes[TD_MAX_RANK];
    size_t count = 0;
    int added = x->shape.rank - shape.rank;
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (x->shape.sizes[axis] != 1 && (axis < added || shape.sizes[axis - added] == 1))
            axes[count++] = axis;
    if (count > 0)
        x = TD_OP(builder, "ReduceSum", x, td_int_list(builder, axes, count));
    return td_reshape(builder, x, shape);
}

td_value *td_slice(td_builder *builder, td_value *x, int axis, int64_t start, int64_t end) {
    int resolved = 0;
    if (x->sized) {
        td_build_check(builder, td_axis_resolve(axis, x->shape.rank, &resolved, builder->error));
        if (start == 0 && end >= x->shape.sizes[resolved])
            return x;
    }
    return TD_OP(builder, "Slice", x, TD_INT_LIST(builder, start), TD_INT_LIST(builder, end),
                 TD_INT_LIST(builder, axis));
}

td_value *td_filled(td_builder *builder, td_dtype dtype, td_shape shape, double value) {
    return td_broadcast_to(builder, td_scalar(builder, dtype, value), shape);
}

td_value *td_from_rows(td_builder *builder, td_value *rows, td_value *values, int64_t height) {
    return TD_OP_WITH(builder, "FromRows", TD_ATTRS(TD_INT("height", height)), rows, values);
}
