/* InRange (compute/ops/shape/in_range.h). */
#include "compute/core/kernel.h"

#include <inttypes.h>

enum { POLLED_EVERY = 1 << 16 };

typedef struct {
    const char *name;
    int64_t low, high;
} range_state;

static td_status prepare_range(td_call *call, void *memory) {
    range_state *state = memory;
    *state = (range_state){td_attr_string(call->attrs, "name"), td_attr_int(call->attrs, "low"),
                           td_attr_int(call->attrs, "high")};
    return TD_OK;
}

static td_status run_in_range(td_call *call) {
    const range_state *range = call->state;
    const td_tensor *x = td_input(call, 0);
    const int64_t count = td_tensor_count(x);
    int64_t *y = td_output(call, 0)->data;
    for (int64_t i = 0; i < count; i++) {
        y[i] = td_tensor_int(x, i);
        if (y[i] < range->low || y[i] > range->high)
            return TD_REFUSE_SIZES(
                call, TD_SIZES(y[i], y[i] < range->low ? range->low : range->high),
                "%s holds %" PRId64 ", which is not in the range %" PRId64 " to %" PRId64,
                range->name, y[i], range->low, range->high);
        if (i % POLLED_EVERY == POLLED_EVERY - 1)
            TD_TRY(td_job_poll(call->job));
    }
    return TD_OK;
}

static const td_kernel kernels[] = {
    {"InRange", TD_INDICES, run_in_range, TD_PREPARE(prepare_range, range_state)},
};
TD_REGISTER_KERNELS(kernels);
