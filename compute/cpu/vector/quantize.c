#include "compute/cpu/vector/quantize.h"

#include "compute/cpu/vector/byte_lanes.h"
#include "compute/cpu/vector/functions.h"

enum { CHAINS = 4 };

static td_float_range find_range(const float *x, int64_t length) {
    td_vec lows[CHAINS] = {0}, highs[CHAINS] = {0};
    td_ivec has_nan = {0};
    for (; length >= (int64_t)CHAINS * TD_LANES; length -= (int64_t)CHAINS * TD_LANES) {
        td_vec sum = td_vec_zero(); /* of magnitudes, so it is NaN only if one of them is */
        TD_UNROLL
        for (int chain = 0; chain < CHAINS; chain++, x += TD_LANES) {
            const td_vec v = td_vec_load(x);
            lows[chain] = td_vec_min(v, lows[chain]);
            highs[chain] = td_vec_max(v, highs[chain]);
            sum = chain ? sum + td_vec_abs(v) : td_vec_abs(v);
        }
        has_nan |= td_vec_is_nan(sum);
    }
    td_vec low = td_vec_min(td_vec_min(lows[0], lows[1]), td_vec_min(lows[2], lows[3]));
    td_vec high = td_vec_max(td_vec_max(highs[0], highs[1]), td_vec_max(highs[2], highs[3]));
    TD_EACH_VECTOR(length, {
        const td_vec v = td_vec_load_some(x + i, count, 0);
        low = td_vec_min(v, low);
        high = td_vec_max(v, high);
        has_nan |= td_vec_is_nan(v);
    });
    return (td_float_range){-td_vec_max_lanes(-low),
                            td_vec_any(has_nan) ? NAN : td_vec_max_lanes(high)};
}

static void quantize(uint8_t *q, const float *x, int64_t length, float scale, uint8_t zero) {
    const float inverse = 1 / scale, offset = TD_ROUNDER + (float)zero;
    const td_vec low = td_vec_splat(-(float)zero), high = td_vec_splat((float)(UINT8_MAX - zero));
    TD_EACH_VECTOR(length, {
        td_vec steps = td_vec_rounded_quotient(td_vec_load_some(x + i, count, 0), scale, inverse);
        steps = td_vec_min(td_vec_max(steps, low), high);
        td_store_low_bytes(q + i, (td_ivec)(steps + offset), count);
    });
}

const td_quantize_routines TD_VARIANT(td_quantizing) = {find_range, quantize};
