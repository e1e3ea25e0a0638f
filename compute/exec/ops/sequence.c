/* ONNX's sequence ops, on arrays. An array shares its items with the arrays made from it. */
#include "compute/core/array.h"
#include "compute/exec/eager.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/shape/index.h"
#include "compute/ops/shape/strided.h"

#include <inttypes.h>

static td_status give_array(td_call *call, td_dtype dtype, td_tensor *const *items, size_t count) {
    td_tensor *array = NULL;
    TD_TRY(td_tensor_array(call->job, dtype, items, count, &array));
    td_give_output(call, 0, array);
    return TD_OK;
}

static td_tensor **new_items(td_call *call, size_t count) {
    return (td_tensor **)td_alloc_zeroed(call->job->account, count, sizeof(td_tensor *),
                                         call->error);
}

/* Reads the input at `input`, which may count from the end, as a place up to `last`. */
static td_status read_position(td_call *call, size_t input, int64_t last, int64_t *position) {
    int64_t length = (int64_t)td_input(call, 0)->item_count, given = last;
    const td_tensor *tensor = td_input(call, input);
    if (tensor && td_tensor_count(tensor) != 1)
        return TD_REFUSE_SIZES(call, TD_SIZES(td_shape_sum(&tensor->shape)),
                               "position has shape %s, but must have one element",
                               td_shape_text(&tensor->shape).text);
    if (tensor)
        given = td_tensor_int(tensor, 0);
    if (given < -length || given > last)
        return td_refuse_index(call->error, given, length);
    *position = given < 0 ? given + length : given;
    return TD_OK;
}

/* Gives the first input with `inserted` before `position`, or if that is NULL, without the item. */
static td_status give_inserted_or_erased(td_call *call, size_t position, td_tensor *inserted) {
    const td_tensor *array = td_input(call, 0);
    td_tensor **items = new_items(call, array->item_count + 1);
    if (!items)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (size_t i = 0; i <= array->item_count; i++) {
        if (i == position && inserted)
            items[count++] = inserted;
        if (i < array->item_count && (i != position || inserted))
            items[count++] = array->items[i];
    }
    td_status status = give_array(call, inserted ? inserted->dtype : array->dtype, items, count);
    td_free((void *)items);
    return status;
}

static td_status run_empty(td_call *call) {
    td_dtype dtype = TD_FLOAT32;
    TD_TRY(td_attr_dtype_if_given(call->attrs, &dtype, call->error));
    return give_array(call, dtype, NULL, 0);
}

static td_status run_construct(td_call *call) {
    return give_array(call, td_input(call, 0)->dtype, call->inputs, call->input_count);
}

static td_status run_insert(td_call *call) {
    const td_tensor *array = td_input(call, 0);
    td_tensor *item = call->inputs[1];
    if (array->dtype != TD_NO_DTYPE && item->dtype != array->dtype)
        return TD_FAIL(call->error, TD_INVALID_TYPE, "tensor is %s, but the sequence holds %s",
                       td_dtype_name(item->dtype), td_dtype_name(array->dtype));
    int64_t position = 0;
    TD_TRY(read_position(call, 2, (int64_t)array->item_count, &position));
    bool is_last = (size_t)position == array->item_count;
    if (position > 0 && !is_last)
        return give_inserted_or_erased(call, (size_t)position, item);
    return td_array_extend(call->job, array, is_last ? TD_AT_BACK : TD_AT_FRONT, item,
                           &call->outputs[0]);
}

static td_status run_erase(td_call *call) {
    int64_t position = 0;
    TD_TRY(read_position(call, 1, (int64_t)td_input(call, 0)->item_count - 1, &position));
    return give_inserted_or_erased(call, (size_t)position, NULL);
}

static td_status run_at(td_call *call) {
    const td_tensor *array = td_input(call, 0);
    int64_t position = 0;
    TD_TRY(read_position(call, 1, (int64_t)array->item_count - 1, &position));
    td_give_output(call, 0, td_tensor_retain(array->items[position]));
    return TD_OK;
}

static td_status run_length(td_call *call) {
    int64_t length = (int64_t)td_input(call, 0)->item_count;
    td_tensor *result = NULL;
    TD_TRY(td_tensor_from_data(call->job, TD_INT64, &(td_shape){0}, &length, &result));
    td_give_output(call, 0, result);
    return TD_OK;
}

/* The part of `x` in [start, start + size) on an axis, which it lacks unless `keeps_axis`. */
static td_status slice_axis(td_job *job, td_tensor *x, int axis, int64_t start, int64_t size,
                            bool keeps_axis, td_tensor **part) {
    td_walk whole = td_walk_whole(&x->shape);
    td_shape shape = {0};
    int64_t strides[TD_MAX_RANK];
    for (int other = 0; other < x->shape.rank; other++)
        if (other != axis || keeps_axis) {
            strides[shape.rank] = whole.strides[other];
            shape.sizes[shape.rank++] = other == axis ? size : x->shape.sizes[other];
        }
    TD_TRY(td_job_poll(job));
    return td_op_run(job, "StridedRead",
                     TD_ATTRS(TD_INTS("shape", shape.sizes, shape.rank),
                              TD_INTS("strides", strides, shape.rank),
                              TD_INT("offset", start * whole.strides[axis])),
                     &x, 1, part);
}

