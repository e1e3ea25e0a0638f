/* Kernels of the ops in compute/ops/shape/select.c. */
#include "compute/core/kernel.h"
#include "compute/ops/shape/ranking.h"

#include <assert.h>

#define CHUNK 1024
#define TILE_ELEMENTS 16384
#define TILE_ENTRIES 4096

typedef struct {
    int64_t k;
    uint64_t flip;        /* of the keys' bits, so that the wanted ones always come first */
    bool row_fits_a_tile; /* or else the rows are ranked one by one, in the workspace */

    /* Set by each run, in its own copy. */
    const td_tensor *x;
    int64_t *indices;
} top_task;

/* Keeps the best k of the row so far in a heap, with the worst of them on top. */

static td_status rank_row(const top_task *task, int64_t row, td_ranking *best) {
    int64_t size = task->x->shape.sizes[1];
    size_t element = td_dtype_size(task->x->dtype);
    for (int64_t first = 0; first < size; first += CHUNK) {
        uint64_t keys[CHUNK];
        int64_t count = TD_MIN(CHUNK, size - first);
        td_sort_keys(keys, (char *)task->x->data + ((size_t)((row * size) + first) * element),
                     task->x->dtype, (size_t)count);
        for (int64_t i = 0; i < count; i++) {
            td_ranked entry = {keys[i] ^ task->flip, first + i};
            if (entry.index < task->k)
                best->entries[entry.index] = entry;
            else if (entry.key < best->entries[0].key)
                TD_TRY(td_ranking_replace_top(best, entry));
            if (entry.index + 1 == task->k)
                TD_TRY(td_ranking_heap(best));
        }
        TD_TRY(td_ranking_spend(best, count));
    }
    TD_TRY(td_ranking_sort(best));
    for (int64_t i = 0; i < task->k; i++)
        task->indices[(row * task->k) + i] = best->entries[i].index;
    return TD_OK;
}

static void rank_rows(void *context, int64_t first, int64_t end, void *scratch) {
    const top_task *task = context;
    td_ranking best = {scratch, task->k};
    for (int64_t row = first; row < end; row++)
        (void)rank_row(task, row, &best); /* Without a job to poll, it cannot fail. */
}

static td_status prepare_top_indices(td_call *call, void *memory) {
    top_task *state = memory;
    state->k = td_attr_int(call->attrs, "k");
    state->flip = td_attr_int(call->attrs, "largest") ? UINT64_MAX : 0;
    state->row_fits_a_tile = td_input(call, 0)->shape.sizes[1] <= 16 * (int64_t)TILE_ELEMENTS &&
                             state->k <= TILE_ENTRIES;
    return TD_OK;
}

static size_t top_workspace(td_call *call) {
    const top_task *state = call->state;
    bool needed = !state->row_fits_a_tile && td_tensor_count(td_input(call, 0)) > 0;
    return needed ? (size_t)state->k * sizeof(td_ranked) : 0;
}

static td_status run_top_indices(td_call *call) {
    top_task task = *(const top_task *)call->state;
    td_tensor *indices = td_output(call, 0);
    task.x = td_input(call, 0);
    assert(task.x && indices);
    task.indices = indices->data;
    const int64_t *sizes = task.x->shape.sizes;
    if (task.row_fits_a_tile)
        return td_parallel_ranges(call->job, sizes[0], (TILE_ELEMENTS / sizes[1]) + 1, rank_rows,
                                  &task);
    td_ranking best = {call->workspace, task.k, .job = call->job};
    for (int64_t row = 0; row < sizes[0]; row++)
        TD_TRY(rank_row(&task, row, &best));
    return TD_OK;
}

/* Moves an index on to the next element, in row-major order. */
static inline void step_to_next(int64_t *place, const td_shape *shape) {
    int axis = shape->rank - 1;
    place[axis]++;
    while (place[axis] == shape->sizes[axis] && axis > 0) {
        place[axis] = 0;
        axis--;
        place[axis]++;
    }
}

static td_status run_non_zero(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    int64_t *places = td_output(call, 0)->data, total = td_output(call, 0)->shape.sizes[1];
    int64_t count = td_tensor_count(x), place[TD_MAX_RANK] = {0};
    for (int64_t first = 0; first < count; first += CHUNK) {
        uint8_t truths[CHUNK];
        size_t length = (size_t)TD_MIN(CHUNK, count - first);
        td_convert(truths, TD_BOOL, (char *)x->data + ((size_t)first * td_dtype_size(x->dtype)),
                   x->dtype, length);
        for (size_t i = 0; i < length; i++) {
            for (int axis = 0; truths[i] && axis < x->shape.rank; axis++)
                places[axis * total] = place[axis];
            places += truths[i];
            step_to_next(place, &x->shape);
        }
        if (first / CHUNK % 64 == 63)
            TD_TRY(td_job_poll(call->job));
    }
    return TD_OK;
}

static const td_kernel kernels[] = {
    {"TopIndices", TD_NUMBERS, run_top_indices, TD_PREPARE(prepare_top_indices, top_task),
     .workspace = top_workspace},
    {"NonZero", TD_ALL_DTYPES, run_non_zero},
};
TD_REGISTER_KERNELS(kernels);
