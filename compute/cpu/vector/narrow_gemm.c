/* Products with a narrow B (compute/cpu/narrow.h).
 *
 * With few rows a product waits for memory, so the microkernel here reads B as it is stored, and
 * widens each vector just before it multiplies by it. Like that of gemm32.c it keeps a strip of
 * sums in registers, and adds to them in the same order. With many rows, `widen` makes panels for
 * that one instead. */
#include "compute/cpu/vector/narrow_gemm.h"

#include "compute/core/rounding.h"
#include "compute/cpu/vector/narrow_loads.h"

enum {
    PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES,
    STRIP_ROWS = TD_MIN(6, TD_VEC_REGISTERS * 3 / 4 / PANEL_VECTORS),
    MOST_VECTORS = 4,
    CACHE_LINE = 64,
};

// clang-format off
#define EACH_ROW(i) TD_UNROLL for (int i = 0; i < rows; i++)
#define EACH_VECTOR(v) TD_UNROLL for (int64_t v = 0; v < (int64_t)panels * PANEL_VECTORS; v++)
// clang-format on

/* Reads a few adjacent panels of B, a row at a time. */
typedef struct {
    const char *columns[MOST_VECTORS];
    int bits;
    td_vec scales[MOST_VECTORS], zero_points[MOST_VECTORS]; /* of the block in hand */
} reader;

/* Readies `r` for the rows from `k` on, and returns the end of those that it is good for. */
TD_INLINE int64_t start_reading(td_load_kind kind, int panels, reader *r, const td_narrow *b,
                                int64_t column, int64_t k, int64_t end) {
    r->bits = b->elements.bits;
    const char *first = td_column_at(kind, &b->elements, column);
    EACH_VECTOR(v) {
        r->columns[v] = first + (v / PANEL_VECTORS * b->elements.panel_bytes) +
                        td_lane_bytes(kind, v % PANEL_VECTORS * TD_LANES);
    }
    if (kind != TD_LOAD_CODES)
        return end;
    const int64_t block = k / b->block_size;
    EACH_VECTOR(v) {
        r->scales[v] = td_load_any(&b->scales, column + (v * TD_LANES), block);
        r->zero_points[v] = td_load_zero_points(b, column + (v * TD_LANES), block);
    }
    return TD_MIN(end, (block + 1) * b->block_size);
}

TD_INLINE td_vec read_row(td_load_kind kind, const reader *r, int64_t v, int64_t k) {
    td_vec row = td_load_row(kind, r->columns[v], r->bits, k);
    return kind == TD_LOAD_CODES ? (row - r->zero_points[v]) * r->scales[v] : row;
}

/* ---- Widening ---- */

TD_INLINE void widen_panel(td_load_kind kind, float *to, const td_narrow_part *b, int64_t column,
                           int64_t depth) {
    const int panels = 1;
    for (int64_t k = b->first_depth, end = k + depth; k < end;) {
        reader r;
        for (int64_t stop = start_reading(kind, panels, &r, b->b, column, k, end); k < stop; k++) {
            EACH_VECTOR(v) {
                td_vec_store(to + (v * TD_LANES), read_row(kind, &r, v, k));
            }
            to += TD_PANEL_WIDTH;
        }
    }
}

static void widen(float *panels, const td_narrow_part *b, int64_t depth, int64_t columns) {
    const td_load_kind kind = td_load_kind_of(&b->b->elements);
    for (int64_t j = 0; j < columns; j += TD_PANEL_WIDTH) {
        if (kind == TD_LOAD_FLOAT16)
            widen_panel(TD_LOAD_FLOAT16, panels + (j * depth), b, b->first_column + j, depth);
        else if (kind == TD_LOAD_BFLOAT16)
            widen_panel(TD_LOAD_BFLOAT16, panels + (j * depth), b, b->first_column + j, depth);
        else
            widen_panel(TD_LOAD_CODES, panels + (j * depth), b, b->first_column + j, depth);
    }
}

/* ---- The microkernel ---- */

/* The progress of a few adjacent panels down the rows of A. Meanwhile the panels after them are
 * prefetched: `ahead` moves by `ahead_step` for each step in depth. */
typedef struct {
    const td_gemm *gemm;
    int64_t row, column;
    uintptr_t ahead, ahead_step;
} sweep;

typedef td_vec strip_sums[STRIP_ROWS][MOST_VECTORS];

