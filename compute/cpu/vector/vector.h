/* A vector of TD_LANES floats, for the files of this folder alone. C's arithmetic, comparison and
 * bit operators work on it, also against a scalar, and `v[i]` is a lane. No address need be
 * aligned, and nothing here touches memory past the count that it is given. */
#pragma once

#include "compute/cpu/isa.h"

#include <string.h>

#if TD_LANES == 16 && defined(__AVX512F__)
#define TD_VEC_AVX512
#elif TD_LANES == 8 && defined(__AVX2__)
#define TD_VEC_AVX2
#elif TD_LANES == 4 && defined(__SSE2__)
#define TD_VEC_SSE2
#elif TD_LANES == 4 && defined(__aarch64__)
#define TD_VEC_NEON
#endif

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if TD_LANES == 16 || defined(TD_VEC_NEON)
#define TD_VEC_REGISTERS 32
#else
#define TD_VEC_REGISTERS 16
#endif

#define TD_INLINE static inline __attribute__((always_inline))

/* Before a loop of at most 32 constant trips, so that the arrays it indexes stay in registers. */
#if defined(TD_NO_UNROLLING)
#define TD_UNROLL
#elif defined(__clang__)
#define TD_UNROLL _Pragma("unroll")
#else
#define TD_UNROLL _Pragma("GCC unroll 32")
#endif

// clang-format off
#define TD_UNROLLED_FOR(i, count) TD_UNROLL for (int64_t i = 0; i < (count); i++)
// clang-format on

typedef float td_vec __attribute__((vector_size(TD_LANES * 4)));
/* Also what a comparison gives: a mask, with -1 in the lanes where it holds and 0 elsewhere. A cast
 * between these types keeps the bits. */
typedef int32_t td_ivec __attribute__((vector_size(TD_LANES * 4)));
typedef uint32_t td_uvec __attribute__((vector_size(TD_LANES * 4)));

/* f(lane, argument) for each lane, separated by commas. */
#define TD_FOUR_LANES(f, i, a) f((i), a), f((i) + 1, a), f((i) + 2, a), f((i) + 3, a)
#define TD_EIGHT_LANES(f, i, a) TD_FOUR_LANES(f, i, a), TD_FOUR_LANES(f, (i) + 4, a)
#if TD_LANES == 4
#define TD_EACH_LANE(f, a) TD_FOUR_LANES(f, 0, a)
#elif TD_LANES == 8
#define TD_EACH_LANE(f, a) TD_EIGHT_LANES(f, 0, a)
#else
#define TD_EACH_LANE(f, a) TD_EIGHT_LANES(f, 0, a), TD_EIGHT_LANES(f, 8, a)
#endif
#define TD_LANE_SAME(lane, value) (value)
#define TD_LANE_XOR(lane, bits) ((lane) ^ (bits))

TD_INLINE td_vec td_vec_splat(float value) {
    return (td_vec){TD_EACH_LANE(TD_LANE_SAME, value)};
}

TD_INLINE td_vec td_vec_zero(void) {
    return (td_vec){0};
}

/* 0, 1, 2 and so on. */
TD_INLINE td_ivec td_vec_lane_numbers(void) {
    return (td_ivec){TD_EACH_LANE(TD_LANE_XOR, 0)};
}

/* A mask of the first `count` lanes. */
TD_INLINE td_ivec td_vec_first_lanes(int count) {
    return td_vec_lane_numbers() < count;
}

#if defined(TD_VEC_AVX512)
TD_INLINE __mmask16 td_vec_first_bits(int count) {
    return _mm512_cmplt_epi32_mask((__m512i)td_vec_lane_numbers(), _mm512_set1_epi32(count));
}
#endif

