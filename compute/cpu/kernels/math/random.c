/* RandomKey, RandomDraw and Quantile, from which the random ops are made. */
#include "compute/core/kernel.h"
#include "compute/core/random_key.h"
#include "compute/cpu/vector/draw.h"
#include "compute/ops/math/philox.h"

enum { TILE = 8192 }; /* a whole number of the generator's blocks */

static td_status prepare_key(td_call *call, void *memory) {
    uint64_t *index = memory;
    *index = (uint64_t)td_attr_int(call->attrs, "index");
    return TD_OK;
}

static td_status run_key(td_call *call) {
    const uint64_t *index = call->state;
    td_derive_key(td_input(call, 0)->data, *index, td_output(call, 0)->data);
    return TD_OK;
}

typedef struct {
    const int64_t *key;
    td_tensor *output;
    const td_draw_routines *routines;
} drawing;

static void draw_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const drawing *self = context;
    if (self->output->dtype == TD_FLOAT32) {
        self->routines->uniform((float *)self->output->data + first, self->key, (uint64_t)first / 4,
                                end - first);
        return;
    }
    double *y = self->output->data;
    for (int64_t at = first; at < end; at += 2) {
        td_random_block bits = td_philox(self->key, (uint64_t)at / 2);
        for (int i = 0; i < 2 && at + i < end; i++)
            y[at + i] = td_uniform_double(bits, i);
    }
}

static td_status run_draw(td_call *call) {
    drawing self = {td_input(call, 0)->data, td_output(call, 0),
                    td_vector_draw(td_job_isa(call->job))};
    return td_parallel_ranges(call->job, td_tensor_count(call->outputs[0]), TILE, draw_range,
                              &self);
}

typedef struct {
    const double *totals, *fractions;
    int64_t *positions;
    int64_t classes, samples;
    atomic_bool has_nan;
} search;

static void search_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    search *self = context;
    for (int64_t i = first; i < end; i++) {
        const double *totals = self->totals + (i / self->samples * self->classes);
        int64_t low = 0, high = self->classes - 1;
        double share = self->fractions[i] * totals[high];
        if (isnan(share))
            self->has_nan = true;
        while (low < high) {
            int64_t middle = low + ((high - low) / 2);
            if (totals[middle] > share)
                high = middle;
            else
                low = middle + 1;
        }
        self->positions[i] = low;
    }
}

static td_status run_quantile(td_call *call) {
    const td_tensor *totals = td_input(call, 0), *fractions = td_input(call, 1);
    search self = {.totals = totals->data,
                   .fractions = fractions->data,
                   .positions = td_output(call, 0)->data,
                   .classes = totals->shape.sizes[1],
                   .samples = fractions->shape.sizes[1]};
    TD_TRY(td_parallel_ranges(call->job, td_tensor_count(fractions), TILE, search_range, &self));
    if (self.has_nan)
        return TD_REFUSE(call, "a row's log-probabilities hold NaN or +inf, or are all -inf");
    return TD_OK;
}

static const td_kernel kernels[] = {
    {"RandomKey", TD_ONLY(TD_INT64), run_key, TD_PREPARE(prepare_key, uint64_t)},
    {"RandomDraw", TD_ONLY(TD_INT64), run_draw},
    {"Quantile", TD_ONLY(TD_FLOAT64), run_quantile},
};
TD_REGISTER_KERNELS(kernels);
