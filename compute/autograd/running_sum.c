/* A sum is an immutable list of terms, the newest first, whose tails are shared by reference.
 * Merging adds the terms up into a new list of one. A dense term is merged at once. Row-sparse
 * terms, and those of a sequence, wait until they have about as many rows or items together as the
 * oldest term has. */
#include "compute/autograd/running_sum.h"

#include "compute/autograd/sequence_gradient.h"
#include "compute/exec/eager.h"
#include "compute/exec/expression.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/argument.h"

/* So that a small sum is not merged again for each small term. */
#define SPARE_ROWS 256

struct td_sum {
    size_t references;
    td_sum *earlier;
    td_tensor *term;
    size_t length;  /* of the list from here */
    int64_t credit; /* how many more rows may be set aside */
    bool merged;    /* it has one term; if that is row-sparse, its ids ascend and are unique */
};

td_sum *td_sum_retain(td_sum *sum) {
    if (sum)
        sum->references++;
    return sum;
}

void td_sum_release(td_sum *sum) {
    while (sum && --sum->references == 0) {
        td_sum *earlier = sum->earlier;
        td_tensor_release(sum->term);
        td_free(sum);
        sum = earlier;
    }
}

static int64_t rows_of(const td_tensor *term) {
    if (term->kind == TD_ARRAY)
        return (int64_t)td_items_with_gradients(term);
    return term->shape.rank > 0 ? term->shape.sizes[0] : 0;
}

static bool is_sparse(const td_tensor *term) {
    return term->kind == TD_ROW_SPARSE || term->kind == TD_ARRAY;
}

static bool is_empty(const td_tensor *term) {
    return is_sparse(term) && rows_of(term) == 0;
}

static td_status extend(td_job *job, td_sum *earlier, td_tensor *term, td_sum **sum) {
    *sum = td_alloc(job->account, sizeof **sum, &job->error);
    if (!*sum)
        return TD_RESOURCE_EXHAUSTED;
    int64_t rows = rows_of(term);
    **sum = (td_sum){.references = 1,
                     .earlier = td_sum_retain(earlier),
                     .term = td_tensor_retain(term),
                     .length = earlier ? earlier->length + 1 : 1,
                     .credit = earlier ? earlier->credit - rows - 1 : rows + SPARE_ROWS,
                     .merged = !earlier && (term->kind == TD_DENSE || term->kind == TD_ARRAY)};
    return TD_OK;
}

/* The elements of a tensor of any kind, as a dense constant. */
static td_value *elements_of(td_builder *builder, const td_tensor *tensor) {
    td_tensor *view = NULL;
    td_build_check(builder, td_tensor_view(builder->job, tensor, &tensor->shape, &view));
    return td_constant_taken(builder, view);
}

/* The row-sparse terms fill `ids` and `rows` from the end, which puts them in order of arrival. */
static td_value *emit_merge(td_builder *builder, const void *context) {
    const td_sum *newest = context;
    size_t end = newest->length, first = end;
    td_value **ids = td_build_alloc(builder, end, sizeof(td_value *));
    td_value **rows = td_build_alloc(builder, end, sizeof(td_value *));
    td_value *dense = NULL;
    td_shape shape = td_dense_shape(newest->term);
    for (const td_sum *sum = newest; sum; sum = sum->earlier) {
        td_value *term =
            td_cast(builder, elements_of(builder, sum->term), td_summing_dtype(sum->term->dtype));
        td_shape own = td_dense_shape(sum->term);
        if (sum->term->kind == TD_ROW_SPARSE && td_shape_equal(&own, &shape)) {
            ids[--first] = td_constant(builder, sum->term->rows);
            rows[first] = term;
            continue;
        }
        if (sum->term->kind == TD_ROW_SPARSE)
            term = td_from_rows(builder, td_constant(builder, sum->term->rows), term,
                                sum->term->height);
        term = td_reshape(builder, term, shape);
        dense = dense ? TD_OP(builder, "Add", term, dense) : term;
    }
    if (first == end)
        return dense;
    const td_attr *by_row = TD_ATTRS(TD_INT("axis", 0));
    td_value *all_ids = td_emit(builder, "Concat", by_row, ids + first, end - first);
    td_value *all_rows = td_emit(builder, "Concat", by_row, rows + first, end - first);
    if (dense)
        return TD_OP(builder, "AddRows", dense, all_ids, all_rows);
    td_value *merged[2];
    td_emit_many(builder, "MergeRows", NULL, TD_VALUES(all_ids, all_rows), merged, 2);
    return td_emit(builder, "AsRowSparse", TD_ATTRS(TD_INT("height", newest->term->height)), merged,
                   2);
}

static td_status merge_sequences(td_job *job, const td_sum *newest, td_tensor **value) {
    size_t count = newest->length;
    td_tensor **terms = td_alloc_zeroed(job->account, count, sizeof(td_tensor *), &job->error);
    if (!terms)
        return TD_RESOURCE_EXHAUSTED;
    for (const td_sum *sum = newest; sum; sum = sum->earlier)
        terms[sum->length - 1] = sum->term;
    td_status status = td_add_sequence_gradients(job, terms, count, value);
    td_free((void *)terms);
    return status;
}

static td_status merge(td_job *job, td_sum **sum) {
    td_tensor *value = NULL;
    if ((*sum)->term->kind == TD_ARRAY)
        TD_TRY(merge_sequences(job, *sum, &value));
    else
        TD_TRY(td_expression_run(job, emit_merge, *sum, false, &value));
    td_sum *merged = NULL;
    td_status status = extend(job, NULL, value, &merged);
    td_tensor_release(value);
    TD_TRY(status);
    merged->merged = true;
    td_sum_release(*sum);
    *sum = merged;
    return TD_OK;
}

td_status td_sum_add(td_job *job, td_sum **sum, td_tensor *term) {
    /* A term without rows is left out, so that its shape cannot make the sum dense. */
    if (*sum && is_empty(term))
        return TD_OK;
    td_sum *earlier = *sum && is_empty((*sum)->term) ? NULL : *sum, *longer = NULL;
    TD_TRY(extend(job, earlier, term, &longer));
    bool must_merge = earlier && (!is_sparse(term) || longer->credit < 0);
    td_status status = must_merge ? merge(job, &longer) : TD_OK;
    if (status != TD_OK) {
        td_sum_release(longer);
        return status;
    }
    td_sum_release(*sum);
    *sum = longer;
    return TD_OK;
}

td_status td_sum_read(td_job *job, td_sum **sum, td_dtype dtype, td_tensor **value) {
    if (!(*sum)->merged)
        TD_TRY(merge(job, sum));
    td_tensor *total = (*sum)->term, *elements = NULL, *rounded = NULL;
    if (total->dtype == dtype || total->kind == TD_ARRAY) {
        *value = td_tensor_retain(total);
        return TD_OK;
    }
    TD_TRY(td_tensor_view(job, total, &total->shape, &elements));
    td_status status = td_op_run(job, "Cast", TD_ATTRS(TD_INT("to", td_dtype_to_onnx(dtype))),
                                 &elements, 1, total->rows ? &rounded : value);
    if (rounded)
        status = td_tensor_row_sparse(job, total->rows, rounded, total->height, value);
    td_tensor_release(elements);
    td_tensor_release(rounded);
    return status;
}
