/* LayerNorm, RmsNorm and their gradients. */
#include "compute/core/kernel.h"
#include "compute/cpu/vector/row_reductions.h"

#include <string.h>

typedef struct {
    double mean, inverse_deviation;
} statistics;

static statistics measure(const td_norm *norm, const double *x) {
    double sum = 0, squares = 0, length = (double)norm->length;
    for (int64_t i = 0; norm->centered && i < norm->length; i++)
        sum += x[i];
    double mean = sum / length;
    for (int64_t i = 0; i < norm->length; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    return (statistics){mean, 1 / sqrt((squares / length) + norm->epsilon)};
}

static void normalize_reference(const td_norm *norm, double *y, const double *x,
                                const double *scale, const double *bias) {
    statistics row = measure(norm, x);
    for (int64_t i = 0; i < norm->length; i++)
        y[i] = ((x[i] - row.mean) * row.inverse_deviation * (scale ? scale[i] : 1)) +
               (bias ? bias[i] : 0);
}

static void gradient_reference(const td_norm *norm, const td_norm_gradient_row *operands) {
    const double *dy = operands->dy, *x = operands->x, *scale = operands->scale;
    double *dx = operands->dx, *scale_sums = operands->scale_sums, *bias_sums = operands->bias_sums;
    statistics row = measure(norm, x);
    double shift = 0, stretch = 0, length = (double)norm->length;
    for (int64_t i = 0; i < norm->length; i++) {
        double standard = (x[i] - row.mean) * row.inverse_deviation;
        double scaled = dy[i] * (scale ? scale[i] : 1);
        shift += norm->centered ? scaled / length : 0;
        stretch += scaled * standard / length;
        if (scale_sums)
            scale_sums[i] += dy[i] * standard;
        if (bias_sums)
            bias_sums[i] += dy[i];
    }
    for (int64_t i = 0; dx && i < norm->length; i++) {
        double standard = (x[i] - row.mean) * row.inverse_deviation;
        double scaled = dy[i] * (scale ? scale[i] : 1);
        dx[i] = (scaled - shift - (standard * stretch)) * row.inverse_deviation;
    }
}

typedef struct {
    td_norm norm;
    const td_row_routines *routines; /* NULL for float64 */
    int64_t row_bytes;
    const td_tensor *inputs[3], *outputs[3];
} batch;

static td_status prepare_norm(td_call *call, void *memory) {
    td_norm *norm = memory;
    *norm = td_norm_of(call);
    return TD_OK;
}

static batch batch_of(td_call *call) {
    const td_norm *norm = call->state;
    td_dtype dtype = td_input(call, 0)->dtype;
    batch self = {.norm = *norm,
                  .routines = dtype == TD_FLOAT32 ? td_vector_rows(td_job_isa(call->job)) : NULL};
    self.row_bytes = self.norm.length * (int64_t)td_dtype_size(dtype);
    for (size_t i = 0; i < TD_COUNT_OF(self.inputs); i++) {
        self.inputs[i] = td_input(call, i);
        self.outputs[i] = td_output(call, i);
    }
    return self;
}

/* NULL if the tensor is absent. */
static void *row_of(const batch *self, const td_tensor *tensor, int64_t row) {
    return tensor ? (char *)tensor->data + (row * self->row_bytes) : NULL;
}

static void normalize_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const batch *self = context;
    const void *scale = row_of(self, self->inputs[1], 0), *bias = row_of(self, self->inputs[2], 0);
    for (int64_t row = first; row < end; row++) {
        const void *x = row_of(self, self->inputs[0], row);
        void *y = row_of(self, self->outputs[0], row);
        if (self->routines)
            self->routines->normalize(&self->norm, y, x, scale, bias);
        else
            normalize_reference(&self->norm, y, x, scale, bias);
    }
}

static void *cleared_row(const batch *self, const td_tensor *tensor, int64_t row) {
    return tensor ? memset(row_of(self, tensor, row), 0, (size_t)self->row_bytes) : NULL;
}

static void differentiate_part(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const batch *self = context;
    int64_t part = first / td_norm_part_rows(self->norm.length);
    td_norm_gradient_row operands = {
        .scale = row_of(self, self->inputs[2], 0),
        .scale_sums = cleared_row(self, self->outputs[1], part),
        .bias_sums = cleared_row(self, self->outputs[2], part),
    };
    for (int64_t row = first; row < end; row++) {
        operands.dy = row_of(self, self->inputs[0], row);
        operands.x = row_of(self, self->inputs[1], row);
        operands.dx = row_of(self, self->outputs[0], row);
        if (self->routines)
            self->routines->normalize_gradient(&self->norm, &operands);
        else
            gradient_reference(&self->norm, &operands);
    }
}

static td_status run_forward(td_call *call) {
    batch self = batch_of(call);
    return td_parallel_ranges(call->job, self.norm.rows, td_row_grain(self.norm.length),
                              normalize_rows, &self);
}

static td_status run_backward(td_call *call) {
    batch self = batch_of(call);
    return td_parallel_ranges(call->job, self.norm.rows, td_norm_part_rows(self.norm.length),
                              differentiate_part, &self);
}

static const td_kernel kernels[] = {
    TD_ROW_KERNELS("LayerNorm", run_forward, TD_PREPARE(prepare_norm, td_norm)),
    TD_ROW_KERNELS("RmsNorm", run_forward, TD_PREPARE(prepare_norm, td_norm)),
    TD_ROW_KERNELS("LayerNormGradient", run_backward, TD_PREPARE(prepare_norm, td_norm)),
    TD_ROW_KERNELS("RmsNormGradient", run_backward, TD_PREPARE(prepare_norm, td_norm)),
};
TD_REGISTER_KERNELS(kernels);
