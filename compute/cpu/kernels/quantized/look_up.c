/* The kernel of LookUp. */
#include "compute/core/kernel.h"
#include "compute/ops/quantized/integer_product.h"

enum { TILE = 32768 };

typedef struct {
    const uint8_t *x, *table;
    uint8_t *y;
} look_up;

static void look_up_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const look_up work = *(const look_up *)context;
#pragma GCC unroll 8
    for (int64_t i = first; i < end; i++)
        work.y[i] = work.table[work.x[i]];
}

static td_status run_look_up(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    look_up work = {x->data, td_input(call, 1)->data, td_output(call, 0)->data};
    return td_parallel_ranges(call->job, td_tensor_count(x), TILE, look_up_range, &work);
}

static const td_kernel kernels[] = {{"LookUp", TD_BYTES, run_look_up}};
TD_REGISTER_KERNELS(kernels);
