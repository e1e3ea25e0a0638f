/* The kernel of DynamicQuantize. A short part is measured and quantized at once, while it is in the
 * cache. Long ones are cut into chunks, which the workers go over twice. */
#include "compute/core/kernel.h"
#include "compute/core/rounding.h"
#include "compute/cpu/vector/quantize.h"
#include "compute/ops/quantized/dynamic.h"

#include <math.h>

enum { CHUNK = 12288 };

typedef struct {
    const td_quantize_routines *routines;
    int64_t length, chunks; /* of each part */
    const float *x;
    uint8_t *codes, *zeros;
    float *scales;
    td_float_range *ranges; /* of each chunk */
} quantizing;

static void quantize_parts(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const quantizing *work = context;
    for (int64_t part = first; part < end; part++) {
        const float *x = work->x + (part * work->length);
        td_grid_for_range(work->routines->find_range(x, work->length), &work->scales[part],
                          &work->zeros[part]);
        work->routines->quantize(work->codes + (part * work->length), x, work->length,
                                 work->scales[part], work->zeros[part]);
    }
}

typedef struct {
    int64_t part, start, length;
} chunk;

static chunk chunk_at(const quantizing *work, int64_t index) {
    const int64_t part = index / work->chunks, skipped = index % work->chunks * CHUNK;
    return (chunk){part, (part * work->length) + skipped, TD_MIN(CHUNK, work->length - skipped)};
}

static void measure_chunk(void *context, int64_t index, void *scratch) {
    (void)scratch;
    const quantizing *work = context;
    const chunk own = chunk_at(work, index);
    work->ranges[index] = work->routines->find_range(work->x + own.start, own.length);
}

static void quantize_chunk(void *context, int64_t index, void *scratch) {
    (void)scratch;
    const quantizing *work = context;
    const chunk own = chunk_at(work, index);
    work->routines->quantize(work->codes + own.start, work->x + own.start, own.length,
                             work->scales[own.part], work->zeros[own.part]);
}

static td_float_range joined(const td_float_range *ranges, int64_t count) {
    td_float_range all = {0, 0};
    for (const td_float_range *own = ranges; own < ranges + count; own++) {
        all.low = TD_MIN(all.low, own->low);
        all.high = own->high > all.high || isnan(own->high) ? own->high : all.high;
    }
    return all;
}

static int64_t part_count(const td_call *call) {
    return td_tensor_count(td_output(call, TD_DYNAMIC_SCALE));
}

static int64_t part_length(const td_call *call) {
    return td_tensor_count(td_output(call, TD_DYNAMIC_CODES)) / TD_MAX(part_count(call), 1);
}

static size_t dynamic_workspace(td_call *call) {
    const int64_t chunks = td_divide_up(part_length(call), CHUNK);
    return chunks > 1 ? (size_t)(part_count(call) * chunks) * sizeof(td_float_range) : 0;
}

static td_status run_dynamic(td_call *call) {
    const int64_t parts = part_count(call), length = part_length(call);
    quantizing work = {.routines = td_quantizing(td_job_isa(call->job)),
                       .length = length,
                       .chunks = td_divide_up(length, CHUNK),
                       .x = td_input(call, 0)->data,
                       .codes = td_output(call, TD_DYNAMIC_CODES)->data,
                       .zeros = td_output(call, TD_DYNAMIC_ZERO)->data,
                       .scales = td_output(call, TD_DYNAMIC_SCALE)->data,
                       .ranges = call->workspace};
    if (work.chunks <= 1)
        return td_parallel_ranges(call->job, parts, 1 + (CHUNK / (length + 64)), quantize_parts,
                                  &work);
    TD_TRY(td_parallel(call->job, parts * work.chunks, measure_chunk, &work));
    for (int64_t part = 0; part < parts; part++)
        td_grid_for_range(joined(work.ranges + (part * work.chunks), work.chunks),
                          &work.scales[part], &work.zeros[part]);
    return td_parallel(call->job, parts * work.chunks, quantize_chunk, &work);
}

static const td_kernel kernels[] = {
    {"DynamicQuantize", TD_ONLY(TD_FLOAT32), run_dynamic, .workspace = dynamic_workspace},
};
TD_REGISTER_KERNELS(kernels);