/* Cuts parts of the listed sizes, or if there is no list, of size `step`. */
static td_status give_parts(td_call *call, int axis, td_ints parts, int64_t step) {
    td_tensor *x = call->inputs[0];
    /* PyTorch's unbind was exported with a `split` of 1, which the standard says keeps the axis. */
    bool keeps_axis = step != 1 || td_attr_int(call->attrs, "keepdims");
    td_tensor **items = new_items(call, parts.count);
    if (!items)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = TD_OK;
    int64_t start = 0;
    for (size_t i = 0; i < parts.count && status == TD_OK; i++) {
        int64_t size = parts.items ? parts.items[i] : TD_MIN(step, x->shape.sizes[axis] - start);
        status = slice_axis(call->job, x, axis, start, size, keeps_axis, &items[i]);
        start += size;
    }
    if (status == TD_OK)
        status = give_array(call, x->dtype, items, parts.count);
    td_tensors_release(items, parts.count);
    td_free((void *)items);
    return status;
}

static td_status run_split(td_call *call) {
    const td_tensor *x = td_input(call, 0), *split = td_input(call, 1);
    int axis = 0;
    TD_TRY(td_axis_resolve(td_attr_int(call->attrs, "axis"), x->shape.rank, &axis, call->error));
    int64_t size = x->shape.sizes[axis];
    if (!split || split->shape.rank == 0) {
        int64_t step = split ? td_tensor_int(split, 0) : 1;
        if (step <= 0)
            return TD_REFUSE_SIZES(call, TD_SIZES(step), "a part cannot have size %" PRId64, step);
        size_t count = (size_t)(size / step) + (size % step != 0);
        return give_parts(call, axis, (td_ints){NULL, count}, step);
    }
    if (split->shape.rank > 1)
        return TD_REFUSE(call, "split has rank %d, but must be a list", split->shape.rank);
    size_t count = (size_t)td_tensor_count(split);
    int64_t *parts = td_alloc_zeroed(call->job->account, count, sizeof *parts, call->error);
    if (!parts)
        return TD_RESOURCE_EXHAUSTED;
    td_convert(parts, TD_INT64, split->data, split->dtype, count);
    td_status status = td_check_parts((td_ints){parts, count}, size, call->error);
    if (status == TD_OK)
        status = give_parts(call, axis, (td_ints){parts, count}, 0);
    td_free(parts);
    return status;
}

static td_status with_new_axis(td_call *call, const td_tensor *item, td_tensor **view) {
    td_shape shape = item->shape;
    int axis = 0;
    TD_TRY(td_shape_append(&shape, 1, call->error));
    TD_TRY(td_axis_resolve(td_attr_int(call->attrs, "axis"), shape.rank, &axis, call->error));
    for (int other = axis; other < shape.rank; other++)
        shape.sizes[other] = other == axis ? 1 : item->shape.sizes[other - 1];
    return td_tensor_view(call->job, item, &shape, view);
}

static td_status run_concat(td_call *call) {
    const td_tensor *array = td_input(call, 0);
    size_t count = array->item_count;
    size_t view_count = td_attr_int(call->attrs, "new_axis") ? count : 0;
    if (count == 0)
        return TD_REFUSE(call, "the sequence is empty");
    td_tensor **views = new_items(call, view_count), *result = NULL;
    if (!views)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = TD_OK;
    for (size_t i = 0; i < view_count && status == TD_OK; i++)
        status = with_new_axis(call, array->items[i], &views[i]);
    if (status == TD_OK)
        status = td_op_run(call->job, "Concat",
                           TD_ATTRS(TD_INT("axis", td_attr_int(call->attrs, "axis"))),
                           view_count ? views : array->items, count, &result);
    td_give_output(call, 0, result);
    td_tensors_release(views, view_count);
    td_free((void *)views);
    return status;
}

#define SEQUENCE "input_sequence", .kinds = TD_ONLY(TD_ARRAY)
#define NEW_SEQUENCE "output_sequence", .kinds = TD_ONLY(TD_ARRAY)

static const td_op ops[] = {
    {"SequenceEmpty", .outputs = {{"output", .kinds = TD_ONLY(TD_ARRAY)}},
     .attrs = {{TD_OPTIONAL_ATTR("dtype", TD_ATTR_INT)}}, .run = run_empty},
    {"SequenceConstruct", .inputs = {{"inputs", 0, TD_VARIADIC | TD_SAME_DTYPE, TD_ONLY(TD_DENSE)}},
     .outputs = {{NEW_SEQUENCE}}, .run = run_construct},
    {"SequenceInsert",
     .inputs = {{SEQUENCE},
                {"tensor", .kinds = TD_ONLY(TD_DENSE)},
                {"position", TD_INDICES, TD_OPTIONAL | TD_SIZING}},
     .outputs = {{NEW_SEQUENCE}}, .run = run_insert},
    {"SequenceErase", .inputs = {{SEQUENCE}, {"position", TD_INDICES, TD_OPTIONAL | TD_SIZING}},
     .outputs = {{NEW_SEQUENCE}}, .run = run_erase},
    {"SequenceAt", .inputs = {{SEQUENCE}, {"position", TD_INDICES, TD_SIZING}},
     .outputs = {{"tensor"}}, .run = run_at},
    {"SequenceLength", .inputs = {{SEQUENCE, .flags = TD_NO_GRADIENT}}, .outputs = {{"length"}},
     .run = run_length},
    {"SplitToSequence", .inputs = {{"input"}, {"split", TD_INDICES, TD_OPTIONAL | TD_SIZING}},
     .outputs = {{NEW_SEQUENCE}},
     .attrs = {{TD_INT("axis", 0)}, {TD_INT("keepdims", 1), .range = TD_FLAG}}, .run = run_split},
    {"ConcatFromSequence", .inputs = {{SEQUENCE}}, .outputs = {{"concat_result"}},
     .attrs = {{TD_REQUIRED_ATTR("axis", TD_ATTR_INT)}, {TD_INT("new_axis", 0), .range = TD_FLAG}},
     .run = run_concat},
};
TD_REGISTER_OPS(ops);
