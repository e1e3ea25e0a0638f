/* RotatePairs (compute/ops/nn/rotary.c). Its reference is the same rotation in plain ops. */
#include "compute/cpu/vector/rotary.h"

#include "compute/core/kernel.h"

#include <string.h>

enum { TILE_ELEMENTS = 32768 };

/* A row is one head of one token. */
typedef struct {
    int64_t width, pairs, length;
    int64_t rows_per_sample;
    int64_t rows_per_token; /* of those that follow one another: 1 if the heads are outside */
    bool shares_angles;     /* all samples have the same */
    bool interleaved;
} rotary_state;

typedef struct {
    const rotary_state *state;
    td_rotate_function *rotate;
    const float *x, *cosines, *sines;
    float *y;
} rotary_work;

static td_status prepare_rotary(td_call *call, void *memory) {
    rotary_state *state = memory;
    const td_shape *x = &td_input(call, 0)->shape, *angles = &td_input(call, 1)->shape;
    state->rows_per_token = x->rank == 3 ? td_attr_int(call->attrs, "num_heads") : 1;
    state->width = x->sizes[x->rank - 1] / state->rows_per_token;
    state->rows_per_sample = td_shape_product(x, 1, x->rank) / state->width;
    state->shares_angles = angles->sizes[0] == 1;
    state->length = angles->sizes[1];
    state->pairs = angles->sizes[2];
    state->interleaved = td_attr_int(call->attrs, "interleaved");
    return TD_OK;
}

static void rotate_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const rotary_work *work = context;
    const rotary_state *s = work->state;
    const int64_t rotated = 2 * s->pairs;
    for (int64_t row = first; row < end; row++) {
        int64_t sample = s->shares_angles ? 0 : row / s->rows_per_sample;
        int64_t angle = ((sample * s->length) + (row / s->rows_per_token % s->length)) * s->pairs;
        const float *x = work->x + (row * s->width);
        float *y = work->y + (row * s->width);
        work->rotate(y, x, work->cosines + angle, work->sines + angle, s->pairs);
        if (rotated < s->width)
            memcpy(y + rotated, x + rotated, (size_t)(s->width - rotated) * sizeof *y);
    }
}

static td_status run_rotary(td_call *call) {
    const rotary_state *state = call->state;
    const td_rotary_routines *routines = td_rotary(td_job_isa(call->job));
    rotary_work work = {.state = state,
                        .rotate = state->interleaved ? routines->neighbours : routines->halves,
                        .x = td_input(call, 0)->data,
                        .cosines = td_input(call, 1)->data,
                        .sines = td_input(call, 2)->data,
                        .y = td_output(call, 0)->data};
    int64_t rows = td_tensor_count(td_output(call, 0)) / state->width;
    return td_parallel_ranges(call->job, rows, TD_MAX(1, TILE_ELEMENTS / state->width), rotate_rows,
                              &work);
}

static const td_kernel kernels[] = {
    {"RotatePairs", TD_ONLY(TD_FLOAT32), run_rotary, TD_PREPARE(prepare_rotary, rotary_state)},
};
TD_REGISTER_KERNELS(kernels);
