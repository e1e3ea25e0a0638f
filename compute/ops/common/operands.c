#include "compute/ops/common/operands.h"

#include <inttypes.h>

int td_build_axis(td_builder *builder, int64_t axis, int rank) {
    int resolved = 0;
    td_build_check(builder, td_axis_resolve(axis, rank, &resolved, builder->error));
    return resolved;
}

td_axis_list td_build_axes(td_builder *builder, td_ints axes, int rank) {
    td_axis_list list = {0};
    for (size_t i = 0; i < axes.count; i++) {
        int axis = td_build_axis(builder, axes.items[i], rank);
        if (list.set & TD_ONLY(axis))
            TD_BUILD_REFUSE(builder, "axis %d is repeated", axis);
        list.set |= TD_ONLY(axis);
        list.items[list.count++] = axis;
    }
    return list;
}

td_set td_build_axis_set(td_builder *builder, td_ints axes, int rank) {
    td_set set = 0;
    for (size_t i = 0; i < axes.count; i++)
        set |= TD_ONLY(td_build_axis(builder, axes.items[i], rank));
    return set;
}

td_axis_list td_first_axes(int count) {
    td_axis_list list = {.count = count, .set = TD_ONLY(count) - 1};
    for (int axis = 0; axis < count; axis++)
        list.items[axis] = axis;
    return list;
}

bool td_is_list(const td_shape *shape) {
    int long_axes = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        long_axes += shape->sizes[axis] != 1;
    return long_axes <= 1;
}

size_t td_list_length(td_builder *builder, const td_node *node, int position) {
    const td_shape *shape = &node->inputs[position]->shape;
    if (!td_is_list(shape))
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(td_shape_sum(shape)),
                              "%s has shape %s, but must be a list",
                              node->op->inputs[position].name, td_shape_text(shape).text);
    return (size_t)td_shape_count(shape);
}

td_ints td_sizing_ints(td_builder *builder, const td_node *node, int position) {
    const td_value *value = node->inputs[position];
    if (!value)
        return (td_ints){0};
    size_t count = td_list_length(builder, node, position);
    if (value->dtype == TD_INT64)
        return (td_ints){value->constant->data, count};
    int64_t *items = td_build_alloc(builder, count, sizeof *items);
    td_convert(items, TD_INT64, value->constant->data, value->dtype, count);
    return (td_ints){items, count};
}

td_value *td_scalar_input(td_builder *builder, const td_node *node, int position) {
    td_value *value = node->inputs[position];
    if (!value)
        return NULL;
    if (td_shape_count(&value->shape) != 1)
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(td_shape_sum(&value->shape)),
                              "%s has shape %s, but must have one element",
                              td_input_slot(node, (size_t)position)->name,
                              td_shape_text(&value->shape).text);
    return td_reshape(builder, value, (td_shape){0});
}

td_shape td_checked_shape(td_builder *builder, td_shape shape) {
    td_build_check(builder, td_shape_check(&shape, builder->error));
    return shape;
}

td_shape td_shape_from(td_builder *builder, td_ints sizes) {
    td_shape shape = {0};
    for (size_t i = 0; i < sizes.count; i++)
        td_build_check(builder, td_shape_append(&shape, sizes.items[i], builder->error));
    return td_checked_shape(builder, shape);
}

td_value *td_arange(td_builder *builder, int64_t count) {
    return TD_OP(builder, "Range", td_scalar(builder, TD_INT64, 0),
                 td_scalar(builder, TD_INT64, (double)count), td_scalar(builder, TD_INT64, 1));
}

td_status td_check_parts(td_ints parts, int64_t size, td_error *error) {
    int64_t total = 0;
    for (size_t i = 0; i < parts.count; i++)
        if (parts.items[i] < 0 || __builtin_add_overflow(total, parts.items[i], &total))
            return TD_FAIL_SIZES(error, TD_SIZES(parts.items[i]),
                                 "a part cannot have size %" PRId64, parts.items[i]);
    if (total != size)
        return TD_FAIL_SIZES(error, TD_SIZES(total, size),
                             "the parts add up to %" PRId64 ", but the size is %" PRId64, total,
                             size);
    return TD_OK;
}

td_status td_attr_dtype_if_given(const td_attr *attrs, td_dtype *dtype, td_error *error) {
    const td_attr *named = td_attr_get(attrs, "dtype");
    if (!named)
        return TD_OK;
    *dtype = td_dtype_from_onnx(named->integer);
    if (!td_dtype_in(*dtype, TD_ALL_DTYPES))
        return TD_FAIL(error, TD_UNSUPPORTED, "dtype %" PRId64 " is not a supported ONNX type",
                       named->integer);
    return TD_OK;
}
