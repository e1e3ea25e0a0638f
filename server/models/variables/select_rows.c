#include "server/models/variables/select_rows.h"

#include "compute/exec/eager.h"

#include <stdlib.h>

static int compare_ids(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

/* A position of `id` in the sorted list, the same each time; or the list's length. */
static int64_t position_of(int64_t id, td_ints sorted) {
    const int64_t *found = bsearch(&id, sorted.items, sorted.count, sizeof id, compare_ids);
    return found ? found - sorted.items : (int64_t)sorted.count;
}

/* Gather makes a row-sparse value dense, which at its full height could take any amount of memory.
 * So the wanted rows are renumbered from 0, in `ids` and in a shorter value, and all the other rows
 * go into one more. */
static td_status shorten(td_job *job, const td_tensor *value, int64_t *ids, size_t count,
                         td_arena *arena, td_tensor **shorter) {
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 && ids[i] >= -value->height)
            ids[i] += value->height;
    TD_TRY(td_rows_check((td_ints){ids, count}, value->height, &job->error));
    int64_t *sorted = td_arena_copy(arena, ids, count, sizeof *ids, &job->error);
    if (!sorted)
        return TD_RESOURCE_EXHAUSTED;
    qsort(sorted, count, sizeof *sorted, compare_ids);
    td_ints wanted = {sorted, count};
    for (size_t i = 0; i < count; i++)
        ids[i] = position_of(ids[i], wanted);

    td_tensor *rows = NULL;
    TD_TRY(td_tensor_create(job, TD_INT64, &value->rows->shape, &rows));
    for (int64_t i = 0; i < td_tensor_count(rows); i++)
        ((int64_t *)rows->data)[i] = position_of(td_tensor_int(value->rows, i), wanted);
    td_status status = td_tensor_row_sparse(job, rows, value, (int64_t)count + 1, shorter);
    td_tensor_release(rows);
    return status;
}

td_status td_select_rows(td_job *job, td_tensor *value, int64_t *ids, size_t count, td_arena *arena,
                         td_tensor **rows) {
    td_tensor *operands[2] = {NULL};
    td_status status = value->kind == TD_ROW_SPARSE
                           ? shorten(job, value, ids, count, arena, &operands[0])
                           : td_tensor_unpack(job, value, &operands[0]);
    if (status == TD_OK)
        status = td_tensor_from_data(job, TD_INT64, &TD_SHAPE((int64_t)count), ids, &operands[1]);
    if (status == TD_OK)
        status = td_op_run(job, "Gather", NULL, operands, TD_COUNT_OF(operands), rows);
    td_tensors_release(operands, TD_COUNT_OF(operands));
    return status;
}
