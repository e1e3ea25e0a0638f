#include "server/models/checkpoint/float_conversion.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#define PIECE 512 /* elements, on the stack */
#define ELEMENTS_PER_TILE (64 * 1024)

typedef struct {
    const td_literal *from;
    td_dtype dtype;
    char *to;
    _Atomic double too_large; /* any value that overflowed, or 0 */
} conversion;

/* Doubles hold every float exactly, and copying a piece aligns the file's elements. */
static void convert_piece(conversion *work, size_t first, size_t count) {
    double aligned[PIECE], before[PIECE], after[PIECE];
    size_t stored_size = td_dtype_size(work->from->dtype);
    char *to = work->to + (first * td_dtype_size(work->dtype));
    memcpy(aligned, (const char *)work->from->data + (first * stored_size), count * stored_size);
    td_convert(before, TD_FLOAT64, aligned, work->from->dtype, count);
    td_convert(to, work->dtype, before, TD_FLOAT64, count);
    td_convert(after, TD_FLOAT64, to, work->dtype, count);
    for (size_t i = 0; i < count; i++)
        if (isfinite(before[i]) && !isfinite(after[i]))
            work->too_large = before[i];
}

static void convert_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    for (int64_t at = first; at < end; at += PIECE)
        convert_piece(context, (size_t)at, (size_t)TD_MIN(end - at, PIECE));
}

td_status td_convert_floats(td_job *job, const td_variable_desc *stored, td_dtype dtype,
                            td_literal *converted, void **block) {
    size_t count = stored->value.bytes / td_dtype_size(stored->value.dtype);
    size_t bytes = count * td_dtype_size(dtype);
    *block = td_alloc(job->account, bytes, &job->error);
    if (!*block)
        return TD_RESOURCE_EXHAUSTED;
    conversion work = {&stored->value, dtype, *block};
    TD_TRY(td_parallel_ranges(job, (int64_t)count, ELEMENTS_PER_TILE, convert_range, &work));
    double too_large = work.too_large;
    if (too_large != 0)
        return TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                       "'%s' holds %g in the checkpoint, which is too large for its %s here",
                       stored->name, too_large, td_dtype_name(dtype));
    *converted = (td_literal){TD_DENSE, dtype, stored->value.shape, *block, bytes};
    return TD_OK;
}
