/* This file is compiled without contraction, so that a product and a sum round apart on every
 * processor. A result in bytes is then the same on all of them, unless its activation is a curve.
 *
 * A few rows go through each stage side by side, which hides the stages' latency and shares the
 * cost of asking whether each is present. */
#include "compute/cpu/vector/integer_finish.h"

#include "compute/cpu/vector/activation.h"
#include "compute/cpu/vector/byte_lanes.h"

enum {
    ROWS = 4,
    AHEAD = 64, /* columns: the next block's floats are fetched while this one's are done */
};
#define EACH_ROW TD_UNROLL for (int r = 0; r < ROWS; r++)

/* What one vector of columns needs. */
typedef struct {
    int64_t first;
    int count;
    td_uvec offset, b_zero, b_total;
    td_vec scale, shift;
} column_terms;

TD_INLINE column_terms terms_of(const td_integer_block *block, int64_t first, int count) {
    column_terms terms = {
        .first = first,
        .count = count,
        .b_zero = (td_uvec)td_ivec_load(block->b_zeros + first),
        .b_total = (td_uvec)td_ivec_load(block->b_totals + first),
        .scale = block->scale ? td_vec_load_some(block->scale + first, count, 0) : td_vec_splat(1),
        .shift = block->shift ? td_vec_load_some(block->shift + first, count, 0) : td_vec_zero()};
    if (block->bias)
        memcpy(&terms.offset, block->bias + first, (size_t)count * sizeof(int32_t));
    if (block->rows_are_alike) {
        terms.offset -= terms.b_total * (uint32_t)block->a_zeros[0];
        terms.scale *= block->a_scales[0];
    }
    return terms;
}

/* ROWS rows from `top` on; or, if `step` is 0, that one row ROWS times over. */
typedef struct {
    int64_t top, step;
} row_group;

TD_INLINE int64_t row_of(row_group rows, int r) {
    return rows.top + (r * rows.step);
}

TD_INLINE void load_sums(const td_integer_block *block, const column_terms *terms, row_group rows,
                         td_uvec *sums) {
    const int32_t *raw = block->sums + (rows.top * block->sum_stride) + terms->first;
    const int64_t stride = rows.step * block->sum_stride;
    EACH_ROW sums[r] = terms->offset + (td_uvec)td_ivec_load(raw + (r * stride));
    if (!block->rows_are_alike) {
        EACH_ROW sums[r] -= terms->b_total * (uint32_t)block->a_zeros[row_of(rows, r)];
    }
    if (block->a_sums) {
        EACH_ROW sums[r] -= terms->b_zero * (uint32_t)block->a_sums[row_of(rows, r)];
    }
}

/* A grid, as the vectors that rounding to it needs. */
typedef struct {
    td_vec inverse, low, high;
    float zero;
} rounding;

TD_INLINE rounding rounding_to(td_grid grid) {
    return (rounding){td_vec_splat(grid.scale != 0 ? 1 / grid.scale : 0),
                      td_vec_splat(grid.low - grid.zero), td_vec_splat(grid.high - grid.zero),
                      grid.zero};
}

/* The nearest whole number of steps that the grid has, plus TD_ROUNDER. A NaN gives the lowest. */
TD_INLINE td_vec within(const rounding *to, td_vec steps) {
    return td_vec_min(td_vec_max(steps, to->low), to->high) + TD_ROUNDER;
}

TD_INLINE td_vec nearest_steps(const rounding *to, td_vec y) {
    return within(to, y * to->inverse);
}

TD_INLINE void add_residual(const td_integer_block *block, int64_t first, row_group rows, int count,
                            td_vec *y) {
    int64_t at[ROWS];
    EACH_ROW at[r] = (row_of(rows, r) * block->residual_stride) + first;
    if (block->residual_dtype == TD_FLOAT32) {
        EACH_ROW __builtin_prefetch((const float *)block->residual + at[r] + AHEAD, 0, 2);
        EACH_ROW y[r] += td_vec_load_some((const float *)block->residual + at[r], count, 0);
        return;
    }
    const td_grid grid = block->epilogue->residual;
    const int32_t flip = block->residual_dtype == TD_INT8 ? 0x80 : 0;
    const int32_t zero = (int32_t)grid.zero + flip;
    EACH_ROW {
        td_ivec bytes = td_load_some_bytes((const uint8_t *)block->residual + at[r], count);
        y[r] += td_vec_from_ints((bytes ^ flip) - zero) * grid.scale;
    }
}

TD_INLINE void activate_rows(td_activation activation, td_vec *y) {
    switch (activation.kind) {
    case TD_ACTIVATE_NOTHING:
        break;
#define CASE(kind, name)                                                                           \
    case kind:                                                                                     \
        EACH_ROW y[r] = td_vec_activate(kind, activation, y[r]);                                   \
        break;
        TD_ACTIVATIONS(CASE)
#undef CASE
    }
}

