#include "compute/autograd/sequence_gradient.h"

#include "compute/autograd/backward_rule.h"
#include "compute/core/array.h"
#include "compute/exec/eager.h"
#include "compute/plan/argument.h"

static size_t start_of(const td_tensor *gradient) {
    return (size_t)gradient->items[0]->shape.sizes[0];
}

/* `list` has room for the start and the items. The start, being empty, also stands for a missing
 * gradient. */
static td_status fill_list(td_job *job, td_dtype dtype, size_t start, td_tensor *const *items,
                           size_t count, td_tensor **list) {
    TD_TRY(td_tensor_create(job, dtype, &TD_SHAPE((int64_t)start, 0), &list[0]));
    for (size_t i = 0; i < count; i++) {
        if (items[i])
            TD_TRY(td_dense_on_host(job, items[i], dtype, td_dense_shape(items[i]), &list[1 + i]));
        else
            list[1 + i] = td_tensor_retain(list[0]);
    }
    return TD_OK;
}

td_status td_sequence_gradient(td_job *job, td_dtype dtype, size_t start, td_tensor *const *items,
                               size_t count, td_tensor **gradient) {
    td_dtype wide = dtype == TD_FLOAT64 ? dtype : TD_FLOAT32;
    td_tensor **list = td_alloc_zeroed(job->account, 1 + count, sizeof(td_tensor *), &job->error);
    if (!list)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = fill_list(job, wide, start, items, count, list);
    if (status == TD_OK)
        status = td_tensor_array(job, wide, list, 1 + count, gradient);
    td_tensors_release(list, 1 + count);
    td_free((void *)list);
    return status;
}

td_tensor *td_gradient_of_item(const td_tensor *gradient, size_t position) {
    size_t start = start_of(gradient);
    if (position < start || position - start >= td_items_with_gradients(gradient))
        return NULL;
    td_tensor *item = gradient->items[1 + position - start];
    return td_tensor_count(item) > 0 ? item : NULL;
}

td_status td_gradient_of_first_items(td_job *job, td_tensor *gradient, size_t length,
                                     td_tensor **shorter) {
    size_t kept = length - TD_MIN(length, start_of(gradient));
    return td_array_prefix(job, gradient, 1 + TD_MIN(kept, td_items_with_gradients(gradient)),
                           shorter);
}

/* `totals` is by item, from `first` on. */
static td_status add_items(td_job *job, const td_tensor *term, size_t first, td_tensor **totals) {
    for (size_t i = start_of(term); i < start_of(term) + td_items_with_gradients(term); i++) {
        td_tensor *pair[] = {totals[i - first], td_gradient_of_item(term, i)}, *total = NULL;
        if (!pair[1])
            continue;
        if (pair[0])
            TD_TRY(td_op_run(job, "Add", NULL, pair, 2, &total));
        totals[i - first] = pair[0] ? total : td_tensor_retain(pair[1]);
        td_tensor_release(pair[0]);
    }
    return td_job_poll(job);
}

td_status td_add_sequence_gradients(td_job *job, td_tensor *const *terms, size_t count,
                                    td_tensor **sum) {
    size_t first = SIZE_MAX, end = 0;
    for (size_t i = 0; i < count; i++)
        if (td_items_with_gradients(terms[i]) > 0) {
            first = TD_MIN(first, start_of(terms[i]));
            end = TD_MAX(end, start_of(terms[i]) + td_items_with_gradients(terms[i]));
        }
    first = TD_MIN(first, end);
    td_tensor **totals =
        td_alloc_zeroed(job->account, end - first, sizeof(td_tensor *), &job->error);
    td_status status = totals ? TD_OK : TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count && status == TD_OK; i++)
        status = add_items(job, terms[i], first, totals);
    if (status == TD_OK)
        status = td_sequence_gradient(job, terms[0]->dtype, first, totals, end - first, sum);
    td_tensors_release(totals, totals ? end - first : 0);
    td_free((void *)totals);
    return status;
}
