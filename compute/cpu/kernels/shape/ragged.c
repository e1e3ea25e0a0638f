/* Kernels of the ops in compute/ops/shape/ragged.c. */
#include "compute/core/kernel.h"

typedef struct {
    td_ints offsets;
    int64_t *ids;
} labelling;

static void label_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const labelling *task = context;
    const int64_t *offsets = task->offsets.items;
    int64_t segment = 0; /* the last one that starts at or before the row */
    for (int64_t beyond = (int64_t)task->offsets.count - 1; beyond - segment > 1;) {
        int64_t middle = segment + ((beyond - segment) / 2);
        if (offsets[middle] <= first)
            segment = middle;
        else
            beyond = middle;
    }
    for (int64_t row = first; row < end; row++) {
        while (offsets[segment + 1] <= row)
            segment++;
        task->ids[row] = segment;
    }
}

static td_status copy_values(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    return td_parallel_copy(call->job, td_output(call, 0)->data, x->data, td_tensor_bytes(x));
}

static td_status run_segments(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    labelling task = {td_tensor_offsets(x, x->levels - 1), td_output(call, 2)->data};
    TD_TRY(copy_values(call));
    TD_TRY(td_parallel_copy(call->job, td_output(call, 1)->data, task.offsets.items,
                            task.offsets.count * sizeof(int64_t)));
    return td_parallel_ranges(call->job, x->shape.sizes[0], 32768, label_rows, &task);
}

static td_status run_with_levels(td_call *call) {
    td_input(call, 1); /* Marks it as read: the op's `offsets` rule is what uses it. */
    return copy_values(call);
}

static const td_kernel kernels[] = {
    {"Segments", TD_ALL_DTYPES, run_segments},
    {"WithLevels", TD_ALL_DTYPES, run_with_levels},
};
TD_REGISTER_KERNELS(kernels);
