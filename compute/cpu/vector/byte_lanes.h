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

/* Stores four vectors of whole numbers that an int8 holds, `stride` apart, each byte exclusive-ored
 * with `flip`. Packing them together costs less than one by one. */
TD_INLINE void td_store_four_byte_rows(uint8_t *to, int64_t stride, const td_ivec *rows,
                                       uint8_t flip) {
#if defined(TD_VEC_AVX512)
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m512i all = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)rows[0], (__m512i)rows[1]),
                                     _mm512_packs_epi32((__m512i)rows[2], (__m512i)rows[3]));
    all = _mm512_permutexvar_epi32(order, all ^ _mm512_set1_epi8((char)flip));
    _mm_storeu_si128((void *)to, _mm512_castsi512_si128(all));
    _mm_storeu_si128((void *)(to + stride), _mm512_extracti32x4_epi32(all, 1));
    _mm_storeu_si128((void *)(to + (2 * stride)), _mm512_extracti32x4_epi32(all, 2));
    _mm_storeu_si128((void *)(to + (3 * stride)), _mm512_extracti32x4_epi32(all, 3));
#elif defined(TD_VEC_AVX2)
    __m256i all = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)rows[0], (__m256i)rows[1]),
                                     _mm256_packs_epi32((__m256i)rows[2], (__m256i)rows[3]));
    all = _mm256_permutevar8x32_epi32(all ^ _mm256_set1_epi8((char)flip),
                                      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    const __m128i upper = _mm256_castsi256_si128(all), lower = _mm256_extracti128_si256(all, 1);
    _mm_storel_epi64((void *)to, upper);
    _mm_storeh_pi((void *)(to + stride), (__m128)upper);
    _mm_storel_epi64((void *)(to + (2 * stride)), lower);
    _mm_storeh_pi((void *)(to + (3 * stride)), (__m128)lower);
#else
    for (int64_t r = 0; r < 4; r++)
        td_store_low_bytes(to + (r * stride), rows[r] ^ flip, TD_LANES);
#endif
}
