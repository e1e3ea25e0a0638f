/* The kernel of Range. */
#include "compute/core/kernel.h"

typedef struct {
    const td_tensor *start, *delta;
    td_tensor *output;
} range;

static void fill_range(void *context, int64_t first, int64_t end, void *scratch) {
    const range *task = context;
    td_dtype dtype = task->output->dtype;
    bool is_float = td_dtype_in(dtype, TD_FLOATS);
    if (is_float) {
        double start = td_tensor_double(task->start, 0), delta = td_tensor_double(task->delta, 0);
        for (int64_t i = first; i < end; i++)
            ((double *)scratch)[i - first] = start + ((double)i * delta);
    } else { /* unsigned, since the product may wrap where the sum does not */
        uint64_t start = (uint64_t)td_tensor_int(task->start, 0);
        uint64_t delta = (uint64_t)td_tensor_int(task->delta, 0);
        for (int64_t i = first; i < end; i++)
            ((uint64_t *)scratch)[i - first] = start + ((uint64_t)i * delta);
    }
    td_convert((char *)task->output->data + ((size_t)first * td_dtype_size(dtype)), dtype, scratch,
               is_float ? TD_FLOAT64 : TD_INT64, (size_t)(end - first));
}

static td_status run_range(td_call *call) {
    td_tensor *output = td_output(call, 0);
    range task = {td_input(call, 0), td_input(call, 2), output};
    return td_parallel_ranges(call->job, td_tensor_count(output), 16384, fill_range, &task);
}

static const td_kernel kernels[] = {
    {"Range", TD_SIGNED | TD_FLOATS, run_range},
};
TD_REGISTER_KERNELS(kernels);
