#include "compute/cpu/vector/row_reductions.h"
#include "compute/cpu/vector/functions.h"

/* Within TD_EACH_VECTOR. */
#define LOAD(row) td_vec_load_some((row) + i, count, 0)
#define STORE(row, v) td_vec_store_some((row) + i, (v), count)
#define ONLY_ROW(v) (count == TD_LANES ? (v) : td_vec_keep(td_vec_first_lanes(count), (v)))

/* Calls an inline function with its reduction as a constant. */
#define SPECIALIZE(function, kind, ...)                                                            \
    ((kind) == TD_REDUCE_MAX       ? function(TD_REDUCE_MAX, __VA_ARGS__)                          \
     : (kind) == TD_REDUCE_MIN     ? function(TD_REDUCE_MIN, __VA_ARGS__)                          \
     : (kind) == TD_REDUCE_PRODUCT ? function(TD_REDUCE_PRODUCT, __VA_ARGS__)                      \
                                   : function(TD_REDUCE_SUM, __VA_ARGS__))

TD_INLINE float identity(td_reduction kind) {
    return kind == TD_REDUCE_MAX   ? -INFINITY
           : kind == TD_REDUCE_MIN ? INFINITY
                                   : (float)(kind == TD_REDUCE_PRODUCT);
}

TD_INLINE td_vec combine(td_reduction kind, td_vec a, td_vec b) {
    return kind == TD_REDUCE_MAX       ? td_vec_larger(a, b)
           : kind == TD_REDUCE_MIN     ? td_vec_smaller(a, b)
           : kind == TD_REDUCE_PRODUCT ? a * b
                                       : a + b;
}

/* Four totals that take turns, so that no step waits for the one before. */
typedef struct {
    td_vec next, second, third, fourth;
} totals;

TD_INLINE totals start_totals(float value) {
    td_vec v = td_vec_splat(value);
    return (totals){v, v, v, v};
}

/* `updated` is the new value of `next`. */
TD_INLINE void rotate(totals *t, td_vec updated) {
    *t = (totals){t->second, t->third, t->fourth, updated};
}

TD_INLINE float finish(td_reduction kind, totals t) {
    td_vec v = combine(kind, combine(kind, t.next, t.second), combine(kind, t.third, t.fourth));
    if (TD_LANES > 8)
        v = combine(kind, v, TD_VEC_SWAP(v, 8));
    if (TD_LANES > 4)
        v = combine(kind, v, TD_VEC_SWAP(v, 4));
    v = combine(kind, v, TD_VEC_SWAP(v, 2));
    return combine(kind, v, TD_VEC_SWAP(v, 1))[0];
}

TD_INLINE float fold_line(td_reduction kind, const float *x, int64_t length) {
    totals t = start_totals(identity(kind));
    TD_EACH_VECTOR(
        length, rotate(&t, combine(kind, t.next, td_vec_load_some(x + i, count, identity(kind)))));
    return finish(kind, t);
}

TD_INLINE void fold_rows(td_reduction kind, float *y, const float *x, int64_t rows, int64_t columns,
                         int64_t stride) {
    _Alignas(td_vec) float folded[TD_REDUCE_COLUMNS];
    for (int64_t i = 0; i < columns; i += TD_LANES)
        td_vec_store(folded + i, td_vec_splat(identity(kind)));
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4) {
        const float *a = x + (row * stride), *b = a + stride, *c = b + stride, *d = c + stride;
        TD_EACH_VECTOR(columns, {
            td_vec four =
                combine(kind, combine(kind, LOAD(a), LOAD(b)), combine(kind, LOAD(c), LOAD(d)));
            td_vec_store(folded + i, combine(kind, td_vec_load(folded + i), four));
        });
    }
    for (; row < rows; row++) {
        const float *a = x + (row * stride);
        TD_EACH_VECTOR(columns,
                       td_vec_store(folded + i, combine(kind, td_vec_load(folded + i), LOAD(a))));
    }
    TD_EACH_VECTOR(columns, STORE(y, td_vec_load(folded + i)));
}

static float reduce_line(td_reduction kind, const float *x, int64_t length) {
    return SPECIALIZE(fold_line, kind, x, length);
}

static void reduce_rows(td_reduction kind, float *y, const float *x, int64_t rows, int64_t columns,
                        int64_t stride) {
    SPECIALIZE(fold_rows, kind, y, x, rows, columns, stride);
}

static void column_moments(float *means, float *squares, const float *x, int64_t rows,
                           int64_t columns, int64_t stride) {
    reduce_rows(TD_REDUCE_SUM, means, x, rows, columns, stride);
    TD_EACH_VECTOR(columns, {
        const td_vec mean = LOAD(means) / (float)rows;
        td_vec sum = td_vec_zero();
        for (int64_t row = 0; row < rows; row++) {
            td_vec deviation = LOAD(x + (row * stride)) - mean;
            sum = td_vec_fma(deviation, deviation, sum);
        }
        STORE(means, mean);
        STORE(squares, sum);
    });
}

/* The row's largest element. This may miss a NaN, but the exponentials then carry that NaN on. */
TD_INLINE float top_of(const float *x, int64_t length) {
    totals t = start_totals(-INFINITY);
    TD_EACH_VECTOR(length,
                   rotate(&t, td_vec_max(t.next, td_vec_load_some(x + i, count, -INFINITY))));
    return td_vec_max_lanes(
        td_vec_max(td_vec_max(t.next, t.second), td_vec_max(t.third, t.fourth)));
}

