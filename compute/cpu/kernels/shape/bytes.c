/* Kernels that copy runs of bytes, whatever their dtype. */
#include "compute/core/kernel.h"

static td_status run_bit_cast(td_call *call) {
    td_tensor *y = td_output(call, 0);
    const void *x = td_input(call, 0)->data;
    if (y->dtype != TD_BOOL)
        return td_parallel_copy(call->job, y->data, x, td_tensor_bytes(y));
    td_convert(y->data, TD_BOOL, x, TD_UINT8, td_tensor_bytes(y));
    return TD_OK;
}

static td_status run_unstack(td_call *call) {
    const char *x = td_input(call, 0)->data;
    size_t bytes = td_tensor_bytes(td_input(call, 0)) / call->output_count;
    for (size_t i = 0; i < call->output_count; i++)
        if (td_output(call, i))
            TD_TRY(td_parallel_copy(call->job, td_output(call, i)->data, x + (i * bytes), bytes));
    return TD_OK;
}

static const td_kernel kernels[] = {
    {"BitCast", TD_STORED_DTYPES, run_bit_cast},
    {"Unstack", TD_ALL_DTYPES, run_unstack},
};
TD_REGISTER_KERNELS(kernels);