TD_INLINE void add_products(td_load_kind kind, int rows, int panels, strip_sums sums, sweep *s) {
    const td_gemm *g = s->gemm;
    const td_narrow_part *b = &g->narrow;
    const float *a = g->a + (s->row * g->a_row_stride);
    const int64_t a_stride = g->a_row_stride, a_step = g->a_depth_stride;
    const uintptr_t ahead_step = s->ahead_step;
    uintptr_t ahead = s->ahead;
    for (int64_t k = b->first_depth, end = k + g->depth, at = 0; k < end;) {
        reader r;
        int64_t stop = start_reading(kind, panels, &r, b->b, b->first_column + s->column, k, end);
        for (; k < stop; k++, at += a_step, ahead += ahead_step) {
            __builtin_prefetch((const void *)ahead, 0, 2);
            if (panels > 2 && kind != TD_LOAD_CODES)
                __builtin_prefetch((const void *)(ahead + CACHE_LINE), 0, 2);
            td_vec across[MOST_VECTORS];
            EACH_VECTOR(v) {
                across[v] = read_row(kind, &r, v, k);
            }
            EACH_ROW(i) {
                EACH_VECTOR(v) {
                    sums[i][v] =
                        td_vec_fma(td_vec_splat(a[(i * a_stride) + at]), across[v], sums[i][v]);
                }
            }
        }
    }
    s->ahead = ahead;
}

TD_INLINE void run_strip(td_load_kind kind, int rows, int panels, sweep *s) {
    const td_gemm *g = s->gemm;
    const int64_t width = TD_MIN(g->columns - s->column, (int64_t)panels * TD_PANEL_WIDTH);
    float *c = g->c + (s->row * g->c_row_stride) + s->column;
    strip_sums sums;
    _Alignas(CACHE_LINE) float kept[STRIP_ROWS][MOST_VECTORS * TD_LANES];
    for (int i = 0; i < rows && g->accumulate; i++) {
        memset(kept[i], 0, sizeof kept[i]);
        memcpy(kept[i], c + (i * g->c_row_stride), (size_t)width * sizeof *c);
    }
    EACH_ROW(i) {
        EACH_VECTOR(v) {
            sums[i][v] = g->accumulate ? td_vec_load(kept[i] + (v * TD_LANES)) : td_vec_zero();
        }
    }
    add_products(kind, rows, panels, sums, s);
    EACH_ROW(i) {
        EACH_VECTOR(v) {
            td_vec_store(kept[i] + (v * TD_LANES), sums[i][v]);
        }
    }
    for (int row = 0; row < rows; row++)
        TD_EACH_VECTOR(width, td_vec_store_some(c + (row * g->c_row_stride) + i,
                                                td_vec_load(kept[row] + i), count));
    s->row += rows;
}

/* The most panels whose sums fit in the registers, beside those that feed them. */
#define MOST_PANELS(rows) (TD_LANES == 8 && (rows) > 2 ? 1 : MOST_VECTORS / PANEL_VECTORS)

#define EACH_HEIGHT(X, kind) X(kind, 1) X(kind, 2) X(kind, 3) X(kind, 4) X(kind, 5) X(kind, 6)
#define EACH_STRIP(X)                                                                              \
    EACH_HEIGHT(X, TD_LOAD_FLOAT16) EACH_HEIGHT(X, TD_LOAD_BFLOAT16) EACH_HEIGHT(X, TD_LOAD_CODES)

#define DEFINE(kind, rows)                                                                         \
    static void strip_##kind##_##rows(sweep *s, int panels) {                                      \
        if ((rows) <= STRIP_ROWS && MOST_PANELS(rows) > 1 && panels > 1)                           \
            run_strip(kind, rows, MOST_PANELS(rows), s);                                           \
        else if ((rows) <= STRIP_ROWS)                                                             \
            run_strip(kind, rows, 1, s);                                                           \
    }
EACH_STRIP(DEFINE)
#undef DEFINE

static void (*const microkernels[][7])(sweep *s, int panels) = {
#define ROW(kind, rows) [kind][rows] = strip_##kind##_##rows,
    EACH_STRIP(ROW)
#undef ROW
};

static void multiply(const td_gemm *gemm) {
    const td_panels *elements = &gemm->narrow.b->elements;
    const td_load_kind kind = td_load_kind_of(elements);
    const int64_t strips = td_divide_up(gemm->rows, STRIP_ROWS);
    int panels = MOST_PANELS(gemm->rows);
    for (int64_t column = 0; column < gemm->columns; column += (int64_t)panels * TD_PANEL_WIDTH) {
        if (td_divide_up(gemm->columns - column, TD_PANEL_WIDTH) < panels)
            panels = 1;
        const char *first = td_column_at(kind, elements, gemm->narrow.first_column + column);
        sweep s = {.gemm = gemm,
                   .column = column,
                   .ahead = (uintptr_t)first + (panels * elements->panel_bytes),
                   .ahead_step =
                       td_divide_up((int64_t)panels * TD_PANEL_WIDTH * elements->bits / 8, strips)};
        for (int64_t left = strips; left > 0; left--)
            microkernels[kind][(gemm->rows - s.row) / left](&s, panels);
    }
}

const td_narrow_gemm_routines TD_VARIANT(td_narrow_gemm_loops) = {
    .widen = widen,
    .multiply = multiply,
    /* Without an instruction for it, widening a half costs as much as widening a code. */
    .most_rows_for_halves = TD_LANES > 4 ? 4 * STRIP_ROWS : STRIP_ROWS,
    .most_rows_for_codes = STRIP_ROWS,
};
