/* Element types, sets of them, and conversions between them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Enumerator, NumPy's name, the C type that stores it, and ONNX's TensorProto.DataType. */
#define TD_DTYPES(X)                                                                               \
    X(TD_BOOL, "bool", uint8_t, 9)                                                                 \
    X(TD_INT8, "int8", int8_t, 3)                                                                  \
    X(TD_INT16, "int16", int16_t, 5)                                                               \
    X(TD_INT32, "int32", int32_t, 6)                                                               \
    X(TD_INT64, "int64", int64_t, 7)                                                               \
    X(TD_UINT8, "uint8", uint8_t, 2)                                                               \
    X(TD_UINT16, "uint16", uint16_t, 4)                                                            \
    X(TD_UINT32, "uint32", uint32_t, 12)                                                           \
    X(TD_UINT64, "uint64", uint64_t, 13)                                                           \
    X(TD_FLOAT16, "float16", uint16_t, 10)                                                         \
    X(TD_BFLOAT16, "bfloat16", uint16_t, 16)                                                       \
    X(TD_FLOAT32, "float32", float, 1)                                                             \
    X(TD_FLOAT64, "float64", double, 11)

typedef enum {
    TD_NO_DTYPE,
#define TD_ENUMERATE(dtype, name, type, onnx) dtype,
    TD_DTYPES(TD_ENUMERATE)
#undef TD_ENUMERATE
        TD_DTYPE_COUNT
} td_dtype;

/* A set of dtypes, or of any other small enumeration. */
typedef uint32_t td_set;
#define TD_ONLY(member) ((td_set)1 << (member))

#define TD_HALVES (TD_ONLY(TD_FLOAT16) | TD_ONLY(TD_BFLOAT16))
#define TD_FLOATS (TD_HALVES | TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64))
#define TD_INDICES (TD_ONLY(TD_INT32) | TD_ONLY(TD_INT64))
#define TD_SIGNED (TD_ONLY(TD_INT8) | TD_ONLY(TD_INT16) | TD_INDICES)
#define TD_UNSIGNED                                                                                \
    (TD_ONLY(TD_UINT8) | TD_ONLY(TD_UINT16) | TD_ONLY(TD_UINT32) | TD_ONLY(TD_UINT64))
#define TD_INTEGERS (TD_SIGNED | TD_UNSIGNED)
#define TD_NUMBERS (TD_INTEGERS | TD_FLOATS)
#define TD_ALL_DTYPES (TD_NUMBERS | TD_ONLY(TD_BOOL))

static inline bool td_dtype_in(td_dtype dtype, td_set set) {
    return (TD_ONLY(dtype) & set) != 0;
}

static inline size_t td_dtype_size(td_dtype dtype) {
#define TD_SIZE_OF(dtype, name, type, onnx) sizeof(type),
    static const uint8_t sizes[TD_DTYPE_COUNT] = {1, TD_DTYPES(TD_SIZE_OF)};
#undef TD_SIZE_OF
    return sizes[dtype];
}

const char *td_dtype_name(td_dtype dtype);
int td_dtype_to_onnx(td_dtype dtype);

/* Both give TD_NO_DTYPE for a type that is not in the list. */
td_dtype td_dtype_from_name(const char *name, size_t length);
td_dtype td_dtype_from_onnx(int64_t data_type);

/* Narrowing rounds to the nearest value, ties to even. */
float td_float16_to_float(uint16_t bits);
uint16_t td_float16_from_float(float value);
float td_bfloat16_to_float(uint16_t bits);
uint16_t td_bfloat16_from_float(float value);

/* Converts `count` aligned elements. Integers wrap, and any value but 0 is true. A float is
 * truncated, with NaN as 0. It saturates as an int32 or an int64, and becomes any other integer by
 * way of 64 bits. */
void td_convert(void *to, td_dtype to_dtype, const void *from, td_dtype from_dtype, size_t count);
