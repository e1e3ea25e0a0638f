/* Between types of unlike width, compilers vectorise a plain loop of constant length better than
 * they do a conversion of vectors, as long as its body has no branch. */
#include "compute/cpu/vector/convert.h"
#include "compute/cpu/vector/vector.h"

enum { STRETCH = 32 };

#define FLOAT32_INFINITY 0x7F800000
#define FLOAT16_REBIAS ((127 - 15) << 23)

TD_INLINE float from_bits(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

TD_INLINE int32_t to_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

TD_INLINE int32_t pick(bool condition, int32_t yes, int32_t no) {
    return no ^ ((yes ^ no) & -(int32_t)condition);
}

/* Drops the low `count` bits, rounding to the nearest, ties to even. */
TD_INLINE int32_t shorten(uint32_t bits, int count) {
    return (int32_t)((bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count);
}

TD_INLINE float widen_float16(uint32_t bits) {
    int32_t magnitude = (int32_t)(bits & 0x7FFF), shifted = magnitude << 13;
    int32_t wide = pick(magnitude >= 0x7C00, shifted | FLOAT32_INFINITY, shifted + FLOAT16_REBIAS);
    wide = pick(magnitude < 0x400, to_bits((float)magnitude * 0x1p-24F), wide);
    return from_bits(wide | (int32_t)((bits & 0x8000) << 16));
}

TD_INLINE uint16_t narrow_to_float16(float value) {
    int32_t magnitude = to_bits(value) & INT32_MAX;
    int32_t subnormal = to_bits(from_bits(magnitude) + 0.5F) - to_bits(0.5F);
    int32_t narrow = shorten((uint32_t)(magnitude - FLOAT16_REBIAS), 13);
    narrow = pick(magnitude < to_bits(0x1p-14F), subnormal, TD_MIN(narrow, 0x7C00));
    narrow = pick(magnitude > FLOAT32_INFINITY, 0x7E00, narrow);
    return (uint16_t)(narrow | (to_bits(value) >> 16 & 0x8000));
}

TD_INLINE uint16_t narrow_to_bfloat16(float value) {
    int32_t bits = to_bits(value);
    bool is_nan = (bits & INT32_MAX) > FLOAT32_INFINITY;
    return (uint16_t)pick(is_nan, bits >> 16 | 0x40, shorten((uint32_t)bits, 16));
}

/* 0 for a NaN, and for what an int32 cannot hold. */
TD_INLINE int32_t truncate_if_small(float value) {
    const int32_t magnitude = to_bits(value) & INT32_MAX;
    return (int32_t)from_bits(pick(magnitude < to_bits(0x1p31F), to_bits(value), 0));
}

TD_INLINE int32_t saturate_to_int32(float value) {
    return pick(value >= 0x1p31F, INT32_MAX,
                pick(value <= -0x1p31F, INT32_MIN, truncate_if_small(value)));
}

/* Floats from 2^31 on are multiples of 256, so only the saturation of an int64 could matter. */
TD_INLINE uint8_t low_byte(float value) {
    return (uint8_t)pick(value >= 0x1p63F, UINT8_MAX, truncate_if_small(value));
}

/* From which dtype and C type, to which, and what an element `x` becomes. */
#define CONVERSIONS(X)                                                                             \
    X(BOOL, uint8_t, FLOAT32, float, (float)x)                                                     \
    X(UINT8, uint8_t, FLOAT32, float, (float)x)                                                    \
    X(INT8, int8_t, FLOAT32, float, (float)x)                                                      \
    X(INT32, int32_t, FLOAT32, float, (float)x)                                                    \
    X(FLOAT16, uint16_t, FLOAT32, float, widen_float16(x))                                         \
    X(BFLOAT16, uint16_t, FLOAT32, float, from_bits((int32_t)((uint32_t)x << 16)))                 \
    X(FLOAT64, double, FLOAT32, float, (float)x)                                                   \
    X(FLOAT32, float, UINT8, uint8_t, low_byte(x))                                                 \
    X(FLOAT32, float, INT8, uint8_t, low_byte(x))                                                  \
    X(FLOAT32, float, INT32, int32_t, saturate_to_int32(x))                                        \
    X(FLOAT32, float, BOOL, uint8_t, x != 0)                                                       \
    X(FLOAT32, float, FLOAT16, uint16_t, narrow_to_float16(x))                                     \
    X(FLOAT32, float, BFLOAT16, uint16_t, narrow_to_bfloat16(x))                                   \
    X(FLOAT32, float, FLOAT64, double, x)                                                          \
    X(BOOL, uint8_t, INT64, int64_t, x)                                                            \
    X(INT32, int32_t, INT64, int64_t, x)                                                           \
    X(INT64, int64_t, INT32, int32_t, (int32_t)x)

/* Takes a whole number of stretches. */
typedef void conversion(void *restrict to, const void *restrict from, size_t count);

#define DEFINE(source, source_type, target, target_type, expression)                               \
    static void source##_to_##target(void *restrict to, const void *restrict from, size_t count) { \
        for (size_t first = 0; first < count; first += STRETCH) {                                  \
            for (size_t i = 0; i < STRETCH; i++) {                                                 \
                source_type x = ((const source_type *)from)[first + i];                            \
                ((target_type *)to)[first + i] = (expression);                                     \
            }                                                                                      \
        }                                                                                          \
    }
CONVERSIONS(DEFINE)

#define LIST(source, source_type, target, ...) [TD_##source][TD_##target] = source##_to_##target,
static conversion *const conversions[TD_DTYPE_COUNT][TD_DTYPE_COUNT] = {CONVERSIONS(LIST)};

static void convert(void *to, td_dtype to_dtype, const void *from, td_dtype from_dtype,
                    size_t count) {
    conversion *quick = conversions[from_dtype][to_dtype];
    size_t done = quick ? count - (count % STRETCH) : 0;
    if (done > 0)
        quick(to, from, done);
    if (done < count)
        td_convert((char *)to + (done * td_dtype_size(to_dtype)), to_dtype,
                   (const char *)from + (done * td_dtype_size(from_dtype)), from_dtype,
                   count - done);
}

const td_convert_routines TD_VARIANT(td_vector_convert) = {convert};
