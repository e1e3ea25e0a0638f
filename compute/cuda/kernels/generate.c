/* Range, and the two ops behind random numbers. */
#include "compute/cuda/kernels/kernel.h"

static td_status run_range(td_call *call) {
    const td_tensor *start = td_input(call, 0), *step = td_input(call, 2);
    td_range_work work = {.output = td_elements_of(td_output(call, 0)),
                          .count = td_tensor_count(td_output(call, 0)),
                          .real_start = td_tensor_double(start, 0),
                          .real_step = td_tensor_double(step, 0),
                          .start = (uint64_t)td_tensor_int(start, 0),
                          .step = (uint64_t)td_tensor_int(step, 0)};
    TD_LAUNCH(call, td_launch_range, &work);
    return TD_OK;
}

static td_status prepare_key(td_call *call, void *state) {
    int64_t *index = state;
    *index = td_attr_int(call->attrs, "index");
    return TD_OK;
}

static td_status run_key(td_call *call) {
    const int64_t *index = call->state;
    td_random_work work = {td_elements_of(td_output(call, 0)), td_input(call, 0)->data, *index};
    TD_LAUNCH(call, td_launch_key, &work);
    return TD_OK;
}

static td_status run_draw(td_call *call) {
    td_random_work work = {td_elements_of(td_output(call, 0)), td_input(call, 0)->data,
                           td_tensor_count(td_output(call, 0))};
    TD_LAUNCH(call, td_launch_draw, &work);
    return TD_OK;
}

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("Range", TD_SIGNED | TD_FLOATS, run_range),
    TD_CUDA_KERNEL("RandomKey", TD_ONLY(TD_INT64), run_key, TD_PREPARE(prepare_key, int64_t)),
    TD_CUDA_KERNEL("RandomDraw", TD_ONLY(TD_INT64), run_draw),
};
TD_REGISTER_CUDA_KERNELS(kernels);
