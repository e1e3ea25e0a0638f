#include "compute/cpu/vector/transpose.h"

#include "compute/cpu/vector/vector.h"

TD_INLINE void transpose_square(float *to, int64_t to_stride, const float *from,
                                int64_t from_stride) {
    td_vec square[TD_LANES];
    TD_UNROLL
    for (int i = 0; i < TD_LANES; i++)
        square[i] = td_vec_load(from + (i * from_stride));
    td_vec_transpose(square);
    TD_UNROLL
    for (int i = 0; i < TD_LANES; i++)
        td_vec_store(to + (i * to_stride), square[i]);
}

static void transpose_block(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                            int64_t rows, int64_t columns) {
    if (rows < TD_LANES || columns < TD_LANES) {
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < columns; column++)
                memcpy(to + (row * to_stride) + column, from + (column * from_stride) + row,
                       sizeof *to);
        return;
    }
    /* The last square each way overlaps the one before it, so that there is no remainder. */
    for (int64_t down = 0; down < rows; down += TD_LANES) {
        int64_t row = TD_MIN(down, rows - TD_LANES);
        for (int64_t across = 0; across < columns; across += TD_LANES) {
            int64_t column = TD_MIN(across, columns - TD_LANES);
            transpose_square(to + (row * to_stride) + column, to_stride,
                             from + (column * from_stride) + row, from_stride);
        }
    }
}

const td_transposition_routines TD_VARIANT(td_transposition) = {transpose_block};
