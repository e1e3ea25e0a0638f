/* The ops that fold rows into a table by id. They sort the ids, since those may repeat. */
#include "compute/core/rounding.h"
#include "compute/cuda/kernels/kernel.h"

#define LEAST_BATCH_BITS 4
#define FEWEST_BATCHES 4

/* One thread folds all the rows of an id: its whole batches, and the single rows at either end.
 * Batches of about the square root of the count keep both numbers small. */
static td_sorted_rows rows_of(const td_tensor *values) {
    td_sorted_rows rows = {.values = td_elements_of(values),
                           .count = values->shape.sizes[0],
                           .width = td_shape_product(&values->shape, 1, values->shape.rank),
                           .batch_bits = LEAST_BATCH_BITS};
    while (rows.count >> (2 * rows.batch_bits) > 2)
        rows.batch_bits++;
    return rows;
}

static size_t sort_bytes(int64_t count) {
    return 2 * (size_t)count * sizeof(td_placed_row);
}

static size_t batch_bytes(const td_sorted_rows *rows) {
    int64_t batches = rows->count >> rows->batch_bits;
    return batches < FEWEST_BATCHES
               ? 0
               : (size_t)(batches * td_divide_up(rows->width, 4)) * TD_BATCH_BYTES;
}

size_t td_cuda_sort_workspace(const td_tensor *values) {
    td_sorted_rows rows = rows_of(values);
    return sort_bytes(rows.count) + batch_bytes(&rows);
}

td_status td_cuda_sort_rows(td_call *call, const td_tensor *ids, const td_tensor *values,
                            int64_t height, td_fold fold, void *room, td_sorted_rows *rows) {
    *rows = rows_of(values);
    rows->sorted = room;
    rows->height = height;
    rows->fold = fold;
    td_sort_work work = {ids->data, .room = room, .count = rows->count};
    TD_LAUNCH(call, td_launch_sort, &work);
    if (batch_bytes(rows) > 0 && fold != TD_FOLD_LAST) {
        rows->batches = (char *)room + sort_bytes(rows->count);
        TD_LAUNCH(call, td_launch_batches, rows);
    }
    return TD_OK;
}

/* The ids and the rows are the last two inputs. */
static size_t scatter_workspace(td_call *call) {
    return td_cuda_sort_workspace(td_input(call, call->input_count - 1));
}

static td_status scatter(td_call *call, td_fold fold) {
    td_tensor *table = td_output(call, 0);
    td_scatter_work work = {.table = td_elements_of(table)};
    TD_TRY(td_cuda_sort_rows(call, td_input(call, call->input_count - 2),
                             td_input(call, call->input_count - 1), table->shape.sizes[0], fold,
                             call->workspace, &work.rows));
    TD_LAUNCH(call, td_launch_scatter, &work);
    return TD_OK;
}

static td_status scatter_over_input(td_call *call, td_fold fold) {
    const td_tensor *table = td_input(call, 0);
    TD_TRY(td_cuda_copy(call->job, td_output(call, 0)->data, table->data, td_tensor_bytes(table)));
    return scatter(call, fold);
}

static td_status from_rows(td_call *call) {
    TD_TRY(td_cuda_fill(call, td_output(call, 0), NULL));
    return scatter(call, TD_FOLD_SUM);
}

static td_status add_rows(td_call *call) {
    return scatter_over_input(call, TD_FOLD_SUM);
}

static td_status prepare_scatter_rows(td_call *call, void *state) {
    static const char *const names[] = {[TD_FOLD_SUM] = "add",
                                        [TD_FOLD_MAX] = "max",
                                        [TD_FOLD_MIN] = "min",
                                        [TD_FOLD_PRODUCT] = "mul"};
    td_fold *fold = state;
    *fold = TD_FOLD_LAST; /* for "none" */
    for (size_t i = 0; i < TD_COUNT_OF(names); i++)
        if (td_attr_is(call->attrs, "reduction", names[i]))
            *fold = (td_fold)i;
    return TD_OK;
}

static td_status scatter_rows(td_call *call) {
    const td_fold *fold = call->state;
    return scatter_over_input(call, *fold);
}

static size_t merge_workspace(td_call *call) {
    return scatter_workspace(call) + sort_bytes(td_tensor_count(td_input(call, 0)));
}

/* A second sort brings each id's first row to the front, and so numbers the merged rows. */
static td_status merge_rows(td_call *call) {
    td_merge_work work = {.ids = td_output(call, 0)->data,
                          .merged = td_elements_of(td_output(call, 1))};
    TD_TRY(td_cuda_sort_rows(call, td_input(call, 0), td_input(call, 1), INT64_MAX, TD_FOLD_SUM,
                             call->workspace, &work.rows));
    void *room = (char *)call->workspace + scatter_workspace(call);
    td_sort_work firsts = {.sorted = work.rows.sorted, .room = room, .count = work.rows.count};
    TD_LAUNCH(call, td_launch_sort, &firsts);
    work.firsts = firsts.room;
    TD_LAUNCH(call, td_launch_merge, &work);
    return TD_OK;
}

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("FromRows", TD_ALL_DTYPES, from_rows, .workspace = scatter_workspace),
    TD_CUDA_KERNEL("AddRows", TD_ALL_DTYPES, add_rows, .workspace = scatter_workspace),
    TD_CUDA_KERNEL("ScatterRows", TD_ALL_DTYPES, scatter_rows, .workspace = scatter_workspace,
                   TD_PREPARE(prepare_scatter_rows, td_fold)),
    TD_CUDA_KERNEL("MergeRows", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64), merge_rows,
                   .workspace = merge_workspace),
};
TD_REGISTER_CUDA_KERNELS(kernels);
