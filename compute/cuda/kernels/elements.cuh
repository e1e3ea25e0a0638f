/* Reading and writing elements of any dtype. A kernel is compiled for the type that it computes in,
 * and picks its operands' dtypes as it runs, by branches that all its threads take alike. */
#pragma once

#include "compute/cuda/kernels/threads.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

namespace td {

/* Dividing is many times faster in 32 bits. Leaves the quotient, and returns the remainder. */
__device__ inline int64_t split_off(int64_t &index, int64_t size) {
    int64_t whole = index;
    index = (whole | size) >> 32 ? whole / size : (uint32_t)whole / (uint32_t)size;
    return whole - (index * size);
}

struct offsets {
    int64_t of[3];
};

__device__ inline offsets locate(const td_grid &grid, int64_t index) {
    offsets at = {};
    for (int axis = grid.rank - 1; axis >= 0; axis--) {
        int64_t step = axis > 0 ? split_off(index, grid.sizes[axis]) : index;
        for (int operand = 0; operand < 3; operand++)
            at.of[operand] += step * grid.strides[operand][axis];
    }
    return at;
}

#define TD_INTEGER_TYPES(X)                                                                        \
    X(TD_INT8, int8_t)                                                                             \
    X(TD_INT16, int16_t)                                                                           \
    X(TD_INT32, int32_t)                                                                           \
    X(TD_INT64, int64_t)                                                                           \
    X(TD_UINT8, uint8_t)                                                                           \
    X(TD_UINT16, uint16_t)                                                                         \
    X(TD_UINT32, uint32_t)                                                                         \
    X(TD_UINT64, uint64_t)

template <class T>
__device__ __noinline__ T load_rare(const void *data, td_dtype dtype, int64_t i) {
    switch (dtype) {
#define TD_LOAD(dtype, type)                                                                       \
    case dtype:                                                                                    \
        return (T)((const type *)data)[i];
        TD_INTEGER_TYPES(TD_LOAD)
        TD_LOAD(TD_FLOAT64, double)
#undef TD_LOAD
    case TD_FLOAT16:
        return (T)__half2float(((const __half *)data)[i]);
    default:
        return (T)((const uint8_t *)data)[i];
    }
}

/* An integer T takes only integers. */
template <class T> __device__ T load(td_elements from, int64_t i) {
    if constexpr (std::is_floating_point_v<T>) {
        if (from.dtype == TD_FLOAT32)
            return ((const float *)from.data)[i];
        if (from.dtype == TD_BFLOAT16)
            return __bfloat162float(((const __nv_bfloat16 *)from.data)[i]);
    } else if (from.dtype == TD_INT64) {
        return ((const int64_t *)from.data)[i];
    }
    return load_rare<T>(from.data, from.dtype, i);
}

/* As td_convert does it. */
template <class T> __device__ int64_t to_integer(T value, td_dtype dtype) {
    if constexpr (std::is_floating_point_v<T>) {
        if (dtype == TD_UINT64 && value >= (T)0x1p63)
            return value >= (T)0x1p64 ? -1 : (int64_t)(uint64_t)value;
        if (isnan(value))
            return 0;
        if (fabs(value) >= (T)0x1p63)
            return value > 0 ? INT64_MAX : INT64_MIN;
    }
    return (int64_t)value;
}

template <class T>
__device__ __noinline__ void store_rare(void *data, td_dtype dtype, int64_t i, T value) {
    int64_t integer = to_integer(value, dtype);
    switch (dtype) {
#define TD_STORE(dtype, type)                                                                      \
    case dtype:                                                                                    \
        ((type *)data)[i] = (type)integer;                                                         \
        break;
        TD_INTEGER_TYPES(TD_STORE)
#undef TD_STORE
    case TD_FLOAT16:
        ((__half *)data)[i] = __float2half_rn((float)value);
        break;
    case TD_FLOAT64:
        ((double *)data)[i] = (double)value;
        break;
    default:
        ((uint8_t *)data)[i] = value != 0;
    }
}

template <class T> __device__ void store(td_elements to, int64_t i, T value) {
    if (to.dtype == TD_FLOAT32)
        ((float *)to.data)[i] = (float)value;
    else if (to.dtype == TD_BFLOAT16)
        ((__nv_bfloat16 *)to.data)[i] = __float2bfloat16_rn((float)value);
    else
        store_rare(to.data, to.dtype, i, value);
}

/* Up to four neighbouring elements, which move as one vector where they are aligned for that. */
constexpr int LANES = 4;

template <class T> struct alignas(TD_MIN(LANES * sizeof(T), 16)) quad { T at[LANES]; };

#ifdef __CUDACC__
#define TD_UNROLLED _Pragma("unroll")
#define TD_ROLLED _Pragma("unroll 1")
#else
#define TD_UNROLLED
#define TD_ROLLED
#endif
#define TD_FOR_EACH_LANE(i)                                                                        \
    TD_UNROLLED                                                                                    \
    for (int i = 0; i < td::LANES; i++)

/* NULL unless the elements are a whole, aligned quad of that dtype. */
template <class Stored>
__device__ quad<Stored> *as_quad(td_elements all, td_dtype dtype, int64_t first, int count) {
    uintptr_t address = (uintptr_t)all.data + (first * sizeof(Stored));
    bool fits = all.dtype == dtype && count == LANES && address % sizeof(quad<Stored>) == 0;
    return fits ? (quad<Stored> *)((Stored *)all.data + first) : nullptr;
}

/* Lanes past `count` repeat the first. */
template <class T> __device__ quad<T> load_quad(td_elements from, int64_t first, int count) {
    quad<T> values;
    if constexpr (std::is_same_v<T, float>) {
        if (auto *whole = as_quad<float>(from, TD_FLOAT32, first, count))
            return *whole;
        if (auto *whole = as_quad<__nv_bfloat16>(from, TD_BFLOAT16, first, count)) {
            quad<__nv_bfloat16> stored = *whole;
            TD_FOR_EACH_LANE (i)
                values.at[i] = __bfloat162float(stored.at[i]);
            return values;
        }
    }
    TD_FOR_EACH_LANE (i)
        values.at[i] = i == 0 || i < count ? load<T>(from, first + i) : values.at[0];
    return values;
}

template <class T>
__device__ void store_quad(td_elements to, int64_t first, int count, quad<T> values) {
    if constexpr (std::is_same_v<T, float>) {
        if (auto *whole = as_quad<float>(to, TD_FLOAT32, first, count)) {
            *whole = values;
            return;
        }
        if (auto *whole = as_quad<__nv_bfloat16>(to, TD_BFLOAT16, first, count)) {
            quad<__nv_bfloat16> stored;
            TD_FOR_EACH_LANE (i)
                stored.at[i] = __float2bfloat16_rn(values.at[i]);
            *whole = stored;
            return;
        }
    }
    TD_FOR_EACH_LANE (i)
        if (i < count)
            store(to, first + i, values.at[i]);
}

/* These call `launch` with a zero of the type in which elements of `dtype` are computed. */
template <class Launch> cudaError_t in_real_type(td_dtype dtype, Launch launch) {
    return dtype == TD_FLOAT64 ? launch(0.0) : launch(0.0F);
}

template <class Launch> cudaError_t in_type(td_dtype dtype, Launch launch) {
    if (td_dtype_in(dtype, TD_FLOATS))
        return in_real_type(dtype, launch);
    return dtype == TD_UINT64 ? launch(uint64_t{0}) : launch(int64_t{0});
}

/* Integers wrap, and the extremes keep a NaN. */
template <class T> __device__ T combine(td_fold fold, T a, T b) {
    using wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    switch (fold) {
    case TD_FOLD_SUM:
        return (T)((wrapping)a + (wrapping)b);
    case TD_FOLD_MAX:
        return a > b || a != a ? a : b;
    case TD_FOLD_MIN:
        return a < b || a != a ? a : b;
    case TD_FOLD_PRODUCT:
        return (T)((wrapping)a * (wrapping)b);
    default:
        return b;
    }
}

} // namespace td
