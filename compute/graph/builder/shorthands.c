/* The few ops that nearly every rule emits, and the ways into and out of a FromRows node. */
#include "compute/graph/builder/driver.h"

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

td_value *td_as_row_sparse(td_builder *builder, const td_node *from_rows) {
    td_value *parts[2] = {from_rows->inputs[0], from_rows->inputs[1]};
    td_dtype dtype = from_rows->outputs[0]->dtype;
    if (td_attr_int(from_rows->attrs, "is_sum")) {
        td_value *wide = td_cast(builder, parts[1], dtype == TD_FLOAT64 ? dtype : TD_FLOAT32);
        td_emit_many(builder, "MergeRows", NULL, TD_VALUES(parts[0], wide), parts, 2);
        parts[1] = td_cast(builder, parts[1], dtype);
    }
    const td_attr *attrs = TD_ATTRS(TD_INT("height", td_attr_int(from_rows->attrs, "height")));
    return td_emit(builder, "AsRowSparse", attrs, parts, 2);
}

/* A row-sparse tensor becomes two constants, its row ids and its values, under a FromRows node. */
static td_value *constant(td_builder *builder, td_tensor *tensor, bool traced) {
    td_tensor *dense = NULL;
    if (tensor->kind == TD_ROW_SPARSE)
        td_build_check(builder, td_tensor_view(builder->job, tensor, &tensor->shape, &dense));
    td_value *value = td_constant_taken(builder, dense ? dense : td_tensor_retain(tensor));
    value->traced = traced;
    return dense ? td_from_rows(builder, td_constant(builder, tensor->rows), value, tensor->height)
                 : value;
}

td_value *td_constant(td_builder *builder, td_tensor *tensor) {
    return constant(builder, tensor, false);
}

td_value *td_traced(td_builder *builder, td_tensor *tensor) {
    return constant(builder, tensor, true);
}
