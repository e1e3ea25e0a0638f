/* Determinants and cofactors, by Gaussian elimination with partial pivoting, in float64. */
#include "compute/core/kernel.h"

#include <float.h>
#include <math.h>
#include <string.h>

typedef struct {
    td_job *job;
    int64_t size;
    double *matrix;     /* a copy, which elimination destroys */
    double *inverse;    /* or NULL */
    double least_pivot; /* takes the place of a pivot of 0 */
    double determinant;
} elimination;

static void swap_rows(double *matrix, int64_t size, int64_t a, int64_t b) {
    for (int64_t j = 0; matrix && j < size; j++) {
        double kept = matrix[(a * size) + j];
        matrix[(a * size) + j] = matrix[(b * size) + j];
        matrix[(b * size) + j] = kept;
    }
}

static void subtract_row(double *matrix, int64_t size, int64_t to, int64_t from, int64_t first,
                         double factor) {
    for (int64_t j = first; matrix && j < size; j++)
        matrix[(to * size) + j] -= factor * matrix[(from * size) + j];
}

/* Brings a column's largest element, of those left, onto the diagonal, and returns it. */
static double choose_pivot(elimination *e, int64_t column) {
    int64_t n = e->size, best = column;
    for (int64_t i = column + 1; i < n; i++)
        if (fabs(e->matrix[(i * n) + column]) > fabs(e->matrix[(best * n) + column]))
            best = i;
    swap_rows(e->matrix, n, column, best);
    swap_rows(e->inverse, n, column, best);
    double *pivot = &e->matrix[(column * n) + column];
    if (*pivot == 0)
        *pivot = e->least_pivot;
    e->determinant *= best == column ? *pivot : -*pivot;
    return *pivot;
}

/* With an inverse to fill, it leaves the matrix diagonal, and each row of the inverse still to be
 * divided by that row's pivot. */
static td_status eliminate(elimination *e, const double *x) {
    int64_t n = e->size;
    memcpy(e->matrix, x, (size_t)(n * n) * sizeof(double));
    e->determinant = 1;
    for (int64_t column = 0; column < n; column++) {
        double pivot = choose_pivot(e, column);
        for (int64_t i = e->inverse ? 0 : column; pivot != 0 && i < n; i++) {
            if (i % 256 == 255)
                TD_TRY(td_job_poll(e->job));
            double factor = e->matrix[(i * n) + column] / pivot;
            if (i != column) {
                subtract_row(e->matrix, n, i, column, column, factor);
                subtract_row(e->inverse, n, i, column, 0, factor);
            }
        }
    }
    return TD_OK;
}

static elimination elimination_of(td_call *call) {
    const td_shape *shape = &td_input(call, 0)->shape;
    return (elimination){
        .job = call->job, .size = shape->sizes[shape->rank - 1], .matrix = call->workspace};
}

static size_t one_matrix(td_call *call) {
    int64_t n = elimination_of(call).size;
    return (size_t)TD_MAX(1, n * n) * sizeof(double);
}

static size_t two_matrices(td_call *call) {
    return 2 * one_matrix(call);
}

static td_status run_determinant(td_call *call) {
    elimination e = elimination_of(call);
    const double *x = td_input(call, 0)->data;
    double *y = td_output(call, 0)->data;
    for (int64_t i = 0; i < td_tensor_count(td_output(call, 0)); i++) {
        if (e.size > 8 || i % 1024 == 0)
            TD_TRY(td_job_poll(call->job));
        TD_TRY(eliminate(&e, x + (i * e.size * e.size)));
        y[i] = e.determinant;
    }
    return TD_OK;
}

/* The cofactors are the determinant times the transposed inverse. A singular matrix has no inverse,
 * but cofactors are continuous, so a pivot of 0 is replaced by one as small as a rounding error. */
static td_status run_cofactors(td_call *call) {
    elimination e = elimination_of(call);
    int64_t n = e.size;
    e.inverse = e.matrix + (n * n);
    const double *x = td_input(call, 0)->data, *end = x + td_tensor_count(td_input(call, 0));
    for (double *y = td_output(call, 0)->data; x < end; x += n * n, y += n * n) {
        TD_TRY(td_job_poll(call->job));
        e.least_pivot = FLT_MIN;
        for (int64_t i = 0; i < n * n; i++) {
            e.inverse[i] = i % (n + 1) == 0;
            e.least_pivot = fmax(e.least_pivot, DBL_EPSILON * fabs(x[i]));
        }
        TD_TRY(eliminate(&e, x));
        for (int64_t i = 0; i < n; i++)
            for (int64_t j = 0; j < n; j++)
                y[(j * n) + i] = e.inverse[(i * n) + j] * (e.determinant / e.matrix[(i * n) + i]);
    }
    return TD_OK;
}

static const td_kernel kernels[] = {
    {"Det", TD_FLOATS, run_determinant, TD_REFERENCE, .computes_in = TD_FLOAT64,
     .workspace = one_matrix},
    {"Cofactors", TD_FLOATS, run_cofactors, TD_REFERENCE, .computes_in = TD_FLOAT64,
     .workspace = two_matrices},
};
TD_REGISTER_KERNELS(kernels);
