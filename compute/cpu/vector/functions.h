/* Elementary functions and activations of vectors, without branches or tables. Each keeps a NaN and
 * has the right limits at the infinities. The polynomials are minimax fits on the stated ranges. */
#pragma once

#include "compute/cpu/vector/vector.h"

#include <float.h>
#include <math.h>

#define TD_LOG2_E 1.44269504F
/* ln 2 in two parts; any exponent times the first is exact. */
#define TD_LN2_HIGH 0.693359375F
#define TD_LN2_LOW (-2.12194440e-4F)
/* Adding this rounds a small float to an integer, which is then in the low bits of the sum. */
#define TD_ROUNDER 0x1.8p23F

TD_INLINE td_vec td_vec_horner(td_vec x, const float *coefficients, int count) {
    td_vec sum = td_vec_splat(coefficients[0]);
    TD_UNROLL
    for (int i = 1; i < count; i++)
        sum = td_vec_fma(sum, x, td_vec_splat(coefficients[i]));
    return sum;
}

/* The highest power's coefficient comes first. */
#define TD_POLYNOMIAL(x, ...)                                                                      \
    td_vec_horner(x, (const float[]){__VA_ARGS__}, (int)TD_COUNT_OF(((const float[]){__VA_ARGS__})))

/* `magnitude`, which is not negative, with the sign of `x`. */
TD_INLINE td_vec td_vec_signed_like(td_vec magnitude, td_vec x) {
    return (td_vec)((td_ivec)magnitude | ((td_ivec)x & INT32_MIN));
}

/* 2^x for x in [-127, 127], to a relative 3e-7; it is 0 at the low end. */
TD_INLINE td_vec td_vec_exp2_bounded(td_vec x) {
    td_vec rounded = x + (TD_ROUNDER + 127);
    td_vec r = x - (rounded - (TD_ROUNDER + 127)); /* in [-0.5, 0.5] */
    td_vec fraction = TD_POLYNOMIAL(r, 0.00132647261F, 0.00967151299F, 0.0555073358F, 0.240222424F,
                                    0.693147004F, 1);
    return fraction * (td_vec)((td_uvec)rounded << 23);
}

/* The quick e^x of softmax, for x <= 0: within 2e-7, and exactly 0 below -88. */
TD_INLINE td_vec td_vec_exp_nonpositive(td_vec x) {
    return td_vec_exp2_bounded(td_vec_max(td_vec_splat(-127), x * TD_LOG2_E));
}

/* To 2 units in the last place, subnormal results included. */
TD_INLINE td_vec td_vec_exp(td_vec x) {
    x = td_vec_min(td_vec_splat(89), td_vec_max(td_vec_splat(-104), x));
    td_vec rounded = td_vec_fma(x, td_vec_splat(TD_LOG2_E), td_vec_splat(TD_ROUNDER + 254));
    td_vec n = rounded - (TD_ROUNDER + 254);
    td_vec r = td_vec_fma(n, td_vec_splat(-TD_LN2_HIGH), x);
    r = td_vec_fma(n, td_vec_splat(-TD_LN2_LOW), r); /* within ln 2 / 2 of 0 */
    td_vec fraction = TD_POLYNOMIAL(r, 0.00138145592F, 0.0083687352F, 0.041668389F, 0.166665211F,
                                    0.49999994F, 1, 1);
    /* 2^n itself may be out of range, so scale by its two halves. */
    td_uvec half = (td_uvec)rounded >> 1;
    return fraction * (td_vec)(half << 23) * (td_vec)(((td_uvec)rounded - half) << 23);
}

/* To 2 units in the last place. */
TD_INLINE td_vec td_vec_log(td_vec x) {
    const uint32_t root_of_half = 0x3f3504f3;
    td_ivec subnormal = x < FLT_MIN;
    td_uvec bits = (td_uvec)td_vec_select(subnormal, x * 0x1p23F, x) - root_of_half;
    td_vec exponent = td_vec_from_ints(((td_ivec)bits >> 23) - (subnormal & 23));
    td_vec f = (td_vec)((bits & 0x7fffff) + root_of_half) - 1; /* in [-0.293, 0.415] */
    td_vec series = TD_POLYNOMIAL(f, -0.076363124F, 0.127636567F, -0.131605029F, 0.14201504F,
                                  -0.166233003F, 0.200012356F, -0.250008225F, 0.333333313F, -0.5F);
    td_vec y = td_vec_fma(series, f * f, exponent * TD_LN2_LOW) + f;
    y = td_vec_fma(exponent, td_vec_splat(TD_LN2_HIGH), y);
    y = td_vec_select(x < INFINITY, y, x);
    y = td_vec_select(x == 0, td_vec_splat(-INFINITY), y);
    return td_vec_select(x < 0, td_vec_splat(NAN), y);
}

TD_INLINE td_vec td_vec_sigmoid(td_vec x) {
    td_vec small = td_vec_exp(-td_vec_abs(x));
    return td_vec_select(x < 0, small, td_vec_splat(1)) / (small + 1);
}

