/* Cast. It has no state, because td_kernel_run also calls it to convert other kernels' operands. */
#include "compute/core/kernel.h"
#include "compute/cpu/vector/convert.h"

enum { TILE = 16384 }; /* even, so that no two tiles share a byte of 4-bit elements */

typedef struct {
    const td_tensor *from;
    td_tensor *to;
    td_isa isa;
} cast;

static void cast_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const cast *self = context;
    td_dtype to = self->to->dtype, from = self->from->dtype;
    td_vector_convert(self->isa)->convert(
        (char *)self->to->data + td_dtype_bytes(to, (size_t)first), to,
        (const char *)self->from->data + td_dtype_bytes(from, (size_t)first), from,
        (size_t)(end - first));
}

static td_status run_cast(td_call *call) {
    cast self = {td_input(call, 0), td_output(call, 0), td_job_isa(call->job)};
    return td_parallel_ranges(call->job, td_tensor_count(call->outputs[0]), TILE, cast_range,
                              &self);
}

static const td_kernel kernels[] = {
    {"Cast", TD_ALL_DTYPES, run_cast},
    {"Cast", TD_ALL_DTYPES, run_cast, TD_REFERENCE},
    {"CastNibbles", TD_STORED_DTYPES, run_cast},
    {"CastThrough", TD_FLOATS, run_cast},
};
TD_REGISTER_KERNELS(kernels);