TD_INLINE td_vec td_vec_load(const float *from) {
    td_vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

TD_INLINE void td_vec_store(float *to, td_vec v) {
    typedef float unaligned __attribute__((vector_size(TD_LANES * 4), aligned(4)));
    *(unaligned *)to = v; /* unlike memcpy, it cannot alias pointers and sizes */
}

/* The first `count` lanes, from 0 to TD_LANES of them; the rest are 0. */
TD_INLINE td_vec td_vec_load_part(const float *from, int count) {
#if defined(TD_VEC_AVX512)
    return _mm512_maskz_loadu_ps(td_vec_first_bits(count), from);
#elif defined(TD_VEC_AVX2)
    return _mm256_maskload_ps(from, (__m256i)td_vec_first_lanes(count));
#else
    td_vec v = {0};
    TD_UNROLL
    for (int lane = 0; lane < TD_LANES; lane++)
        if (lane < count)
            v[lane] = from[lane];
    return v;
#endif
}

TD_INLINE void td_vec_store_part(float *to, td_vec v, int count) {
#if defined(TD_VEC_AVX512)
    _mm512_mask_storeu_ps(to, td_vec_first_bits(count), v);
#elif defined(TD_VEC_AVX2)
    /* AMD's masked store is microcoded, and slower than these branches. */
    if (count == TD_LANES) {
        td_vec_store(to, v);
        return;
    }
    __m128 rest = _mm256_castps256_ps128(v);
    if (count & 4) {
        _mm_storeu_ps(to, rest);
        rest = _mm256_extractf128_ps(v, 1);
    }
    if (count & 2) {
        memcpy(to + (count & 4), &rest, 2 * sizeof(float));
        rest = _mm_movehl_ps(rest, rest);
    }
    if (count & 1)
        to[count - 1] = rest[0];
#else
    TD_UNROLL
    for (int lane = 0; lane < TD_LANES; lane++)
        if (lane < count)
            to[lane] = v[lane];
#endif
}

/* a * b + c, rounded once where the processor can. */
TD_INLINE td_vec td_vec_fma(td_vec a, td_vec b, td_vec c) {
#if defined(TD_VEC_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(TD_VEC_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(TD_VEC_NEON)
    return vfmaq_f32(c, a, b);
#else
    return (a * b) + c;
#endif
}

/* `yes` where the mask is -1, and `no` where it is 0. */
TD_INLINE td_vec td_vec_select(td_ivec mask, td_vec yes, td_vec no) {
#if defined(TD_VEC_AVX2)
    return _mm256_blendv_ps(no, yes, (__m256)mask);
#else
    return (td_vec)((mask & (td_ivec)yes) | (~mask & (td_ivec)no));
#endif
}

/* `v` where the mask is -1, and 0 elsewhere. */
TD_INLINE td_vec td_vec_keep(td_ivec mask, td_vec v) {
    return (td_vec)(mask & (td_ivec)v);
}

/* For a `count` that is often the constant TD_LANES. The other lanes are `filler`. */
TD_INLINE td_vec td_vec_load_some(const float *from, int count, float filler) {
    if (count == TD_LANES)
        return td_vec_load(from);
    td_vec part = td_vec_load_part(from, count);
    return filler == 0 ? part
                       : td_vec_select(td_vec_first_lanes(count), part, td_vec_splat(filler));
}

TD_INLINE void td_vec_store_some(float *to, td_vec v, int count) {
    if (count == TD_LANES)
        td_vec_store(to, v);
    else
        td_vec_store_part(to, v, count);
}

/* Runs statements on each vector of a row; they see its start `i`, and its `count` of lanes. */
#define TD_EACH_VECTOR(length, ...)                                                                \
    do {                                                                                           \
        int64_t i = 0;                                                                             \
        for (const int count = TD_LANES; i + count <= (length); i += count) {                      \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        const int count = (int)((length) % TD_LANES);                                              \
        if (count > 0) {                                                                           \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* Both give `b` when either is NaN, so td_vec_max(bound, x) keeps a NaN of x. */
TD_INLINE td_vec td_vec_max(td_vec a, td_vec b) {
#if defined(TD_VEC_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(TD_VEC_AVX2)
    return _mm256_max_ps(a, b);
#elif defined(TD_VEC_SSE2)
    return _mm_max_ps(a, b);
#else
    return td_vec_select(a > b, a, b);
#endif
}

TD_INLINE td_vec td_vec_min(td_vec a, td_vec b) {
#if defined(TD_VEC_AVX512)
    return _mm512_min_ps(a, b);
#elif defined(TD_VEC_AVX2)
    return _mm256_min_ps(a, b);
#elif defined(TD_VEC_SSE2)
    return _mm_min_ps(a, b);
#else
    return td_vec_select(a < b, a, b);
#endif
}

TD_INLINE td_ivec td_vec_is_nan(td_vec v) {
    return v != v; // NOLINT(misc-redundant-expression)
}

/* These keep a NaN of either. */
TD_INLINE td_vec td_vec_larger(td_vec a, td_vec b) {
    return td_vec_select(td_vec_is_nan(a), a, td_vec_max(a, b));
}

TD_INLINE td_vec td_vec_smaller(td_vec a, td_vec b) {
    return td_vec_select(td_vec_is_nan(a), a, td_vec_min(a, b));
}

TD_INLINE td_vec td_vec_abs(td_vec v) {
    return (td_vec)((td_ivec)v & INT32_MAX);
}

TD_INLINE td_vec td_vec_sqrt(td_vec v) {
#if defined(TD_VEC_AVX512)
    return _mm512_sqrt_ps(v);
#elif defined(TD_VEC_AVX2)
    return _mm256_sqrt_ps(v);
#elif defined(TD_VEC_SSE2)
    return _mm_sqrt_ps(v);
#elif defined(TD_VEC_NEON)
    return vsqrtq_f32(v);
#else
    for (int lane = 0; lane < TD_LANES; lane++)
        v[lane] = __builtin_sqrtf(v[lane]);
    return v;
#endif
}

TD_INLINE td_vec td_vec_from_ints(td_ivec v) {
    return __builtin_convertvector(v, td_vec);
}

/* Exchanges the lanes whose numbers differ by the constant `bit`. */
#define TD_VEC_SWAP(v, bit)                                                                        \
    __builtin_shufflevector(v, v, TD_EACH_LANE(TD_LANE_XOR, (bit) % TD_LANES))

TD_INLINE float td_vec_sum_lanes(td_vec v) {
    if (TD_LANES > 8)
        v += TD_VEC_SWAP(v, 8);
    if (TD_LANES > 4)
        v += TD_VEC_SWAP(v, 4);
    v += TD_VEC_SWAP(v, 2);
    v += TD_VEC_SWAP(v, 1);
    return v[0];
}

/* If a lane is NaN, the result may or may not be. */
TD_INLINE float td_vec_max_lanes(td_vec v) {
    if (TD_LANES > 8)
        v = td_vec_max(v, TD_VEC_SWAP(v, 8));
    if (TD_LANES > 4)
        v = td_vec_max(v, TD_VEC_SWAP(v, 4));
    v = td_vec_max(v, TD_VEC_SWAP(v, 2));
    v = td_vec_max(v, TD_VEC_SWAP(v, 1));
    return v[0];
}

/* Whether any lane of a mask is set. */
TD_INLINE bool td_vec_any(td_ivec mask) {
#if defined(TD_VEC_AVX512)
    return _mm512_movepi32_mask((__m512i)mask) != 0;
#elif defined(TD_VEC_AVX2)
    return _mm256_movemask_ps((__m256)mask) != 0;
#elif defined(TD_VEC_SSE2)
    return _mm_movemask_ps((__m128)mask) != 0;
#else
    return td_vec_max_lanes(td_vec_from_ints(-mask)) != 0;
#endif
}

/* Shuffles of two vectors, chosen to be single instructions. ZIP interleaves the low (0) or high
 * (2) halves of each four lanes. LOW and HIGH interleave the even or the odd blocks of `n`. */
#define TD_LANE_ZIP(lane, half) ((lane) / 4 * 4 + (half) + (lane) % 4 / 2 + (lane) % 2 * TD_LANES)
#define TD_LANE_LOW(lane, n) ((lane) + (lane) / (n) % 2 * (TD_LANES - (n)))
#define TD_LANE_HIGH(lane, n) (TD_LANE_LOW(lane, n) + (n))
#define TD_VEC_SHUFFLE(a, b, f, n) __builtin_shufflevector(a, b, TD_EACH_LANE(f, n))
#define TD_VEC_EXCHANGE_BLOCKS(rows, n)                                                            \
    TD_UNROLL                                                                                      \
    for (int pair = 0; pair < TD_LANES / 2; pair++) {                                              \
        int row = (pair / (n)*2 * (n)) + (pair % (n));                                             \
        td_vec upper = (rows)[row], lower = (rows)[row + (n)];                                     \
        (rows)[row] = TD_VEC_SHUFFLE(upper, lower, TD_LANE_LOW, n);                                \
        (rows)[row + (n)] = TD_VEC_SHUFFLE(upper, lower, TD_LANE_HIGH, n);                         \
    }

/* Transposes a square of TD_LANES vectors in place. */
TD_INLINE void td_vec_transpose(td_vec *rows) {
    TD_UNROLL
    for (td_vec *four = rows; four < rows + TD_LANES; four += 4) {
        td_vec low01 = TD_VEC_SHUFFLE(four[0], four[1], TD_LANE_ZIP, 0);
        td_vec high01 = TD_VEC_SHUFFLE(four[0], four[1], TD_LANE_ZIP, 2);
        td_vec low23 = TD_VEC_SHUFFLE(four[2], four[3], TD_LANE_ZIP, 0);
        td_vec high23 = TD_VEC_SHUFFLE(four[2], four[3], TD_LANE_ZIP, 2);
        four[0] = TD_VEC_SHUFFLE(low01, low23, TD_LANE_LOW, 2);
        four[1] = TD_VEC_SHUFFLE(low01, low23, TD_LANE_HIGH, 2);
        four[2] = TD_VEC_SHUFFLE(high01, high23, TD_LANE_LOW, 2);
        four[3] = TD_VEC_SHUFFLE(high01, high23, TD_LANE_HIGH, 2);
    }
#if TD_LANES > 4
    TD_VEC_EXCHANGE_BLOCKS(rows, 4)
#endif
#if TD_LANES > 8
    TD_VEC_EXCHANGE_BLOCKS(rows, 8)
#endif
}
