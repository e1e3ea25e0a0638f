/* The fast Fourier transform, in float64. A length that is not a power of two uses Bluestein's
 * algorithm: jk = (j^2 + k^2 - (j - k)^2) / 2 makes the transform a convolution, which can be
 * padded to a power of two. */
#include "compute/core/kernel.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#define POINTS_PER_TILE 8192

typedef double complex_number __attribute__((vector_size(16))); /* real and imaginary */

typedef struct {
    int64_t length, padded;
    double sign;           /* of the exponent */
    complex_number *roots; /* [padded / 2]: e^(-2 pi i k / padded) */
    complex_number *chirp; /* [length]: e^(sign pi i k^2 / length); NULL if `padded` is `length` */
    complex_number *response; /* [padded]: the bit-reversed spectrum of the chirp's conjugate */
    const double *from;
    double *to;
    td_job *job; /* to poll, when rows are too long for a tile */
    td_status status;
} transform;

static inline complex_number times(complex_number a, complex_number b) {
    return (a * b[0]) + ((complex_number){-a[1], a[0]} * b[1]);
}

static inline complex_number conjugate(complex_number a) {
    return a * (complex_number){1, -1};
}

static bool may_go_on(transform *t) {
    if (t->job && t->status == TD_OK)
        t->status = td_job_poll(t->job);
    return t->status == TD_OK;
}

static void forward_to_bit_reversed(transform *t, complex_number *x) {
    for (int64_t half = t->padded / 2, step = 1; half > 0 && may_go_on(t); half /= 2, step *= 2) {
        for (complex_number *low = x; low < x + t->padded; low += 2 * half) {
            for (int64_t k = 0; k < half; k++) {
                complex_number difference = low[k] - low[half + k];
                low[k] += low[half + k];
                low[half + k] = times(difference, t->roots[k * step]);
            }
        }
    }
}

/* Its results are too large by a factor of `padded`. */
static void inverse_from_bit_reversed(transform *t, complex_number *x) {
    for (int64_t half = 1, step = t->padded / 2; step > 0 && may_go_on(t); half *= 2, step /= 2) {
        for (complex_number *low = x; low < x + t->padded; low += 2 * half) {
            for (int64_t k = 0; k < half; k++) {
                complex_number turned = times(low[half + k], conjugate(t->roots[k * step]));
                low[half + k] = low[k] - turned;
                low[k] += turned;
            }
        }
    }
}

/* Adds 1 to an index whose bits are reversed, so that the carry moves down from the top bit. */
static inline int64_t next_bit_reversed(int64_t index, int64_t length) {
    for (int64_t bit = length / 2; bit > 0; bit /= 2) {
        index ^= bit;
        if (index & bit)
            break;
    }
    return index;
}

static void transform_row(transform *t, int64_t row, complex_number *x) {
    size_t bytes = (size_t)t->length * sizeof(complex_number);
    double *to = t->to + (2 * row * t->length);
    memcpy(x, t->from + (2 * row * t->length), bytes);
    if (!t->chirp) {
        forward_to_bit_reversed(t, x);
        /* The inverse has the same values at the opposite frequencies. */
        for (int64_t i = 0, k = 0; i < t->length; i++) {
            memcpy(to + (2 * (t->sign < 0 ? k : -k & (t->length - 1))), &x[i],
                   sizeof(complex_number));
            k = next_bit_reversed(k, t->length);
        }
        return;
    }
    for (int64_t i = 0; i < t->padded; i++)
        x[i] = i < t->length ? times(x[i], t->chirp[i]) : (complex_number){0};
    forward_to_bit_reversed(t, x);
    for (int64_t i = 0; i < t->padded; i++)
        x[i] = times(x[i], t->response[i]);
    inverse_from_bit_reversed(t, x);
    for (int64_t i = 0; i < t->length; i++)
        x[i] = times(x[i], t->chirp[i]);
    memcpy(to, x, bytes);
}

static void transform_rows(void *context, int64_t first, int64_t end, void *scratch) {
    for (int64_t row = first; row < end; row++)
        transform_row(context, row, scratch);
}

static complex_number turn(double angle) {
    return (complex_number){cos(angle), sin(angle)};
}

static void fill_roots(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const transform *t = context;
    for (int64_t k = first; k < end; k++) {
        t->roots[k] = turn(-2 * M_PI * (double)k / (double)t->padded);
        if (!t->chirp)
            continue;
        complex_number wave = {0};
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

typedef struct {
    int64_t rows, length, padded;
    double sign;
} fourier_state;

static td_status prepare_fourier(td_call *call, void *memory) {
    fourier_state *state = memory;
    const td_tensor *x = td_input(call, 0);
    assert(x);
    const int64_t *sizes = x->shape.sizes;
    *state = (fourier_state){.rows = sizes[0],
                             .length = sizes[1],
                             .padded = padded_length(sizes[1]),
                             .sign = td_attr_int(call->attrs, "inverse") ? 1 : -1};
    return TD_OK;
}

/* The roots, the chirp, its response, and one row. */
static size_t fourier_workspace(td_call *call) {
    const fourier_state *state = call->state;
    return 3 * (size_t)state->padded * sizeof(complex_number);
}

static td_status run_fourier(td_call *call) {
    const fourier_state *state = call->state;
    int64_t rows = state->rows, length = state->length, padded = state->padded;
    complex_number *space = call->workspace;
    transform t = {.length = length,
                   .padded = padded,
                   .sign = state->sign,
                   .roots = space,
                   .chirp = padded > length ? space + (padded / 2) : NULL,
                   .response = space + padded,
                   .from = td_input(call, 0)->data,
                   .to = td_output(call, 0)->data,
                   .job = call->job};
    TD_TRY(td_parallel_ranges(call->job, padded / 2, POINTS_PER_TILE, fill_roots, &t));
    if (t.chirp)
        forward_to_bit_reversed(&t, t.response);
    if (t.status == TD_OK && (size_t)padded * sizeof(complex_number) <= TD_SCRATCH_BYTES) {
        t.job = NULL;
        return td_parallel_ranges(call->job, rows, TD_MAX(1, POINTS_PER_TILE / padded),
                                  transform_rows, &t);
    }
    for (int64_t row = 0; row < rows && t.status == TD_OK; row++)
        transform_row(&t, row, space + (2 * padded));
    return t.status;
}

static const td_kernel kernels[] = {
    {"Fourier", TD_FLOATS, run_fourier, TD_REFERENCE, .computes_in = TD_FLOAT64,
     TD_PREPARE(prepare_fourier, fourier_state), .workspace = fourier_workspace},
};
TD_REGISTER_KERNELS(kernels);
