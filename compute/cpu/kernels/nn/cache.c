/* AppendToCache (compute/ops/nn/cache.h). Its reference is the same in plain ops. */
#include "compute/core/kernel.h"

#include <string.h>

enum { TILE_BYTES = 1 << 17 };

/* A row is one head of one token. */
typedef struct {
    const char *past, *new;
    const int64_t *starts;
    char *present;
    int64_t heads, old, added, length;
    int64_t row_bytes, token_bytes, skipped_bytes; /* the last two within `new` */
} append_work;

/* Writes the rows [first, end) of one head, which `line` counts through the whole batch. */
static void append_rows(const append_work *w, int64_t line, int64_t first, int64_t end) {
    const int64_t sample = line / w->heads, start = w->starts[sample], bytes = w->row_bytes;
    char *to = w->present + (line * w->length * bytes);
    int64_t row = first;
    if (row < start) {
        int64_t count = TD_MIN(start, end) - row;
        memcpy(to + (row * bytes), w->past + (((line * w->old) + row) * bytes),
               (size_t)(count * bytes));
        row += count;
    }
    for (; row < TD_MIN(start + w->added, end); row++) {
        int64_t token = (sample * w->added) + row - start;
        int64_t within = w->skipped_bytes + (line % w->heads * bytes);
        memcpy(to + (row * bytes), w->new + (token * w->token_bytes) + within, (size_t)bytes);
    }
    memset(to + (row * bytes), 0, (size_t)((end - row) * bytes));
}

static void append_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const append_work *w = context;
    for (int64_t line = first / w->length; line * w->length < end; line++) {
        int64_t before = line * w->length;
        append_rows(w, line, TD_MAX(first - before, 0), TD_MIN(end - before, w->length));
    }
}

static td_status prepare_append(td_call *call, void *memory) {
    int64_t *first_column = memory;
    *first_column = td_attr_int(call->attrs, "first_column");
    return TD_OK;
}

static td_status run_append(td_call *call) {
    const int64_t *first_column = call->state;
    const td_tensor *past = td_input(call, 0), *new = td_input(call, 1);
    td_tensor *present = td_output(call, 0);
    const int64_t *sizes = present->shape.sizes, element = (int64_t)td_dtype_size(present->dtype);
    append_work work = {.past = past->data,
                        .new = new->data,
                        .starts = td_input(call, 2)->data,
                        .present = present->data,
                        .heads = sizes[1],
                        .old = past->shape.sizes[2],
                        .added = new->shape.sizes[1],
                        .length = sizes[2],
                        .row_bytes = sizes[3] * element,
                        .token_bytes = new->shape.sizes[2] * element,
                        .skipped_bytes = *first_column *element};
    return td_parallel_ranges(call->job, td_shape_product(&present->shape, 0, 3),
                              TD_MAX(1, TILE_BYTES / work.row_bytes), append_range, &work);
}

static const td_kernel kernels[] = {
    {"AppendToCache", TD_FLOATS, run_append, TD_PREPARE(prepare_append, int64_t)},
};
TD_REGISTER_KERNELS(kernels);
