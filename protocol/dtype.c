#include "protocol/dtype.h"

#include <math.h>
#include <string.h>

static const struct {
    const char *name;
    size_t name_length;
    int onnx;
} dtypes[TD_DTYPE_COUNT] = {[TD_NO_DTYPE] = {"none"},
#define ROW(dtype, name, type, onnx) [dtype] = {(name), sizeof(name) - 1, (onnx)},
                            TD_DTYPES(ROW)
#undef ROW
};

const char *td_dtype_name(td_dtype dtype) {
    return dtypes[dtype].name;
}

int td_dtype_to_onnx(td_dtype dtype) {
    return dtypes[dtype].onnx;
}

td_dtype td_dtype_from_name(const char *name, size_t length) {
    for (int dtype = TD_DTYPE_COUNT - 1; dtype > TD_NO_DTYPE; dtype--)
        if (dtypes[dtype].name_length == length && memcmp(dtypes[dtype].name, name, length) == 0)
            return (td_dtype)dtype;
    return TD_NO_DTYPE;
}

td_dtype td_dtype_from_onnx(int64_t data_type) {
    for (int dtype = TD_DTYPE_COUNT - 1; dtype > TD_NO_DTYPE; dtype--)
        if (dtypes[dtype].onnx == data_type)
            return (td_dtype)dtype;
    return TD_NO_DTYPE;
}

typedef union {
    float value;
    uint32_t bits;
} binary32;

static float from_bits(uint32_t bits) {
    return (binary32){.bits = bits}.value;
}

static uint32_t to_bits(float value) {
    return (binary32){.value = value}.bits;
}

/* Drops the low `count` bits, rounding to the nearest, ties to even. */
static uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

#define FLOAT16_REBIAS ((127U - 15) << 23)

float td_float16_to_float(uint16_t bits) {
    uint32_t magnitude = bits & 0x7FFFU;
    float value;
    if (magnitude >= 0x7C00) /* infinite or NaN */
        value = from_bits(0x7F800000 | (magnitude << 13));
    else if (magnitude >= 0x0400) /* normal */
        value = from_bits((magnitude << 13) + FLOAT16_REBIAS);
    else
        value = (float)magnitude * 0x1p-24F;
    return bits & 0x8000 ? -value : value;
}

uint16_t td_float16_from_float(float value) {
    uint32_t sign = (to_bits(value) >> 16) & 0x8000;
    float magnitude = fabsf(value);
    if (isnan(value))
        return (uint16_t)(sign | 0x7E00);
    if (magnitude >= 65520.0F)
        return (uint16_t)(sign | 0x7C00);
    /* Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds. */
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (to_bits(magnitude + 0.5F) - to_bits(0.5F)));
    return (uint16_t)(sign | round_off(to_bits(magnitude) - FLOAT16_REBIAS, 13));
}

float td_bfloat16_to_float(uint16_t bits) {
    return from_bits((uint32_t)bits << 16);
}

uint16_t td_bfloat16_from_float(float value) {
    return (uint16_t)(isnan(value) ? (to_bits(value) >> 16) | 0x40 : round_off(to_bits(value), 16));
}

/* A conversion passes, a chunk at a time, through double or through 64-bit integers. */
#define CHUNK 256

/* The body of a case: a loop over the elements, and the break. */
#define EACH(statement)                                                                            \
    for (size_t i = 0; i < count; i++)                                                             \
        statement;                                                                                 \
    break

#define INTEGER_CASES(X)                                                                           \
    X(TD_INT8, int8_t)                                                                             \
    X(TD_INT16, int16_t)                                                                           \
    X(TD_INT32, int32_t)                                                                           \
    X(TD_INT64, int64_t)                                                                           \
    X(TD_UINT8, uint8_t)                                                                           \
    X(TD_UINT16, uint16_t)                                                                         \
    X(TD_UINT32, uint32_t)                                                                         \
    X(TD_UINT64, uint64_t)

static void read_integers(int64_t *to, const void *from, td_dtype dtype, size_t count) {
    switch (dtype) {
#define READ(dtype, type)                                                                          \
    case dtype:                                                                                    \
        EACH(to[i] = (int64_t)((const type *)from)[i]);
        INTEGER_CASES(READ)
#undef READ
    case TD_INT4:
    case TD_UINT4:
        EACH(to[i] = td_nibble(from, dtype, i));
    default:
        EACH(to[i] = ((const uint8_t *)from)[i] != 0);
    }
}

