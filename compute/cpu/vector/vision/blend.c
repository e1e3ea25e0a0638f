#include "compute/cpu/vector/vision/blend.h"

#include "compute/cpu/vector/vector.h"

static void mix(void *to, const void *a, double a_weight, const void *b, double b_weight,
                int64_t count) {
    const float *u = a, *v = b;
    float *y = to;
    td_vec p = td_vec_splat((float)a_weight), q = td_vec_splat((float)b_weight);
    for (; count >= TD_LANES; count -= TD_LANES, u += TD_LANES, v += TD_LANES, y += TD_LANES)
        td_vec_store(y, td_vec_fma(td_vec_load(u), p, td_vec_load(v) * q));
    int rest = (int)count;
    if (rest > 0)
        td_vec_store_part(
            y, td_vec_fma(td_vec_load_part(u, rest), p, td_vec_load_part(v, rest) * q), rest);
}

const td_blend_routines TD_VARIANT(td_blend) = {mix};
