/* Moves integers between memory and the 32-bit lanes of a vector, for the files that may include
 * vector.h. */
#pragma once

#include "compute/cpu/vector/vector.h"

TD_INLINE td_ivec td_ivec_load(const void *from) {
    td_ivec v;
    memcpy(&v, from, sizeof v);
    return v;
}

TD_INLINE void td_ivec_store(void *to, td_ivec v) {
    memcpy(to, &v, sizeof v);
}

/* TD_LANES bytes, one to a lane. */
TD_INLINE td_ivec td_load_unsigned_bytes(const uint8_t *from) {
#if defined(TD_VEC_AVX512)
    return (td_ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
#elif defined(TD_VEC_AVX2)
    return (td_ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
#else
    uint8_t __attribute__((vector_size(TD_LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, td_ivec);
#endif
}

/* The same for the first `count` lanes; the rest are 0. */
TD_INLINE td_ivec td_load_some_bytes(const uint8_t *from, int count) {
    if (count == TD_LANES)
        return td_load_unsigned_bytes(from);
#if defined(TD_VEC_AVX512)
    return (td_ivec)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(td_vec_first_bits(count), from));
#else
    uint8_t padded[TD_LANES] = {0};
    memcpy(padded, from, (size_t)count);
    return td_load_unsigned_bytes(padded);
#endif
}

/* Stores the low byte of each of the first `count` lanes. */
TD_INLINE void td_store_low_bytes(uint8_t *to, td_ivec v, int count) {
#if defined(TD_VEC_AVX512)
    const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)v);
    if (count == TD_LANES)
        _mm_storeu_si128((void *)to, bytes);
    else
        _mm_mask_storeu_epi8(to, td_vec_first_bits(count), bytes);
#else
#if defined(TD_VEC_AVX2)
    const __m256i halves = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0C080400));
    const __m256i bytes = _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x((int64_t)4 << 32));
#else
    typedef uint8_t narrow __attribute__((vector_size(TD_LANES)));
    const narrow bytes = __builtin_convertvector(v, narrow);
#endif
    if (count == TD_LANES)
        memcpy(to, &bytes, TD_LANES);
    else
        memcpy(to, &bytes, (size_t)count);
#endif
}
