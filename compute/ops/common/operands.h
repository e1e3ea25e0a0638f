/* Reading axes and sizing inputs in an expansion. Like all that takes a builder, these functions
 * fail by not returning. */
#pragma once

#include "compute/graph/builder/builder.h"

#define TD_BUILD_REFUSE(builder, ...) td_build_fail(builder, TD_INVALID_ARGUMENT, __VA_ARGS__)
#define TD_BUILD_REFUSE_SIZES(builder, at_fault, ...)                                              \
    td_build_abort(builder, TD_FAIL_SIZES((builder)->error, at_fault, __VA_ARGS__))

typedef struct {
    int count;
    int items[TD_MAX_RANK]; /* distinct, each in [0, rank), in the order given */
    td_set set;
} td_axis_list;

/* These turn axes in [-rank, rank) into axes in [0, rank). The second refuses a repeated one. */
int td_build_axis(td_builder *builder, int64_t axis, int rank);
td_axis_list td_build_axes(td_builder *builder, td_ints axes, int rank);

/* For an op to which neither the order of its axes nor a repeated one means anything. */
td_set td_build_axis_set(td_builder *builder, td_ints axes, int rank);

/* Axes 0 to `count` - 1. */
td_axis_list td_first_axes(int count);

/* Whether it is a list, a scalar, or a list with further axes of size 1, as exporters may write. */
bool td_is_list(const td_shape *shape);

/* How many elements the input at `position` has, which must be such a list. */
size_t td_list_length(td_builder *builder, const td_node *node, int position);

/* The integers of such an input, in a sizing slot. An absent input has none. They last as long as
 * the graph. */
td_ints td_sizing_ints(td_builder *builder, const td_node *node, int position);

/* The input at `position` as a scalar; it must have one element. NULL if it is absent. */
td_value *td_scalar_input(td_builder *builder, const td_node *node, int position);

/* `shape`, once td_shape_check has passed it. */
td_shape td_checked_shape(td_builder *builder, td_shape shape);

/* The checked shape with these sizes. */
td_shape td_shape_from(td_builder *builder, td_ints sizes);

/* The int64 list 0, 1, ..., count - 1. */
td_value *td_arange(td_builder *builder, int64_t count);

/* Refuses parts that are negative, or that do not add up to `size`. */
TD_MUST_USE td_status td_check_parts(td_ints parts, int64_t size, td_error *error);

/* Sets `*dtype` if the attribute `dtype` is present, to the type that it names by ONNX's number. */
TD_MUST_USE td_status td_attr_dtype_if_given(const td_attr *attrs, td_dtype *dtype,
                                             td_error *error);
