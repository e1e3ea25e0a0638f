/* Kernels of the ops in compute/ops/shape/strided.h. */
#include "compute/core/kernel.h"
#include "compute/cpu/kernels/shape/strided_copy.h"

#include <string.h>

typedef td_status copy_function(td_job *job, void *to, const void *from, size_t element,
                                td_strided copy);

static td_status copy_one_by_one(td_job *job, void *to, const void *from, size_t element,
                                 td_strided copy) {
    int64_t count = td_shape_count(&copy.shape);
    for (int64_t i = 0; i < count; i++) {
        if (i % 16384 == 16383)
            TD_TRY(td_job_poll(job));
        int64_t source = copy.from.offset, target = copy.to.offset, rest = i;
        for (int axis = copy.shape.rank - 1; axis >= 0; rest /= copy.shape.sizes[axis--]) {
            source += rest % copy.shape.sizes[axis] * copy.from.strides[axis];
            target += rest % copy.shape.sizes[axis] * copy.to.strides[axis];
        }
        memcpy((char *)to + ((size_t)target * element),
               (const char *)from + ((size_t)source * element), element);
    }
    return TD_OK;
}

static td_status prepare_move(td_call *call, void *memory) {
    td_strided *state = memory;
    *state = td_strided_of(call);
    return TD_OK;
}

static td_status move_with(td_call *call, copy_function *copy) {
    const td_strided *state = call->state;
    td_tensor *y = td_output(call, 0);
    return copy(call->job, y->data, td_input(call, 0)->data, td_dtype_size(y->dtype), *state);
}

static td_status write_with(td_call *call, copy_function *copy) {
    td_tensor *y = td_output(call, 0);
    const td_tensor *fill = td_input(call, 1);
    TD_TRY(td_fill(call->job, y->data, fill ? fill->data : NULL, td_dtype_size(y->dtype),
                   td_tensor_count(y)));
    return move_with(call, copy);
}

static td_status prepare_concat(td_call *call, void *memory) {
    int *axis = memory;
    return td_axis_resolve(td_attr_int(call->attrs, "axis"), td_output(call, 0)->shape.rank, axis,
                           call->error);
}

static td_status concat_with(td_call *call, copy_function *copy) {
    const int *axis = call->state;
    td_tensor *y = td_output(call, 0);
    int64_t start = 0, unpolled = 0;
    for (size_t i = 0; i < call->input_count; i++) {
        const td_tensor *part = td_input(call, i);
        TD_TRY(copy(call->job, y->data, part->data, td_dtype_size(y->dtype),
                    td_strided_of_part(call, i, *axis, &start)));
        unpolled += td_tensor_count(part) + 64;
        if (unpolled > 1 << 18) {
            TD_TRY(td_job_poll(call->job));
            unpolled = 0;
        }
    }
    return TD_OK;
}

static td_status run_move(td_call *call) {
    return move_with(call, td_copy_strided);
}

static td_status run_move_reference(td_call *call) {
    return move_with(call, copy_one_by_one);
}

static td_status run_write(td_call *call) {
    return write_with(call, td_copy_strided);
}

static td_status run_write_reference(td_call *call) {
    return write_with(call, copy_one_by_one);
}

static td_status run_concat(td_call *call) {
    return concat_with(call, td_copy_strided);
}

static td_status run_concat_reference(td_call *call) {
    return concat_with(call, copy_one_by_one);
}

#define PREPARE_MOVE TD_PREPARE(prepare_move, td_strided)

static const td_kernel kernels[] = {
    {"Transpose", TD_ALL_DTYPES, run_move, PREPARE_MOVE},
    {"Transpose", TD_ALL_DTYPES, run_move_reference, TD_REFERENCE, PREPARE_MOVE},
    {"Expand", TD_ALL_DTYPES, run_move, PREPARE_MOVE},
    {"Expand", TD_ALL_DTYPES, run_move_reference, TD_REFERENCE, PREPARE_MOVE},
    {"StridedRead", TD_ALL_DTYPES, run_move, PREPARE_MOVE},
    {"StridedRead", TD_ALL_DTYPES, run_move_reference, TD_REFERENCE, PREPARE_MOVE},
    {"StridedWrite", TD_ALL_DTYPES, run_write, PREPARE_MOVE},
    {"StridedWrite", TD_ALL_DTYPES, run_write_reference, TD_REFERENCE, PREPARE_MOVE},
    {"Concat", TD_ALL_DTYPES, run_concat, TD_PREPARE(prepare_concat, int)},
    {"Concat", TD_ALL_DTYPES, run_concat_reference, TD_REFERENCE, TD_PREPARE(prepare_concat, int)},
};
TD_REGISTER_KERNELS(kernels);