static void write_integers(void *to, td_dtype dtype, const int64_t *from, size_t count) {
    switch (dtype) {
#define WRITE(dtype, type)                                                                         \
    case dtype:                                                                                    \
        EACH(((type *)to)[i] = (type)from[i]);
        INTEGER_CASES(WRITE)
#undef WRITE
    case TD_INT4:
    case TD_UINT4:
        EACH(td_put_nibble(to, i, from[i]));
    default:
        EACH(((uint8_t *)to)[i] = from[i] != 0);
    }
}

static void read_reals(double *to, const void *from, td_dtype dtype, size_t count) {
    int64_t integers[CHUNK];
    switch (dtype) {
    case TD_FLOAT16:
        EACH(to[i] = td_float16_to_float(((const uint16_t *)from)[i]));
    case TD_BFLOAT16:
        EACH(to[i] = td_bfloat16_to_float(((const uint16_t *)from)[i]));
    case TD_FLOAT32:
        EACH(to[i] = ((const float *)from)[i]);
    case TD_FLOAT64:
        EACH(to[i] = ((const double *)from)[i]);
    case TD_UINT64:
        EACH(to[i] = (double)((const uint64_t *)from)[i]);
    default:
        read_integers(integers, from, dtype, count);
        EACH(to[i] = (double)integers[i]);
    }
}

static int64_t truncate_real(double value, td_dtype dtype) {
    if (dtype == TD_BOOL)
        return value != 0;
    if (dtype == TD_UINT64 && value >= 0x1p63)
        return value >= 0x1p64 ? -1 : (int64_t)(uint64_t)value;
    if (isnan(value))
        return 0;
    if (dtype == TD_INT32 && fabs(value) >= 0x1p31)
        return value > 0 ? INT32_MAX : INT32_MIN;
    if (value >= 0x1p63)
        return INT64_MAX;
    return value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

static void write_reals(void *to, td_dtype dtype, const double *from, size_t count) {
    int64_t integers[CHUNK];
    switch (dtype) {
    case TD_FLOAT16:
        EACH(((uint16_t *)to)[i] = td_float16_from_float((float)from[i]));
    case TD_BFLOAT16:
        EACH(((uint16_t *)to)[i] = td_bfloat16_from_float((float)from[i]));
    case TD_FLOAT32:
        EACH(((float *)to)[i] = (float)from[i]);
    case TD_FLOAT64:
        EACH(((double *)to)[i] = from[i]);
    default:
        for (size_t i = 0; i < count; i++)
            integers[i] = truncate_real(from[i], dtype);
        write_integers(to, dtype, integers, count);
    }
}

void td_convert(void *to, td_dtype to_dtype, const void *from, td_dtype from_dtype, size_t count) {
    bool through_double = td_dtype_in(to_dtype, TD_FLOATS) || td_dtype_in(from_dtype, TD_FLOATS);
    for (size_t done = 0; done < count; done += CHUNK) {
        size_t length = count - done < CHUNK ? count - done : CHUNK;
        const void *source = (const char *)from + td_dtype_bytes(from_dtype, done);
        void *target = (char *)to + td_dtype_bytes(to_dtype, done);
        if (through_double) {
            double reals[CHUNK];
            read_reals(reals, source, from_dtype, length);
            write_reals(target, to_dtype, reals, length);
        } else {
            int64_t integers[CHUNK];
            read_integers(integers, source, from_dtype, length);
            write_integers(target, to_dtype, integers, length);
        }
    }
}

void td_convert_element(void *to, td_dtype to_dtype, const void *from, td_dtype from_dtype,
                        size_t index) {
    if (td_dtype_in(from_dtype, TD_NIBBLES))
        td_convert(to, to_dtype, &(int32_t){td_nibble(from, from_dtype, index)}, TD_INT32, 1);
    else
        td_convert(to, to_dtype, (const char *)from + td_dtype_bytes(from_dtype, index), from_dtype,
                   1);
}
