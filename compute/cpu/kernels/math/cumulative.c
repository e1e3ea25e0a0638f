/* Accumulate. Each total needs the one before, so long lines are taken a stretch at a time, with
 * all the lines side by side. */
#include "compute/core/kernel.h"
#include "compute/core/rounding.h"
#include "compute/ops/math/reduce.h"

enum { TILE = 16384, STRIP = 64 };

typedef struct {
    td_reduction kind;
    td_lines lines;
    bool exclusive, reverse, is_real;
    int64_t strips; /* of STRIP neighbouring lines */

    /* Set by each run, in its own copy. */
    const void *x;
    void *y;
    int64_t first_step, end_step; /* the stretch of the lines that is in hand */
} scan;

static double next_real(td_reduction kind, double total, double x) {
    if (kind != TD_REDUCE_LOG_SUM_EXP)
        return kind == TD_REDUCE_SUM ? total + x : total * x;
    double top = TD_LARGER(total, x);
    return isinf(top) ? top : top + log1p(exp(-fabs(total - x)));
}

/* Sets the total at `at` from the one at `before`, which is negative at the start of a line. */
static void advance(const scan *self, int64_t at, int64_t before) {
    int64_t term = self->exclusive ? before : at;
    bool multiplies = self->kind == TD_REDUCE_PRODUCT;
    if (self->is_real) {
        const double *x = self->x;
        double *y = self->y;
        if (before >= 0)
            y[at] = next_real(self->kind, y[before], x[term]);
        else if (self->exclusive)
            y[at] = self->kind == TD_REDUCE_LOG_SUM_EXP ? -INFINITY : (double)multiplies;
        else
            y[at] = x[at];
        return;
    }
    const uint64_t *x = self->x;
    uint64_t *y = self->y;
    if (before >= 0)
        y[at] = multiplies ? y[before] * x[term] : y[before] + x[term];
    else
        y[at] = self->exclusive ? multiplies : x[at];
}

static void scan_strips(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const scan self = *(const scan *)context;
    int64_t stride = self.reverse ? -self.lines.inner : self.lines.inner;
    for (int64_t item = first; item < end; item++) {
        int64_t column = item % self.strips * STRIP;
        int64_t columns = TD_MIN(STRIP, self.lines.inner - column);
        int64_t row =
            (item / self.strips * self.lines.length) + (self.reverse ? self.lines.length - 1 : 0);
        for (int64_t step = self.first_step; step < self.end_step; step++) {
            int64_t start = (row * self.lines.inner) + column + (step * stride);
            for (int64_t at = start; at < start + columns; at++)
                advance(&self, at, step ? at - stride : -1);
        }
    }
}

static td_status prepare_scan(td_call *call, void *memory) {
    scan *state = memory;
    const td_tensor *x = td_input(call, 0);
    int axis = (int)td_attr_int(call->attrs, "axis");
    state->kind = td_reduction_of(call->attrs);
    state->lines = td_lines_of(&x->shape, axis, axis + 1);
    state->exclusive = td_attr_int(call->attrs, "exclusive");
    state->reverse = td_attr_int(call->attrs, "reverse");
    state->is_real = td_dtype_in(x->dtype, TD_FLOATS);
    state->strips = td_divide_up(state->lines.inner, STRIP);
    return TD_OK;
}

static td_status run_scan(td_call *call) {
    scan self = *(const scan *)call->state;
    self.x = td_input(call, 0)->data;
    self.y = td_output(call, 0)->data;
    int64_t columns = TD_MIN(STRIP, self.lines.inner);
    int64_t steps = TD_MIN(self.lines.length, TILE / columns);
    for (; self.first_step < self.lines.length; self.first_step = self.end_step) {
        self.end_step = TD_MIN(self.first_step + steps, self.lines.length);
        TD_TRY(td_job_poll(call->job));
        TD_TRY(td_parallel_ranges(call->job, self.lines.outer * self.strips,
                                  TILE / (steps * columns), scan_strips, &self));
    }
    return TD_OK;
}

static const td_kernel kernels[] = {
    {"Accumulate", TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64), run_scan,
     TD_PREPARE(prepare_scan, scan)},
    {"Accumulate", TD_FLOATS, run_scan, TD_REFERENCE, .computes_in = TD_FLOAT64,
     TD_PREPARE(prepare_scan, scan)},
};
TD_REGISTER_KERNELS(kernels);
