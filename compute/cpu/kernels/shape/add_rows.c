/* FromRows and AddRows, which add rows into a dense tensor by id. */
#include "compute/core/kernel.h"

#include <string.h>

#define ELEMENTS_PER_TILE 262144
#define BYTES_PER_CLEARING (256 << 10)
#define CHUNK 256
#define PREFETCH_DISTANCE 16

typedef struct {
    td_tensor *dense;
    const td_tensor *values;
    const int64_t *ids;
    int64_t width, count;
} addition;

static void add_floats(float *restrict to, const float *restrict from, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8)
        for (int lane = 0; lane < 8; lane++)
            to[i + lane] += from[i + lane];
    for (; i < count; i++)
        to[i] += from[i];
}

static void add_converted(char *to, const char *from, td_dtype dtype, int64_t count) {
    td_dtype wide = td_dtype_in(dtype, TD_FLOATS) ? TD_FLOAT64 : TD_UINT64;
    union {
        double real;
        uint64_t integer;
    } sums[CHUNK], terms[CHUNK];
    for (int64_t done = 0; done < count; done += CHUNK) {
        size_t length = (size_t)TD_MIN(CHUNK, count - done);
        size_t offset = (size_t)done * td_dtype_size(dtype);
        td_convert(sums, wide, to + offset, dtype, length);
        td_convert(terms, wide, from + offset, dtype, length);
        for (size_t i = 0; i < length; i++)
            if (wide == TD_FLOAT64)
                sums[i].real += terms[i].real;
            else
                sums[i].integer += terms[i].integer;
        td_convert(to + offset, dtype, sums, wide, length);
    }
}

static void add_range(const addition *sum, int64_t first, int64_t end) {
    td_dtype dtype = sum->dense->dtype;
    int64_t size = (int64_t)td_dtype_size(dtype);
    char *dense = sum->dense->data;
    for (int64_t row = first / sum->width; row * sum->width < end; row++) {
        int64_t start = TD_MAX(first - (row * sum->width), 0);
        int64_t count = TD_MIN(end - (row * sum->width), sum->width) - start;
        char *to = dense + (((sum->ids[row] * sum->width) + start) * size);
        const char *from = (char *)sum->values->data + (((row * sum->width) + start) * size);
        if (row + PREFETCH_DISTANCE < sum->count) {
            const char *ahead = dense + (sum->ids[row + PREFETCH_DISTANCE] * sum->width * size);
            __builtin_prefetch(ahead, 1);
            __builtin_prefetch(ahead + (sum->width * size) - 1, 1);
        }
        if (dtype == TD_FLOAT32)
            add_floats((float *)to, (const float *)from, count);
        else
            add_converted(to, from, dtype, count);
    }
}

/* Ids may repeat, so rows are added in order and on one thread. The sums are then the same in
 * every run. */
static td_status add_rows(td_call *call, const td_tensor *rows, const td_tensor *values) {
    addition sum = {.dense = td_output(call, 0),
                    .values = values,
                    .ids = rows->data,
                    .width = td_shape_product(&values->shape, 1, values->shape.rank),
                    .count = td_tensor_count(rows)};
    int64_t total = td_tensor_count(values);
    for (int64_t first = 0; first < total; first += ELEMENTS_PER_TILE) {
        TD_TRY(td_job_poll(call->job));
        add_range(&sum, first, TD_MIN(first + ELEMENTS_PER_TILE, total));
    }
    return TD_OK;
}

static void clear_range(void *bytes, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    memset((char *)bytes + first, 0, (size_t)(end - first));
}

static td_status run_from_rows(td_call *call) {
    td_tensor *dense = td_output(call, 0);
    TD_TRY(td_parallel_ranges(call->job, (int64_t)td_tensor_bytes(dense), BYTES_PER_CLEARING,
                              clear_range, dense->data));
    return add_rows(call, td_input(call, 0), td_input(call, 1));
}

static td_status run_add_rows(td_call *call) {
    const td_tensor *dense = td_input(call, 0);
    td_tensor *sum = td_output(call, 0);
    if (sum->data != dense->data)
        TD_TRY(td_parallel_copy(call->job, sum->data, dense->data, td_tensor_bytes(sum)));
    return add_rows(call, td_input(call, 1), td_input(call, 2));
}

static const td_kernel kernels[] = {
    {"FromRows", TD_HALVES, run_from_rows, .computes_in = TD_FLOAT32},
    {"FromRows", TD_ALL_DTYPES & ~TD_HALVES, run_from_rows},
    {"AddRows", TD_ALL_DTYPES, run_add_rows},
};
TD_REGISTER_KERNELS(kernels);
