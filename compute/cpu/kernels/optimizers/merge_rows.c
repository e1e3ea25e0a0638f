/* Adds up the rows of a sparse gradient that share an id. */
#include "compute/core/kernel.h"
#include "compute/cpu/kernels/optimizers/update.h"

#include <string.h>

typedef struct {
    int64_t id, row;
} placed_row;

typedef struct {
    const td_tensor *rows;
    td_tensor *merged;
    const placed_row *sorted;
    const int64_t *starts; /* in `sorted`, of each merged row and of the end */
} merge_work;

/* A radix sort, whose stability fixes the order in which rows are added. The result is in `items`
 * or in `spare`. */
static td_status sort_by_id(td_job *job, placed_row *items, placed_row *spare, int64_t count,
                            const placed_row **sorted) {
    enum { DIGIT_BITS = 10, DIGITS = 1 << DIGIT_BITS };
    int64_t used_bits = 0;
    for (int64_t i = 0; i < count; i++)
        used_bits |= items[i].id;
    for (int shift = 0; used_bits >> shift > 0; shift += DIGIT_BITS) {
        int64_t places[DIGITS + 1] = {0};
        for (int64_t i = 0; i < count; i++)
            places[((items[i].id >> shift) & (DIGITS - 1)) + 1]++;
        for (int digit = 0; digit < DIGITS; digit++)
            places[digit + 1] += places[digit];
        for (int64_t i = 0; i < count; i++)
            spare[places[(items[i].id >> shift) & (DIGITS - 1)]++] = items[i];
        placed_row *filled = spare;
        spare = items;
        items = filled;
        TD_TRY(td_job_poll(job));
    }
    *sorted = items;
    return TD_OK;
}

static void add_elements(td_dtype dtype, void *restrict to, const void *restrict from,
                         int64_t count) {
    if (dtype == TD_FLOAT32)
        for (int64_t i = 0; i < count; i++)
            ((float *)to)[i] += ((const float *)from)[i];
    else
        for (int64_t i = 0; i < count; i++)
            ((double *)to)[i] += ((const double *)from)[i];
}

static void merge_row_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    enum { ROWS_AHEAD = 12 };
    const merge_work *work = context;
    const char *rows = work->rows->data;
    int64_t width = td_row_width(work->rows), count = work->rows->shape.sizes[0];
    size_t bytes = (size_t)width * td_dtype_size(work->rows->dtype);
    for (int64_t row = first; row < end; row++) {
        char *sum = (char *)work->merged->data + ((size_t)row * bytes);
        int64_t at = work->starts[row], stop = work->starts[row + 1];
        if (at + ROWS_AHEAD < count)
            __builtin_prefetch(rows + ((size_t)work->sorted[at + ROWS_AHEAD].row * bytes));
        if (at == stop)
            memset(sum, 0, bytes);
        else
            memcpy(sum, rows + ((size_t)work->sorted[at++].row * bytes), bytes);
        for (; at < stop; at++)
            add_elements(work->rows->dtype, sum, rows + ((size_t)work->sorted[at].row * bytes),
                         width);
    }
}

static size_t merge_workspace(td_call *call) {
    size_t count = (size_t)td_tensor_count(td_input(call, 0));
    return (2 * count * sizeof(placed_row)) + ((count + 1) * sizeof(int64_t));
}

static td_status merge_rows(td_call *call) {
    const int64_t *ids = td_input(call, 0)->data;
    int64_t count = td_tensor_count(td_input(call, 0));
    placed_row *items = call->workspace;
    int64_t *starts = (int64_t *)(items + (2 * count)), *merged_ids = td_output(call, 0)->data;
    merge_work work = {.rows = td_input(call, 1), .merged = td_output(call, 1), .starts = starts};
    for (int64_t i = 0; i < count; i++)
        items[i] = (placed_row){ids[i], i};
    TD_TRY(sort_by_id(call->job, items, items + count, count, &work.sorted));
    for (int64_t row = 0, at = 0; row < count; row++) {
        starts[row] = at;
        merged_ids[row] = at < count ? work.sorted[at].id : -1;
        while (at < count && work.sorted[at].id == merged_ids[row])
            at++;
    }
    starts[count] = count;
    int64_t grain = TD_MAX(TD_UPDATE_TILE_ELEMENTS / TD_MAX(td_row_width(work.rows), 16), 1);
    return td_parallel_ranges(call->job, count, grain, merge_row_range, &work);
}

static const td_kernel kernels[] = {
    {"MergeRows", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64), merge_rows,
     .workspace = merge_workspace},
};
TD_REGISTER_KERNELS(kernels);
