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

/* Lane `lane` of vector `v` of three interleaved vectors comes from this lane of one of them. The
 * first shuffle places those of the first two, and the second those of the third. */
#define PLACE(lane, v) (((v)*TD_LANES) + (lane))
#define OF_FIRST_TWO(lane, v) ((PLACE(lane, v) / 3) + (PLACE(lane, v) % 3 == 1 ? TD_LANES : 0))
#define OF_THIRD(lane, v) (PLACE(lane, v) % 3 == 2 ? TD_LANES + (PLACE(lane, v) / 3) : (lane))
#define INTERLEAVED(a, b, c, v)                                                                    \
    TD_VEC_SHUFFLE(TD_VEC_SHUFFLE(a, b, OF_FIRST_TWO, v), c, OF_THIRD, v)

/* As for a colour image that becomes channels-last. There are at least TD_LANES rows. */
static void interleave_three(float *to, const float *from, int64_t from_stride, int64_t rows) {
    for (int64_t down = 0; down < rows; down += TD_LANES) {
        int64_t row = TD_MIN(down, rows - TD_LANES);
        td_vec a = td_vec_load(from + row), b = td_vec_load(from + from_stride + row);
        td_vec c = td_vec_load(from + (2 * from_stride) + row);
        td_vec results[] = {INTERLEAVED(a, b, c, 0), INTERLEAVED(a, b, c, 1),
                            INTERLEAVED(a, b, c, 2)};
        TD_UNROLL
        for (int64_t v = 0; v < 3; v++)
            td_vec_store(to + (3 * row) + (v * TD_LANES), results[v]);
    }
}

static void transpose_block(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                            int64_t rows, int64_t columns) {
    if (columns == 3 && to_stride == 3 && rows >= TD_LANES) {
        interleave_three(to, from, from_stride, rows);
        return;
    }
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
