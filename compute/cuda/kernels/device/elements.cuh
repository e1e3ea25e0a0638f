/* Reading and writing elements of any dtype. A kernel is compiled for the type that it computes in,
 * and picks its operands' dtypes as it runs, by branches that all its threads take alike. */
#pragma once

#include "compute/cuda/kernels/device/threads.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <limits>
#include <string.h>
#include <type_traits>

namespace td {

/* Dividing is many times faster in 32 bits. Leaves the quotient, and returns the remainder. */
__device__ inline int64_t split_off(int64_t &index, int64_t size) {
    if (size == 1)
        return 0;
    int64_t whole = index;
    index = (whole | size) >> 32 ? whole / size : (uint32_t)whole / (uint32_t)size;
    return whole - (index * size);
}

struct offsets {
    int64_t of[3];
};

/* Where the point of a grid with that row-major index lies in each operand. */
__device__ inline offsets locate(const td_grid &grid, int64_t index) {
    offsets at = {};
    TD_ROLLED
    for (int axis = grid.rank - 1; axis >= 0; axis--) {
        int64_t step = axis > 0 ? split_off(index, grid.sizes[axis]) : index;
        for (int operand = 0; operand < 3; operand++)
            at.of[operand] += step * grid.strides[operand][axis];
    }
    return at;
}

/* Up to four neighbouring elements, which move as a vector where they are aligned for that. */
constexpr int LANES = 4;

template <class T> struct alignas(TD_MIN(LANES * sizeof(T), 16)) quad { T at[LANES]; };

#define TD_FOR_EACH_LANE(i)                                                                        \
    TD_UNROLLED                                                                                    \
    for (int i = 0; i < td::LANES; i++)

template <class Formula, class... T> __device__ auto each_lane(Formula formula, quad<T>... given) {
    quad<decltype(formula(given.at[0]...))> results;
    TD_FOR_EACH_LANE (i)
        results.at[i] = formula(given.at[i]...);
    return results;
}

template <class T> __device__ quad<T> repeated(T value) {
    return {value, value, value, value};
}

__host__ __device__ constexpr int64_t quads_in(int64_t length) {
    return divide_up(length, LANES);
}

/* The elements of a row that one quad holds. */
struct columns {
    int64_t first;
    int count;
};

__device__ inline columns quad_at(int64_t place, int64_t width) {
    return {place * LANES, (int)TD_MIN(width - (place * LANES), LANES)};
}

/* Splits an index over the quads of many rows: leaves the row in `index`, and returns the columns.
 */
__device__ inline columns split_off_quad(int64_t &index, int64_t width) {
    return quad_at(split_off(index, quads_in(width)), width);
}

template <class To, class From> __device__ quad<To> converted(quad<From> values) {
    using between = std::conditional_t<std::is_class_v<From> || std::is_class_v<To>, float, From>;
    return each_lane([](From value) { return (To)(between)value; }, values);
}

template <class T> __device__ bool is_vector(const T *first, int count) {
    return count == LANES && (uintptr_t)first % alignof(quad<T>) == 0;
}

/* Lanes past `count`, which is at least 1, repeat the first. */
template <class T> __device__ quad<T> read_quad(const T *first, int count) {
    if (is_vector(first, count))
        return *(const quad<T> *)first;
    quad<T> values;
    TD_FOR_EACH_LANE (i)
        values.at[i] = first[i < count ? i : 0];
    return values;
}

template <class T> __device__ void write_quad(T *first, int count, quad<T> values) {
    if (is_vector(first, count)) {
        /* nvcc would merge a plain assignment with the scalar stores below. */
        using bits = std::conditional_t<sizeof(T) == 1, unsigned,
                                        std::conditional_t<sizeof(T) == 2, uint2, uint4>>;
        bits vectors[sizeof values / sizeof(bits)];
        memcpy(vectors, &values, sizeof values);
        TD_UNROLLED
        for (size_t i = 0; i < sizeof values / sizeof(bits); i++)
            __stwb((bits *)first + i, vectors[i]);
        return;
    }
    TD_FOR_EACH_LANE (i)
        if (i < count)
            first[i] = values.at[i];
}

/* Which dtypes a load or a store has code for: those of the kind that it computes in, or all. */
enum dtypes { ALIKE, ANY };

template <class T, dtypes among>
__device__ __noinline__ quad<T> load_rare(const void *data, td_dtype dtype, int64_t first,
                                          int count) {
#define TD_LOAD(wanted, Stored)                                                                    \
    if (wanted)                                                                                    \
    return converted<T>(read_quad((const Stored *)data + first, count))
    if constexpr (std::is_floating_point_v<T>) {
        TD_LOAD(dtype == TD_FLOAT32, float);
        TD_LOAD(dtype == TD_BFLOAT16, __nv_bfloat16);
        TD_LOAD(dtype == TD_FLOAT16, __half);
        TD_LOAD(dtype == TD_FLOAT64 || among == ALIKE, double);
    }
    TD_LOAD(dtype == TD_INT64, int64_t);
    TD_LOAD(dtype == TD_INT32, int32_t);
    TD_LOAD(dtype == TD_INT16, int16_t);
    TD_LOAD(dtype == TD_INT8, int8_t);
    TD_LOAD(dtype == TD_UINT64, uint64_t);
    TD_LOAD(dtype == TD_UINT32, uint32_t);
    TD_LOAD(dtype == TD_UINT16, uint16_t);
    TD_LOAD(true, uint8_t);
#undef TD_LOAD
}

/* As td_convert does it. */
template <class T> __device__ int64_t to_integer(T value, td_dtype dtype) {
    if (dtype == TD_BOOL)
        return value != 0;
    if constexpr (std::is_floating_point_v<T>) {
        if (dtype == TD_UINT64 && value >= (T)0x1p63)
            return value >= (T)0x1p64 ? -1 : (int64_t)(uint64_t)value;
        if (isnan(value))
            return 0;
        if (dtype == TD_INT32 && fabs(value) >= (T)0x1p31)
            return value > 0 ? INT32_MAX : INT32_MIN;
        if (fabs(value) >= (T)0x1p63)
            return value > 0 ? INT64_MAX : INT64_MIN;
    }
    return (int64_t)value;
}

template <class T, dtypes among>
__device__ __noinline__ void store_rare(void *data, td_dtype dtype, int64_t first, int count,
                                        quad<T> values) {
#define TD_STORE(wanted, Stored, values)                                                           \
    if (wanted)                                                                                    \
    return write_quad((Stored *)data + first, count, converted<Stored>(values))
    if constexpr (std::is_floating_point_v<T> || among == ANY) {
        TD_STORE(dtype == TD_FLOAT32, float, values);
        TD_STORE(dtype == TD_BFLOAT16, __nv_bfloat16, values);
        TD_STORE(dtype == TD_FLOAT16, __half, values);
        TD_STORE(dtype == TD_FLOAT64 || among == ALIKE, double, values);
    }
    quad<int64_t> bits = each_lane([&](T value) { return to_integer(value, dtype); }, values);
    TD_STORE(dtype == TD_INT64 || dtype == TD_UINT64, uint64_t, bits);
    TD_STORE(dtype == TD_INT32 || dtype == TD_UINT32, uint32_t, bits);
    TD_STORE(dtype == TD_INT16 || dtype == TD_UINT16, uint16_t, bits);
    TD_STORE(true, uint8_t, bits);
#undef TD_STORE
}

/* Only aligned float32 is inlined. That path does not convert what it loads, so a thread can have
 * several loads in flight. An integer T takes only integers. */
template <class T, dtypes among = ALIKE>
__device__ quad<T> load_quad(td_elements from, int64_t first, int count) {
    if constexpr (std::is_same_v<T, float>)
        if (from.dtype == TD_FLOAT32 && is_vector((const T *)from.data + first, count))
            return *(const quad<T> *)((const T *)from.data + first);
    return load_rare<T, among>(from.data, from.dtype, first, count);
}

template <dtypes among = ALIKE, class T>
__device__ void store_quad(td_elements to, int64_t first, int count, quad<T> values) {
    if constexpr (std::is_same_v<T, float>)
        if (to.dtype == TD_FLOAT32 && is_vector((T *)to.data + first, count))
            return write_quad((T *)to.data + first, LANES, values);
    store_rare<T, among>(to.data, to.dtype, first, count, values);
}

template <class T>
constexpr td_dtype dtype_of = std::is_same_v<T, float>     ? TD_FLOAT32
                              : std::is_same_v<T, double>  ? TD_FLOAT64
                              : std::is_same_v<T, int64_t> ? TD_INT64
                                                           : TD_UINT64;

template <class T, dtypes among = ALIKE> __device__ T load(td_elements from, int64_t i) {
    return from.dtype == dtype_of<T> ? ((const T *)from.data)[i]
                                     : load_rare<T, among>(from.data, from.dtype, i, 1).at[0];
}

template <class T> __device__ void store(td_elements to, int64_t i, T value) {
    store_rare<T, ALIKE>(to.data, to.dtype, i, 1, repeated(value));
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

template <class T> __device__ quad<T> combine(td_fold fold, quad<T> a, quad<T> b) {
    if (fold == TD_FOLD_SUM)
        return each_lane([](T x, T y) { return combine(TD_FOLD_SUM, x, y); }, a, b);
    return each_lane([&](T x, T y) { return combine(fold, x, y); }, a, b);
}

/* What changes nothing when it is combined. */
template <class T> T neutral(td_fold fold) {
    using limits = std::numeric_limits<T>;
    T highest = limits::has_infinity ? limits::infinity() : limits::max();
    T lowest = limits::has_infinity ? -limits::infinity() : limits::lowest();
    if (fold == TD_FOLD_MAX)
        return lowest;
    if (fold == TD_FOLD_MIN)
        return highest;
    return fold == TD_FOLD_PRODUCT ? 1 : 0;
}

/* Combines the first `count` lanes across a team. All its members must give the same `count`, as
 * must the teams beside it. */
template <class T>
__device__ quad<T> join_lanes(team crew, td_fold fold, quad<T> own, int count = LANES) {
    TD_FOR_EACH_LANE (i)
        if (i < count)
            own.at[i] = crew.join(own.at[i], [&](T a, T b) { return combine(fold, a, b); });
    return own;
}

} // namespace td
