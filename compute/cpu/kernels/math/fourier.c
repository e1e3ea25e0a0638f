/* The fast Fourier transform, in float64. A length that is not a power of two goes by Bluestein's
 * way: jk = (j^2 + k^2 - (j - k)^2) / 2 makes the transform a convolution, of any padded length. */
#include "compute/core/kernel.h"

#include <math.h>
#include <string.h>

#define POINTS_PER_TILE 8192

typedef double number __attribute__((vector_size(16))); /* real and imaginary */

typedef struct {
    int64_t length, padded;
    double sign;      /* of the exponent */
    number *roots;    /* [padded / 2]: e^(-2 pi i k / padded) */
    number *chirp;    /* [length]: e^(sign pi i k^2 / length); NULL if `padded` is `length` */
    number *response; /* [padded]: the scrambled spectrum of the chirp's conjugate */
    const double *from;
    double *to;
    td_job *job; /* to poll, when rows are too long for a tile */
    td_status status;
} transform;

static inline number times(number a, number b) {
    return (a * b[0]) + ((number){-a[1], a[0]} * b[1]);
}

static inline number conjugate(number a) {
    return a * (number){1, -1};
}

static bool may_go_on(transform *t) {
    if (t->job && t->status == TD_OK)
        t->status = td_job_poll(t->job);
    return t->status == TD_OK;
}

/* The forward transform, whose results are left in bit-reversed order. */
static void scramble(transform *t, number *x) {
    for (int64_t half = t->padded / 2, step = 1; half > 0 && may_go_on(t); half /= 2, step *= 2) {
        for (number *low = x; low < x + t->padded; low += 2 * half) {
            for (int64_t k = 0; k < half; k++) {
                number difference = low[k] - low[half + k];
                low[k] += low[half + k];
                low[half + k] = times(difference, t->roots[k * step]);
            }
        }
    }
}

/* Undoes that, but for a factor of `padded`. */
static void unscramble(transform *t, number *x) {
    for (int64_t half = 1, step = t->padded / 2; step > 0 && may_go_on(t); half *= 2, step /= 2) {
        for (number *low = x; low < x + t->padded; low += 2 * half) {
            for (int64_t k = 0; k < half; k++) {
                number turned = times(low[half + k], conjugate(t->roots[k * step]));
                low[half + k] = low[k] - turned;
                low[k] += turned;
            }
        }
    }
}

static void transform_row(transform *t, int64_t row, number *x) {
    size_t bytes = (size_t)t->length * sizeof(number);
    double *to = t->to + (2 * row * t->length);
    memcpy(x, t->from + (2 * row * t->length), bytes);
    if (!t->chirp) {
        scramble(t, x);
        /* The inverse has the same values at the opposite frequencies. */
        for (int64_t i = 0, k = 0; i < t->length; i++) {
            memcpy(to + (2 * (t->sign < 0 ? k : -k & (t->length - 1))), &x[i], sizeof(number));
            for (int64_t bit = t->length / 2; bit > 0 && !((k ^= bit) & bit);)
                bit /= 2;
        }
        return;
    }
    for (int64_t i = 0; i < t->padded; i++)
        x[i] = i < t->length ? times(x[i], t->chirp[i]) : (number){0};
    scramble(t, x);
    for (int64_t i = 0; i < t->padded; i++)
        x[i] = times(x[i], t->response[i]);
    unscramble(t, x);
    for (int64_t i = 0; i < t->length; i++)
        x[i] = times(x[i], t->chirp[i]);
    memcpy(to, x, bytes);
}

static void transform_rows(void *context, int64_t first, int64_t end, void *scratch) {
    for (int64_t row = first; row < end; row++)
        transform_row(context, row, scratch);
}

static number turn(double angle) {
    return (number){cos(angle), sin(angle)};
}

static void fill_roots(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const transform *t = context;
    for (int64_t k = first; k < end; k++) {
        t->roots[k] = turn(-2 * M_PI * (double)k / (double)t->padded);
        if (!t->chirp)
            continue;
        number wave = {0};
        if (k < t->length) {
            int64_t square = (int64_t)((__int128)k * k % (2 * (__int128)t->length));
            t->chirp[k] = turn(t->sign * M_PI * (double)square / (double)t->length);
            wave = conjugate(t->chirp[k]) / (double)t->padded;
        }
        t->response[k] = t->response[k > 0 ? t->padded - k : t->padded / 2] = wave;
    }
}

static int64_t padded_length(int64_t length) {
    int64_t padded = 1;
    while (padded < length)
        padded *= 2;
    return padded == length ? length : 2 * padded;
}

/* The roots, the chirp, its response, and one row. */
static size_t fourier_workspace(td_call *call) {
    return 3 * (size_t)padded_length(td_input(call, 0)->shape.sizes[1]) * sizeof(number);
}

static td_status run_fourier(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    int64_t rows = x->shape.sizes[0], length = x->shape.sizes[1], padded = padded_length(length);
    number *space = call->workspace;
    transform t = {.length = length,
                   .padded = padded,
                   .sign = td_attr_int(call->attrs, "inverse") ? 1 : -1,
                   .roots = space,
                   .chirp = padded > length ? space + (padded / 2) : NULL,
                   .response = space + padded,
                   .from = x->data,
                   .to = td_output(call, 0)->data,
                   .job = call->job};
    TD_TRY(td_parallel_ranges(call->job, padded / 2, POINTS_PER_TILE, fill_roots, &t));
    if (t.chirp)
        scramble(&t, t.response);
    if (t.status == TD_OK && (size_t)padded * sizeof(number) <= TD_SCRATCH_BYTES) {
        t.job = NULL;
        return td_parallel_ranges(call->job, rows, TD_MAX(1, POINTS_PER_TILE / padded),
                                  transform_rows, &t);
    }
    for (int64_t row = 0; row < rows && t.status == TD_OK; row++)
        transform_row(&t, row, space + (2 * padded));
    return t.status;
}

static const td_kernel kernels[] = {
    {"Fourier", TD_FLOATS, run_fourier, TD_REFERENCE, TD_FLOAT64, fourier_workspace},
};
TD_REGISTER_KERNELS(kernels);
