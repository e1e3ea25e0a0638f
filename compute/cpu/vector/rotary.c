#include "compute/cpu/vector/rotary.h"

#include "compute/cpu/vector/vector.h"

static void halves(float *y, const float *x, const float *cosines, const float *sines,
                   int64_t pairs) {
    for (int64_t i = 0; i < pairs; i += TD_LANES) {
        int count = (int)TD_MIN(TD_LANES, pairs - i);
        td_vec u = td_vec_load_some(x + i, count, 0), v = td_vec_load_some(x + pairs + i, count, 0);
        td_vec cosine = td_vec_load_some(cosines + i, count, 0);
        td_vec sine = td_vec_load_some(sines + i, count, 0);
        td_vec_store_some(y + i, (u * cosine) - (v * sine), count);
        td_vec_store_some(y + pairs + i, (u * sine) + (v * cosine), count);
    }
}

static void neighbours(float *y, const float *x, const float *cosines, const float *sines,
                       int64_t pairs) {
    for (int64_t i = 0; i < pairs; i++) {
        float u = x[2 * i], v = x[(2 * i) + 1], cosine = cosines[i], sine = sines[i];
        y[2 * i] = (u * cosine) - (v * sine);
        y[(2 * i) + 1] = (u * sine) + (v * cosine);
    }
}

const td_rotary_routines TD_VARIANT(td_rotary) = {halves, neighbours};