TD_INLINE td_vec td_vec_tanh(td_vec x) {
    td_vec a = td_vec_abs(x), square = x * x;
    td_vec series = TD_POLYNOMIAL(square, -0.00571704376F, 0.0206505861F, -0.0537434965F,
                                  0.133314908F, -0.333332837F);
    td_vec near = td_vec_fma(series * square, a, a);
    td_vec grown = td_vec_exp2_bounded(td_vec_min(td_vec_splat(30), a * (2 * TD_LOG2_E)));
    return td_vec_signed_like(td_vec_select(a < 0.625F, near, 1 - (2 / (grown + 1))), x);
}

TD_INLINE td_vec td_vec_erf(td_vec x) {
    td_vec a = td_vec_min(td_vec_splat(4), td_vec_abs(x));
    td_vec near = a * TD_POLYNOMIAL(a * a, 7.88912221e-05F, -0.000802084222F, 0.00518953521F,
                                    -0.0268544443F, 0.112836003F, -0.37612626F, 1.12837911F);
    td_vec log2_erfc = TD_POLYNOMIAL(a, 0.000267726893F, -0.00424095849F, 0.03145843F, -0.14865151F,
                                     -0.920764983F, -1.62597513F, -0.000510307204F);
    return td_vec_signed_like(td_vec_select(a < 1, near, 1 - td_vec_exp2_bounded(log2_erfc)), x);
}

/* The chance that a standard normal exceeds `a`, in [0, 6], to an absolute 3e-7; 0 at 6. */
TD_INLINE td_vec td_vec_normal_tail(td_vec a) {
    td_vec log2_tail = TD_POLYNOMIAL(a, 2.3861503e-05F, -0.00068934029F, 0.00782349985F,
                                     -0.0530276597F, -0.459041506F, -1.15112185F, -1);
    return td_vec_keep(a < 6, td_vec_exp2_bounded(log2_tail));
}

/* Gelu and its tanh form are within 5e-7 + 2e-7 |y|. */
TD_INLINE td_vec td_vec_gelu(td_vec x) {
    td_vec a = td_vec_min(td_vec_abs(x), td_vec_splat(6));
    return td_vec_fma(-a, td_vec_normal_tail(a), td_vec_max(td_vec_zero(), x));
}

/* e^(-2u) for the argument u of Gelu's tanh, at `a` in [0, 6]; 0 at 6. */
TD_INLINE td_vec td_vec_gelu_tanh_odds(td_vec a) {
    const float scale = -2 * 0.797884561F * TD_LOG2_E;
    return td_vec_keep(a < 6,
                       td_vec_exp2_bounded(a * TD_POLYNOMIAL(a * a, scale * 0.044715F, scale)));
}

TD_INLINE td_vec td_vec_gelu_tanh(td_vec x) {
    td_vec a = td_vec_min(td_vec_abs(x), td_vec_splat(6));
    td_vec odds = td_vec_gelu_tanh_odds(a);
    return td_vec_fma(-a, odds / (odds + 1), td_vec_max(td_vec_zero(), x));
}

/* Their derivatives, each 1 less its value at -x. */
TD_INLINE td_vec td_vec_gelu_slope(td_vec x) {
    td_vec a = td_vec_min(td_vec_splat(6), td_vec_abs(x));
    td_vec bell = td_vec_keep(a < 6, td_vec_exp2_bounded(a * (-0.5F * TD_LOG2_E) * a));
    td_vec left = bell * TD_POLYNOMIAL(a, -8.31438865e-06F, 0.000155792775F, -0.00129542616F,
                                       0.00646438915F, -0.0223897956F, 0.0596789867F, -0.131892189F,
                                       0.249793351F, -0.797871113F, 0.5F);
    return td_vec_select(x < 0, left, 1 - left);
}

TD_INLINE td_vec td_vec_gelu_tanh_slope(td_vec x) {
    const float scale = 2 * 0.797884561F;
    td_vec a = td_vec_min(td_vec_splat(6), td_vec_abs(x));
    td_vec odds = td_vec_gelu_tanh_odds(a);
    td_vec tail = odds / (odds + 1);
    td_vec growth = a * TD_POLYNOMIAL(a * a, scale * 3 * 0.044715F, scale);
    td_vec left = tail * td_vec_fma(growth, tail - 1, td_vec_splat(1));
    return td_vec_select(x < 0, left, 1 - left);
}

/* The whole number nearest to x / scale, if that is below 256 either way; else one that is about as
 * large. Dividing is slow. Multiplying by the inverse rounds to the same step, unless the quotient
 * is very near the middle of two, or is out of all range. */
TD_INLINE td_vec td_vec_rounded_quotient(td_vec x, float scale, float inverse) {
    const td_vec guess = x * inverse, steps = (guess + TD_ROUNDER) - TD_ROUNDER;
    if (__builtin_expect(!td_vec_any(~(td_vec_abs(guess - steps) < 0.4998F)), 1))
        return steps;
    return ((x / scale) + TD_ROUNDER) - TD_ROUNDER;
}