typedef struct {
    td_integer_block block;
    td_integer_epilogue epilogue;
    rounding between, output;
    bool only_requantizes;
} finishing;

TD_INLINE void finish_rows(const finishing *f, const column_terms *terms, row_group rows,
                           int count) {
    const td_integer_block *block = &f->block;
    int64_t at[ROWS];
    td_uvec sums[ROWS];
    td_vec y[ROWS];
    EACH_ROW at[r] =
        (rows.top * block->c_stride) + terms->first + (r * (rows.step * block->c_stride));
    load_sums(block, terms, rows, sums);
    if (f->epilogue.dtype == TD_INT32) {
        EACH_ROW memcpy((int32_t *)block->c + at[r], &sums[r], (size_t)count * sizeof(int32_t));
        return;
    }
    EACH_ROW y[r] = td_vec_from_ints((td_ivec)sums[r]);
    if (block->rows_are_alike) {
        EACH_ROW y[r] = (y[r] * terms->scale) + terms->shift;
    } else {
        EACH_ROW y[r] = (y[r] * (terms->scale * block->a_scales[row_of(rows, r)])) + terms->shift;
    }
    if (f->epilogue.rounding.scale != 0) {
        EACH_ROW y[r] = (nearest_steps(&f->between, y[r]) - TD_ROUNDER) * f->epilogue.rounded_scale;
    }
    if (block->residual)
        add_residual(block, terms->first, rows, count, y);
    activate_rows(f->epilogue.activation, y);
    if (f->epilogue.dtype == TD_FLOAT32) {
        EACH_ROW __builtin_prefetch((float *)block->c + at[r] + AHEAD, 1, 2);
        EACH_ROW td_vec_store_some((float *)block->c + at[r], y[r], count);
        return;
    }
    EACH_ROW td_store_low_bytes((uint8_t *)block->c + at[r],
                                (td_ivec)(nearest_steps(&f->output, y[r]) + f->output.zero), count);
}

/* Most layers of a static graph only scale their sums into bytes, and their products are so quick
 * that this counts. */
static bool only_requantizes(const td_integer_block *block) {
    const td_integer_epilogue *epilogue = block->epilogue;
    return td_dtype_in(epilogue->dtype, TD_BYTES) && block->rows_are_alike && !block->a_sums &&
           !block->residual && epilogue->rounding.scale == 0 && epilogue->output.scale == 1 &&
           epilogue->activation.kind == TD_ACTIVATE_NOTHING;
}

/* Does the same as finish_rows for a whole vector of columns, and returns how many rows it did. */
TD_INLINE int64_t requantize_columns(const finishing *f, const column_terms *terms) {
    const int64_t rows = f->block.rows - (f->block.rows % ROWS);
    const int64_t sum_stride = f->block.sum_stride, stride = f->block.c_stride;
    const uint8_t flip = f->epilogue.dtype == TD_UINT8 ? 0x80 : 0;
    const int32_t rounder =
        ((td_ivec)td_vec_splat(TD_ROUNDER))[0] - ((int32_t)f->output.zero - flip);
    const int32_t *raw = f->block.sums + terms->first;
    uint8_t *c = (uint8_t *)f->block.c + terms->first;
    for (int64_t top = 0; top < rows; top += ROWS, raw += ROWS * sum_stride, c += ROWS * stride) {
        td_ivec q[ROWS];
        EACH_ROW {
            const td_uvec sums = terms->offset + (td_uvec)td_ivec_load(raw + (r * sum_stride));
            const td_vec y = (td_vec_from_ints((td_ivec)sums) * terms->scale) + terms->shift;
            q[r] = (td_ivec)within(&f->output, y) - rounder;
        }
        td_store_four_byte_rows(c, stride, q, flip);
    }
    return rows;
}

TD_INLINE void finish_columns(const finishing *f, int64_t first, int count) {
    const column_terms terms = terms_of(&f->block, first, count);
    int64_t top = f->only_requantizes && count == TD_LANES ? requantize_columns(f, &terms) : 0;
    while (top < f->block.rows) {
        const bool are_enough = top + ROWS <= f->block.rows;
        finish_rows(f, &terms, (row_group){top, are_enough}, count);
        top += are_enough ? ROWS : 1;
    }
}

static void finish(const td_integer_block *block) {
    const finishing f = {*block, *block->epilogue, rounding_to(block->epilogue->rounding),
                         rounding_to(block->epilogue->output), only_requantizes(block)};
    TD_EACH_VECTOR(f.block.columns, finish_columns(&f, i, count));
}

const td_integer_finish_routines TD_VARIANT(td_integer_finish) = {finish};
