#include "compute/cpu/vector/optimizer.h"

#include "compute/cpu/vector/vector.h"

#include <float.h>

enum { RUNS_AHEAD = 12, LINE_ELEMENTS = 16, PREFETCHED_ELEMENTS = 4 * LINE_ELEMENTS };

typedef struct {
    bool nesterov;
    float scale, decay, shrink, rate;
    float first_keep, first_gain, second_keep, second_gain, root_gain, epsilon;
} narrow_rule;

/* The moments of a weight that gets no gradient decay into subnormal numbers and stay there, and
 * many processors are a hundred times slower on those. */
TD_INLINE td_vec flush_subnormals(td_vec v) {
    return td_vec_keep(~(td_vec_abs(v) < FLT_MIN), v);
}

TD_INLINE void update_vector(const narrow_rule *rule, int states, td_vec *state, td_vec g) {
    td_vec w = state[TD_WEIGHTS];
    g *= rule->scale;
    if (rule->decay != 0) /* A mask may hold infinities, which 0 would turn into NaN. */
        g += rule->decay * w;
    if (states == 1) {
        state[TD_WEIGHTS] = w - (rule->rate * g);
        return;
    }
    td_vec m = (rule->first_keep * state[TD_FIRST_MOMENT]) + (rule->first_gain * g);
    state[TD_FIRST_MOMENT] = flush_subnormals(m);
    if (states == 2) {
        state[TD_WEIGHTS] = w - (rule->rate * (rule->nesterov ? g + (rule->first_keep * m) : m));
        return;
    }
    td_vec v = (rule->second_keep * state[TD_SECOND_MOMENT]) + (rule->second_gain * g * g);
    state[TD_SECOND_MOMENT] = v = flush_subnormals(v);
    if (states == TD_MAX_STATES)
        state[TD_PEAK_MOMENT] = v = td_vec_max(state[TD_PEAK_MOMENT], v);
    td_vec root = (rule->root_gain * td_vec_sqrt(v)) + rule->epsilon;
    state[TD_WEIGHTS] = (rule->shrink * w) - (rule->rate * (m / root));
}

TD_INLINE void update_run(const narrow_rule *rule, int states, float *const *data, int64_t first,
                          const float *gradient, int64_t length) {
    td_vec state[TD_MAX_STATES];
    int64_t at = 0;
    for (; at + TD_LANES <= length; at += TD_LANES) {
        TD_UNROLL
        for (int i = 0; i < states; i++)
            state[i] = td_vec_load(data[i] + first + at);
        update_vector(rule, states, state, td_vec_load(gradient + at));
        TD_UNROLL
        for (int i = 0; i < states; i++)
            td_vec_store(data[i] + first + at, state[i]);
    }
    int rest = (int)(length - at);
    if (rest == 0)
        return;
    TD_UNROLL
    for (int i = 0; i < states; i++)
        state[i] = td_vec_load_part(data[i] + first + at, rest);
    update_vector(rule, states, state, td_vec_load_part(gradient + at, rest));
    TD_UNROLL
    for (int i = 0; i < states; i++)
        td_vec_store_part(data[i] + first + at, state[i], rest);
}

/* The processor cannot guess the next row of a table, though it can follow a long one. */
TD_INLINE void prefetch_run(const float *start, int64_t length) {
    for (int64_t at = 0; at < TD_MIN(length, PREFETCHED_ELEMENTS); at += LINE_ELEMENTS)
        __builtin_prefetch(start + at);
}

TD_INLINE void update_runs(narrow_rule rule, int states, float *const *data, const float *gradient,
                           const td_update_run *runs, int64_t count, int64_t length) {
    for (int64_t run = 0; run < count; run++) {
        if (run + RUNS_AHEAD < count) {
            prefetch_run(gradient + runs[run + RUNS_AHEAD].gradient, length);
            for (int i = 0; i < states; i++)
                prefetch_run(data[i] + runs[run + RUNS_AHEAD].state, length);
        }
        update_run(&rule, states, data, runs[run].state, gradient + runs[run].gradient, length);
    }
}

static void update(const td_update_rule *rule, float *const *states, const float *gradient,
                   const td_update_run *runs, int64_t count, int64_t length) {
    narrow_rule narrow = {.nesterov = rule->nesterov,
                          .scale = (float)rule->scale,
                          .decay = (float)rule->decay,
                          .shrink = (float)rule->shrink,
                          .rate = (float)rule->rate,
                          .first_keep = (float)rule->first_keep,
                          .first_gain = (float)rule->first_gain,
                          .second_keep = (float)rule->second_keep,
                          .second_gain = (float)(1 - rule->second_keep),
                          .root_gain = (float)rule->root_gain,
                          .epsilon = (float)rule->epsilon};
    if (rule->states == 1)
        update_runs(narrow, 1, states, gradient, runs, count, length);
    else if (rule->states == 2)
        update_runs(narrow, 2, states, gradient, runs, count, length);
    else if (rule->states == 3)
        update_runs(narrow, 3, states, gradient, runs, count, length);
    else
        update_runs(narrow, TD_MAX_STATES, states, gradient, runs, count, length);
}

static float sum_of_squares(const float *x, int64_t count) {
    enum { CHAINS = 8, BLOCK = CHAINS * TD_LANES };
    td_vec sums[CHAINS] = {0}, total = td_vec_zero();
    int64_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK) {
        TD_UNROLL
        for (int64_t i = 0; i < CHAINS; i++) {
            td_vec v = td_vec_load(x + at + (i * TD_LANES));
            sums[i] = td_vec_fma(v, v, sums[i]);
        }
    }
    for (; at < count; at += TD_LANES) {
        td_vec v = td_vec_load_part(x + at, (int)TD_MIN(count - at, TD_LANES));
        total = td_vec_fma(v, v, total);
    }
    TD_UNROLL
    for (int i = 0; i < CHAINS; i++)
        total += sums[i];
    return td_vec_sum_lanes(total);
}

const td_optimizer_routines TD_VARIANT(td_optimizer_loops) = {update, sum_of_squares};
