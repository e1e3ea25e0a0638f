/* Reading a td_panels a vector at a time, for the files of this folder and of ../integer. */
#pragma once

#include "compute/cpu/narrow.h"
#include "compute/cpu/vector/byte_lanes.h"

typedef enum { TD_LOAD_FLOAT32, TD_LOAD_FLOAT16, TD_LOAD_BFLOAT16, TD_LOAD_CODES } td_load_kind;

TD_INLINE td_load_kind td_load_kind_of(const td_panels *matrix) {
    switch (matrix->dtype) {
    case TD_FLOAT32:
        return TD_LOAD_FLOAT32;
    case TD_FLOAT16:
        return TD_LOAD_FLOAT16;
    case TD_BFLOAT16:
        return TD_LOAD_BFLOAT16;
    default:
        return TD_LOAD_CODES;
    }
}

TD_INLINE td_vec td_vec_load_float16(const void *from) {
#if defined(TD_VEC_AVX512)
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif defined(TD_VEC_AVX2)
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined(TD_VEC_NEON)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    uint16_t halves __attribute__((vector_size(TD_LANES * 2)));
    memcpy(&halves, from, sizeof halves);
    td_uvec bits = __builtin_convertvector(halves, td_uvec);
    td_ivec magnitude = (td_ivec)bits & 0x7FFF;
    td_ivec wide = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
    td_vec x =
        td_vec_select(magnitude < 0x400, td_vec_from_ints(magnitude) * 0x1p-24F, (td_vec)wide);
    return (td_vec)((td_uvec)x | ((bits & 0x8000) << 16));
#endif
}

/* The distance from a panel's first column to another of its columns. */
TD_INLINE int64_t td_lane_bytes(td_load_kind kind, int64_t lane) {
    return lane * (kind == TD_LOAD_FLOAT16 ? 2 : 4);
}

/* The address of a column's first element. */
TD_INLINE const char *td_column_at(td_load_kind kind, const td_panels *matrix, int64_t column) {
    return (const char *)matrix->data + ((column >> 4) * matrix->panel_bytes) +
           td_lane_bytes(kind, column & 15);
}
_Static_assert(TD_PANEL_WIDTH == 1 << 4, "td_column_at divides by shifting");

/* Row `k` of a vector of columns. Only codes need `bits`, and they come unsigned and unscaled. */
TD_INLINE td_vec td_load_row(td_load_kind kind, const char *columns, int bits, int64_t k) {
    const int64_t row_bytes = td_lane_bytes(kind, TD_PANEL_WIDTH);
    switch (kind) {
    case TD_LOAD_FLOAT32:
        return (td_vec)td_ivec_load(columns + (k * row_bytes));
    case TD_LOAD_FLOAT16:
        return td_vec_load_float16(columns + (k * row_bytes));
    case TD_LOAD_BFLOAT16:
        return (td_vec)(((td_uvec)td_ivec_load(columns + ((k >> 1) * row_bytes)) << (~k & 1) * 16) &
                        0xFFFF0000);
    case TD_LOAD_CODES:
        break;
    }
    td_uvec words = (td_uvec)td_ivec_load(columns + ((k * bits >> 5) * row_bytes));
    return td_vec_from_ints((td_ivec)((words >> (k * bits & 31)) & ((1U << bits) - 1)));
}

/* The same, outside the innermost loops. */
TD_INLINE td_vec td_load_any(const td_panels *matrix, int64_t column, int64_t k) {
    td_load_kind kind = td_load_kind_of(matrix);
    return td_load_row(kind, td_column_at(kind, matrix, column), matrix->bits, k);
}

TD_INLINE td_vec td_load_zero_points(const td_narrow *b, int64_t column, int64_t block) {
    td_vec offset = td_vec_splat(b->offset);
    return b->zero_points.data ? td_load_any(&b->zero_points, column, block) + offset : offset;
}
