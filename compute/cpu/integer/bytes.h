/* Vectors of bytes and of 16-bit integers, for the files of this folder alone. Each 32-bit lane of
 * a td_ivec holds four of the first, or two of the second. */
#pragma once

#include "compute/cpu/vector/byte_lanes.h"

typedef uint8_t td_bytes __attribute__((vector_size(TD_LANES * 4)));
typedef int16_t td_shorts __attribute__((vector_size(TD_LANES * 4)));
typedef uint16_t td_ushorts __attribute__((vector_size(TD_LANES * 4)));

#define TD_VECTOR_BYTES ((int64_t)sizeof(td_ivec))

/* The four bytes at an address, in every lane. */
TD_INLINE td_ivec td_ivec_broadcast(const void *from) {
    int32_t lane;
    memcpy(&lane, from, sizeof lane);
    return (td_ivec){TD_EACH_LANE(TD_LANE_SAME, lane)};
}

/* Adds to each lane the two products of its signed halves. Assembly keeps the sum in one register,
 * which GCC 12 does not do for the intrinsics. */
TD_INLINE td_ivec td_add_pair_products(td_ivec sum, td_ivec a, td_ivec b) {
#if defined(TD_VEC_AVX512)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));
    return sum;
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "xm"(b));
    return sum;
#elif defined(TD_VEC_AVX2)
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sum;
#elif defined(TD_VEC_SSE2)
    return (td_ivec)_mm_add_epi32((__m128i)sum, _mm_madd_epi16((__m128i)a, (__m128i)b));
#elif defined(TD_VEC_NEON)
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                                     vmull_high_s16(left, right)));
#else
    const td_ivec a_low = (td_ivec)((td_uvec)a << 16) >> 16;
    const td_ivec b_low = (td_ivec)((td_uvec)b << 16) >> 16;
    return (td_ivec)((td_uvec)sum + (td_uvec)(a_low * b_low) + (td_uvec)((a >> 16) * (b >> 16)));
#endif
}

/* The first and third bytes of each lane, or the second and fourth, as its two halves. */
TD_INLINE td_ivec td_even_unsigned_bytes(td_ivec v) {
    return v & 0x00FF00FF;
}

TD_INLINE td_ivec td_odd_unsigned_bytes(td_ivec v) {
    return (td_ivec)((td_ushorts)v >> 8);
}

TD_INLINE td_ivec td_even_signed_bytes(td_ivec v) {
    return (td_ivec)((td_shorts)((td_ushorts)v << 8) >> 8);
}

TD_INLINE td_ivec td_odd_signed_bytes(td_ivec v) {
    return (td_ivec)((td_shorts)v >> 8);
}
