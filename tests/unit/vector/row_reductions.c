/* The row routines, against their formulas in double. */
#include "compute/cpu/vector/row_reductions.h"
#include "fenced.h"

#define EXPECT(actual, expected)                                                                   \
    EXPECT_NEAR(actual, expected, 1e-5, 1e-5, "length %d, on %s", (int)length, td_isa_name(isa))

static double fold(td_reduction kind, const float *x, int64_t count, int64_t stride) {
    double total = x[0];
    for (int64_t i = 1; i < count; i++) {
        double next = x[i * stride];
        if (kind == TD_REDUCE_MAX)
            total = fmax(total, next);
        else if (kind == TD_REDUCE_MIN)
            total = fmin(total, next);
        else
            total = kind == TD_REDUCE_PRODUCT ? total * next : total + next;
    }
    return total;
}

Test(rows, lines_and_columns_fold_at_every_length) {
    float *ends[] = {fence(), fence()};
    EACH_ISA(isa) EACH_LENGTH(length) {
        for (td_reduction kind = 0; kind <= TD_REDUCE_PRODUCT; kind++) {
            const float *x = noise(ends[0], length, 2.5F);
            EXPECT(td_vector_rows(isa)->reduce_line(kind, x, length), fold(kind, x, length, 1));

            int64_t rows = 1 + (length % 9), stride = length + 2;
            float *y = ends[1] - length;
            x = noise(ends[0], ((rows - 1) * stride) + length, 2);
            td_vector_rows(isa)->reduce_rows(kind, y, x, rows, length, stride);
            for (int64_t i = 0; i < length; i++)
                EXPECT(y[i], fold(kind, x + i, rows, stride));
        }
    }
}

Test(rows, a_nan_anywhere_in_a_line_reaches_the_result) {
    float *ends[] = {fence(), fence()};
    EACH_ISA(isa) EACH_LENGTH(length) for (int64_t at = 0; at < length; at++) {
        float *x = noise(ends[0], length, 1), *y = ends[1] - length;
        x[at] = NAN;
        EXPECT(td_vector_rows(isa)->reduce_line(TD_REDUCE_MAX, x, length), NAN);
        EXPECT(td_vector_rows(isa)->reduce_line(TD_REDUCE_MIN, x, length), NAN);
        td_vector_rows(isa)->softmax(y, x, length, 1);
        EXPECT(y[0], NAN);
    }
}

Test(rows, softmax_and_its_kin_are_right_at_every_length) {
    float *ends[] = {fence(), fence(), fence(), fence()};
    EACH_ISA(isa) EACH_LENGTH(length) {
        const td_row_routines *routines = td_vector_rows(isa);
        float *x = noise(ends[0], length, 5), *dy = noise(ends[1], length, 1);
        float *y = ends[2] - length, *z = ends[3] - length;
        double sum = 0, expected_dy = 0;
        for (int64_t i = 0; i < length; i++) {
            x[i] -= 200; /* so that a padding of zeros would be noticed */
            sum += exp(x[i]);
            expected_dy += exp(x[i]) * dy[i];
        }
        EXPECT(routines->cross_entropy(x, length, length / 2), log(sum) - x[length / 2]);
        routines->softmax(y, x, length, 1);
        routines->log_softmax(z, x, length);
        for (int64_t i = 0; i < length; i++) {
            EXPECT(y[i], exp(x[i]) / sum);
            EXPECT(z[i], x[i] - log(sum));
        }
        routines->softmax_gradient(z, dy, y, length);
        for (int64_t i = 0; i < length; i++)
            EXPECT(z[i], (dy[i] - (expected_dy / sum)) * y[i]);
    }
}

/* Element i of the normalised row, once element `moved` has had `step` added. */
static double standard(const td_norm *norm, const float *x, int64_t i, int64_t moved, double step) {
    double sum = step, squares = (2 * x[moved] * step) + (step * step), n = (double)norm->length;
    for (int64_t k = 0; k < norm->length; k++) {
        sum += x[k];
        squares += (double)x[k] * x[k];
    }
    double mean = norm->centered ? sum / n : 0;
    return (x[i] + (i == moved ? step : 0) - mean) /
           sqrt((squares / n) - (mean * mean) + norm->epsilon);
}

Test(rows, norms_and_their_gradients_are_right_at_every_length) {
    float *ends[] = {fence(), fence(), fence(), fence(), fence(), fence()};
    EACH_ISA(isa) EACH_LENGTH(length) for (int centered = 0; centered < 2; centered++) {
        td_norm norm = {1, length, 0.125, centered};
        const float *x = noise(ends[0], length, 2), *scale = noise(ends[1], length, 1);
        const float *dy = noise(ends[2], length, 1), *bias = dy;
        float *y = ends[3] - length;
        td_vector_rows(isa)->normalize(&norm, y, x, scale, bias);
        for (int64_t i = 0; i < length; i++)
            EXPECT(y[i], (standard(&norm, x, i, 0, 0) * scale[i]) + bias[i]);

        float *scale_sums = noise(ends[4], length, 0), *bias_sums = noise(ends[5], length, 0);
        td_vector_rows(isa)->normalize_gradient(
            &norm, &(td_norm_gradient_row){dy, x, scale, y, scale_sums, bias_sums});
        double rise = 0, step = 1e-5;
        int64_t last = length - 1;
        for (int64_t i = 0; i < length; i++) {
            EXPECT(scale_sums[i], dy[i] * standard(&norm, x, i, 0, 0));
            EXPECT(bias_sums[i], dy[i]);
            rise += (standard(&norm, x, i, last, step) - standard(&norm, x, i, last, -step)) *
                    dy[i] * scale[i];
        }
        EXPECT(y[last], rise / (2 * step));
    }
}