TD_INLINE td_vec exp_below(const float *x, int count, float top) {
    return td_vec_exp_nonpositive(td_vec_load_some(x, count, -INFINITY) - top);
}

static void softmax(float *y, const float *x, int64_t length, float factor) {
    float top = top_of(x, length);
    td_vec sum = td_vec_zero(), last = sum;
    TD_EACH_VECTOR(length, {
        last = exp_below(x + i, count, top);
        sum += last;
        if (count == TD_LANES)
            STORE(y, last);
    });
    factor /= td_vec_sum_lanes(sum);
    TD_EACH_VECTOR(length, STORE(y, (count == TD_LANES ? LOAD(y) : last) * factor));
}

TD_INLINE float log_sum_exp_below(const float *x, int64_t length, float top) {
    td_vec sum = td_vec_zero();
    TD_EACH_VECTOR(length, sum += exp_below(x + i, count, top));
    return logf(td_vec_sum_lanes(sum));
}

static void log_softmax(float *y, const float *x, int64_t length) {
    float top = top_of(x, length), rest = log_sum_exp_below(x, length, top);
    TD_EACH_VECTOR(length, STORE(y, (LOAD(x) - top) - rest));
}

static float cross_entropy(const float *x, int64_t length, int64_t label) {
    float top = top_of(x, length);
    return log_sum_exp_below(x, length, top) - (x[label] - top);
}

static void softmax_gradient(float *dx, const float *dy, const float *y, int64_t length) {
    totals t = start_totals(0);
    TD_EACH_VECTOR(length, rotate(&t, td_vec_fma(LOAD(dy), LOAD(y), t.next)));
    float expected = finish(TD_REDUCE_SUM, t);
    TD_EACH_VECTOR(length, STORE(dx, (LOAD(dy) - expected) * LOAD(y)));
}

typedef struct {
    float mean, inverse_deviation;
} statistics;

/* In two passes, since a mean that is large beside the spread would cancel a sum of squares. */
TD_INLINE statistics measure(const td_norm *norm, const float *x) {
    int64_t length = norm->length;
    float mean = norm->centered ? fold_line(TD_REDUCE_SUM, x, length) / (float)length : 0;
    totals t = start_totals(0);
    TD_EACH_VECTOR(length, {
        td_vec deviation = ONLY_ROW(LOAD(x) - mean);
        rotate(&t, td_vec_fma(deviation, deviation, t.next));
    });
    float variance = finish(TD_REDUCE_SUM, t) / (float)length;
    return (statistics){mean, 1 / sqrtf(variance + (float)norm->epsilon)};
}

#define STANDARD(x, row) ((LOAD(x) - (row).mean) * (row).inverse_deviation)

static void normalize(const td_norm *norm, float *y, const float *x, const float *scale,
                      const float *bias) {
    int64_t length = norm->length;
    statistics row = measure(norm, x);
    if (scale && bias)
        TD_EACH_VECTOR(length, STORE(y, td_vec_fma(STANDARD(x, row), LOAD(scale), LOAD(bias))));
    else if (scale)
        TD_EACH_VECTOR(length, STORE(y, STANDARD(x, row) * LOAD(scale)));
    else
        TD_EACH_VECTOR(length, STORE(y, bias ? STANDARD(x, row) + LOAD(bias) : STANDARD(x, row)));
}

static void normalize_gradient(const td_norm *norm, const td_norm_gradient_row *operands) {
    const float *dy = operands->dy, *x = operands->x, *scale = operands->scale;
    float *dx = operands->dx, *scale_sums = operands->scale_sums, *bias_sums = operands->bias_sums;
    int64_t length = norm->length;
    statistics row = measure(norm, x);
    td_vec sum = td_vec_zero(), product = sum;
    TD_EACH_VECTOR(length, {
        td_vec given = LOAD(dy), standard = ONLY_ROW(STANDARD(x, row));
        td_vec scaled = scale ? given * LOAD(scale) : given;
        sum += scaled;
        product = td_vec_fma(scaled, standard, product);
        if (scale_sums)
            STORE(scale_sums, td_vec_fma(given, standard, LOAD(scale_sums)));
        if (bias_sums)
            STORE(bias_sums, LOAD(bias_sums) + given);
    });
    if (!dx)
        return;
    float shift = norm->centered ? td_vec_sum_lanes(sum) / (float)length : 0;
    float stretch = td_vec_sum_lanes(product) / (float)length;
    TD_EACH_VECTOR(length, {
        td_vec scaled = scale ? LOAD(dy) * LOAD(scale) : LOAD(dy);
        STORE(dx, (scaled - shift - (STANDARD(x, row) * stretch)) * row.inverse_deviation);
    });
}

const td_row_routines TD_VARIANT(td_vector_rows) = {
    .reduce_line = reduce_line,
    .reduce_rows = reduce_rows,
    .column_moments = column_moments,
    .softmax = softmax,
    .log_softmax = log_softmax,
    .softmax_gradient = softmax_gradient,
    .cross_entropy = cross_entropy,
    .normalize = normalize,
    .normalize_gradient = normalize_gradient,
};
