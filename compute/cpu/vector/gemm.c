#include "compute/cpu/vector/gemm.h"

#include "compute/core/rounding.h"
#include "compute/cpu/vector/functions.h"

enum {
    PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES,
    /* Three quarters of the registers hold sums, and the rest feed them. */
    TILE_VECTORS = TD_VEC_REGISTERS * 3 / 4,
    TILE_ROWS = TD_MIN(6, TILE_VECTORS / PANEL_VECTORS),
    MOST_PANELS = 4,
    CACHE_LINE = 64,
};

/* ---- The epilogue, on sums in memory ---- */

TD_INLINE td_vec clip(td_vec x, td_activation bounds) {
    return td_vec_min(td_vec_splat(bounds.high), td_vec_max(td_vec_splat(bounds.low), x));
}

TD_INLINE td_vec activate(td_activation_kind kind, td_activation activation, td_vec x) {
    switch (kind) {
    case TD_ACTIVATE_NOTHING:
        break;
    case TD_ACTIVATE_CLIP:
        return clip(x, activation);
    case TD_ACTIVATE_GELU:
        return td_vec_gelu(x);
    case TD_ACTIVATE_GELU_TANH:
        return td_vec_gelu_tanh(x);
    case TD_ACTIVATE_SIGMOID:
        return td_vec_sigmoid(x);
    case TD_ACTIVATE_TANH:
        return td_vec_tanh(x);
    case TD_ACTIVATE_SILU:
        return x * td_vec_sigmoid(x);
    case TD_ACTIVATE_HARD_SWISH:
        return x * clip((x * (1.0F / 6)) + 0.5F, (td_activation){.high = 1});
    case TD_ACTIVATE_LEAKY_RELU:
        return td_vec_select(x < 0, x * activation.low, x);
    }
    return x;
}

/* The formulas are long chains, so several run side by side. */
TD_INLINE void activate_as(td_activation_kind kind, td_activation activation, float *c,
                           int64_t stride, int64_t rows, int64_t columns) {
    int64_t whole = columns - (columns % TD_PANEL_WIDTH);
    for (float *row = c; row < c + (rows * stride); row += stride) {
        for (float *at = row; at < row + whole; at += TD_PANEL_WIDTH) {
            td_vec y[PANEL_VECTORS];
            TD_UNROLL
            for (int64_t v = 0; v < PANEL_VECTORS; v++)
                y[v] = activate(kind, activation, td_vec_load(at + (v * TD_LANES)));
            TD_UNROLL
            for (int64_t v = 0; v < PANEL_VECTORS; v++)
                td_vec_store(at + (v * TD_LANES), y[v]);
        }
        for (int64_t j = whole; j < columns; j += TD_LANES) {
            int count = (int)TD_MIN(TD_LANES, columns - j);
            td_vec y = activate(kind, activation, td_vec_load_part(row + j, count));
            td_vec_store_part(row + j, y, count);
        }
    }
}

static void activate_block(td_activation activation, float *c, int64_t stride, int64_t rows,
                           int64_t columns) {
    switch (activation.kind) {
    case TD_ACTIVATE_NOTHING:
        break;
#define CASE(kind, name)                                                                           \
    case kind:                                                                                     \
        activate_as(kind, activation, c, stride, rows, columns);                                   \
        break;
        TD_ACTIVATIONS(CASE)
#undef CASE
    }
}

/* Keeps the compiler from merging a product with the sum after it, which it would do in some
 * copies of the epilogue and not in others. */
TD_INLINE td_vec scaled(td_vec x, td_vec scale) {
    return td_vec_fma(x, scale, td_vec_splat(-0.0F));
}

static void apply_epilogue(const td_epilogue *epilogue, float *c, int64_t stride, int64_t rows,
                           int64_t columns) {
    const td_epilogue e = *epilogue;
    for (int64_t i = 0; i < rows && (e.scale || e.shift || e.residual); i++)
        for (int64_t j = 0; j < columns; j += TD_LANES) {
            int count = (int)TD_MIN(TD_LANES, columns - j);
            td_vec y = td_vec_load_part(c + (i * stride) + j, count);
            if (e.scale)
                y = scaled(y, td_vec_load_part(e.scale + j, count));
            if (e.shift)
                y += td_vec_load_part(e.shift + j, count);
            if (e.residual)
                y += td_vec_load_part(e.residual + (i * e.residual_stride) + j, count);
            td_vec_store_part(c + (i * stride) + j, y, count);
        }
    /* A lone row may come with any stride. */
    activate_block(e.activation, c, TD_MAX(stride, columns), rows, columns);
}

/* ---- Packing ---- */

static void transpose_edge(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                           int rows, int columns) {
    td_vec square[TD_LANES];
    TD_UNROLL
    for (int j = 0; j < TD_LANES; j++)
        square[j] = j < columns ? td_vec_load_part(from + (j * from_stride), rows) : td_vec_zero();
    td_vec_transpose(square);
    for (int i = 0; i < rows; i++)
        td_vec_store_part(to + (i * to_stride), square[i], columns);
}

/* to[i * to_stride + j] = from[i + j * from_stride] */
static void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                      int64_t rows, int64_t columns) {
    for (int64_t first = 0; first < columns; first += TD_PANEL_WIDTH)
        for (int64_t i = 0; i < rows; i += TD_LANES)
            for (int64_t j = first; j < TD_MIN(columns, first + TD_PANEL_WIDTH); j += TD_LANES) {
                const float *source = from + i + (j * from_stride);
                float *target = to + (i * to_stride) + j;
                if (i + TD_LANES > rows || j + TD_LANES > columns) {
                    transpose_edge(target, to_stride, source, from_stride,
                                   (int)TD_MIN(TD_LANES, rows - i),
                                   (int)TD_MIN(TD_LANES, columns - j));
                    continue;
                }
                td_vec square[TD_LANES];
                TD_UNROLL
                for (int lane = 0; lane < TD_LANES; lane++)
                    square[lane] = td_vec_load(source + (lane * from_stride));
                td_vec_transpose(square);
                TD_UNROLL
                for (int lane = 0; lane < TD_LANES; lane++)
                    td_vec_store(target + (lane * to_stride), square[lane]);
            }
}

static void gather(float *to, int64_t to_stride, const float *from, int64_t row_stride,
                   int64_t column_stride, int64_t rows, int64_t columns) {
    if (row_stride == 1 && column_stride != 1) {
        transpose(to, to_stride, from, column_stride, rows, columns);
        return;
    }
    for (int64_t i = 0; i < rows; i++, to += to_stride, from += row_stride) {
        int64_t j = 0;
        for (; column_stride == 1 && j + TD_LANES <= columns; j += TD_LANES)
            td_vec_store(to + j, td_vec_load(from + j));
        for (; j < columns; j++)
            to[j] = from[j * column_stride];
    }
}

static void pack(float *panels, const float *b, int64_t row_stride, int64_t column_stride,
                 int64_t depth, int64_t columns) {
    int64_t first = 0;
    if (column_stride == 1) {
        /* Along the rows of B, which is the order that the hardware fetches ahead in. */
        first = columns - (columns % TD_PANEL_WIDTH);
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < first; j += TD_PANEL_WIDTH) {
                float *to = panels + (j * depth) + (k * TD_PANEL_WIDTH);
                TD_UNROLL
                for (int lane = 0; lane < TD_PANEL_WIDTH; lane += TD_LANES)
                    td_vec_store(to + lane, td_vec_load(b + (k * row_stride) + j + lane));
            }
    }
    for (int64_t j = first; j < columns; j += TD_PANEL_WIDTH) {
        float *panel = panels + (j * depth);
        int64_t width = TD_MIN(TD_PANEL_WIDTH, columns - j);
        if (width < TD_PANEL_WIDTH)
            memset(panel, 0, (size_t)depth * TD_PANEL_WIDTH * sizeof *panel);
        gather(panel, TD_PANEL_WIDTH, b + (j * column_stride), row_stride, column_stride, depth,
               width);
    }
}

/* ---- Dot products, for a B whose columns are contiguous and meet few rows ---- */

TD_INLINE void add_dots_of(int count, float *sums, const float *x, const float *y, int64_t stride,
                           int64_t depth) {
    td_vec partial[8] = {0};
    int64_t k = 0;
    for (; k + TD_LANES <= depth; k += TD_LANES) {
        TD_UNROLL
        for (int j = 0; j < count; j++)
            partial[j] =
                td_vec_fma(td_vec_load(x + k), td_vec_load(y + (j * stride) + k), partial[j]);
    }
    int rest = (int)(depth - k);
    TD_UNROLL
    for (int j = 0; j < count; j++) {
        if (rest)
            partial[j] = td_vec_fma(td_vec_load_part(x + k, rest),
                                    td_vec_load_part(y + (j * stride) + k, rest), partial[j]);
        sums[j] += td_vec_sum_lanes(partial[j]);
    }
}

static void add_dots(float *sums, const float *x, const float *y, int64_t stride, int64_t count,
                     int64_t depth) {
    int64_t j = 0;
    for (; j + 8 <= count; j += 8)
        add_dots_of(8, sums + j, x, y + (j * stride), stride, depth);
    for (; j < count; j++)
        add_dots_of(1, sums + j, x, y + (j * stride), stride, depth);
}

/* ---- The microkernel ---- */

/* The way of a few adjacent panels down the rows of A. */
typedef struct {
    const td_gemm_block *block;
    int64_t column, row;
    const float *b;
    int64_t b_row_stride;
    /* What to prefetch: an address in the first of as many panels, and how far it moves for each
     * step in depth, so that the fetches are spread over the whole sweep. */
    uintptr_t ahead, ahead_step;
} sweep;

typedef td_vec tile[TILE_ROWS][MOST_PANELS * PANEL_VECTORS];

#define EACH_SUM(i, v)                                                                             \
    TD_UNROLL for (int64_t i = 0; i < rows; i++)                                                   \
        TD_UNROLL for (int64_t v = 0; v < (int64_t)panels * PANEL_VECTORS; v++)

TD_INLINE void multiply(int rows, int panels, tile sums, const float *const *a, const float *b,
                        sweep *s) {
    const int64_t a_step = s->block->a_rows ? 1 : s->block->a_depth_stride;
    const int64_t b_step = s->b_row_stride, panel_stride = s->block->b_panel_stride;
    uintptr_t ahead = s->ahead;
    for (int64_t left = s->block->depth, k = 0; left > 0; left--, k += a_step, b += b_step) {
        td_vec across[MOST_PANELS * PANEL_VECTORS];
        TD_UNROLL
        for (int64_t v = 0; v < (int64_t)panels * PANEL_VECTORS; v++)
            across[v] = td_vec_load(b + (v / PANEL_VECTORS * panel_stride) +
                                    (v % PANEL_VECTORS * TD_LANES));
        TD_UNROLL
        for (int panel = 0; panel < panels; panel++)
            __builtin_prefetch((const void *)(ahead + (panel * panel_stride * sizeof *b)), 0, 2);
        ahead += s->ahead_step;
        EACH_SUM(i, v) sums[i][v] = td_vec_fma(td_vec_splat(a[i][k]), across[v], sums[i][v]);
    }
    s->ahead = ahead;
}

/* All of the epilogue that is cheap enough to repeat in each copy of the microkernel. */
TD_INLINE void finish(int rows, int panels, tile sums, const sweep *s) {
    const td_epilogue *e = &s->block->epilogue;
    if (e->scale) {
        EACH_SUM(i, v)
        sums[i][v] = scaled(sums[i][v], td_vec_load(e->scale + s->column + (v * TD_LANES)));
    }
    if (e->shift) {
        EACH_SUM(i, v) sums[i][v] += td_vec_load(e->shift + s->column + (v * TD_LANES));
    }
    if (e->residual) {
        const float *residual = e->residual + (s->row * e->residual_stride) + s->column;
        EACH_SUM(i, v)
        sums[i][v] += td_vec_load(residual + (i * e->residual_stride) + (v * TD_LANES));
    }
    if (e->activation.kind == TD_ACTIVATE_CLIP) {
        EACH_SUM(i, v) sums[i][v] = clip(sums[i][v], e->activation);
    }
}

/* Rows of C lie too far apart for the hardware to see them coming. */
TD_INLINE void prefetch_results(int rows, int panels, const sweep *s, const float *c) {
    const td_epilogue *e = &s->block->epilogue;
    TD_UNROLL
    for (int64_t line = 0; line < (int64_t)rows * panels; line++) {
        int64_t i = line / panels, j = line % panels * TD_PANEL_WIDTH;
        __builtin_prefetch(c + (i * s->block->c_row_stride) + j, 1);
        if (e->residual)
            __builtin_prefetch(e->residual + ((s->row + i) * e->residual_stride) + s->column + j);
    }
}

TD_INLINE void run_strips(int rows, int panels, sweep *progress, int64_t strips) {
    const td_gemm_block *block = progress->block;
    const int64_t segments = block->a_rows ? block->segments : 1;
    const int64_t stride = block->c_row_stride;
    sweep s = *progress;
    for (; strips > 0; strips--, s.row += rows) {
        float *c = block->c + (s.row * stride) + s.column;
        prefetch_results(rows, panels, &s, c);
        tile sums;
        if (block->accumulate) {
            EACH_SUM(i, v) sums[i][v] = td_vec_load(c + (i * stride) + (v * TD_LANES));
        } else {
            EACH_SUM(i, v) sums[i][v] = td_vec_zero();
        }
        for (int64_t segment = 0; segment < segments; segment++) {
            const float *a[TILE_ROWS];
            TD_UNROLL
            for (int i = 0; i < rows; i++)
                a[i] = block->a_rows ? block->a_rows[((s.row + i) * segments) + segment]
                                     : block->a + ((s.row + i) * block->a_row_stride);
            multiply(rows, panels, sums, a, s.b + (segment * block->depth * s.b_row_stride), &s);
        }
        finish(rows, panels, sums, &s);
        EACH_SUM(i, v) td_vec_store(c + (i * stride) + (v * TD_LANES), sums[i][v]);
    }
    *progress = s;
}

/* Few rows take several panels at once, so that enough sums are in flight. */
#define FITS(rows, panels)                                                                         \
    ((rows) <= TILE_ROWS &&                                                                        \
     ((panels) == 1 || ((rows) + ((rows) > 1)) * (panels)*PANEL_VECTORS < TD_VEC_REGISTERS))

#define EACH_WIDTH(X, rows) X(rows, 1) X(rows, 2) X(rows, 4)
#define EACH_TILE(X)                                                                               \
    EACH_WIDTH(X, 1)                                                                               \
    EACH_WIDTH(X, 2) EACH_WIDTH(X, 3) EACH_WIDTH(X, 4) EACH_WIDTH(X, 5) EACH_WIDTH(X, 6)

#define DEFINE(rows, panels)                                                                       \
    static void strips_##rows##_by_##panels(sweep *s, int64_t strips) {                            \
        if (FITS(rows, panels))                                                                    \
            run_strips(rows, panels, s, strips);                                                   \
    }
EACH_TILE(DEFINE)
#undef DEFINE

static void (*const microkernels[][MOST_PANELS + 1])(sweep *s, int64_t strips) = {
#define ROW(rows, panels) [rows][panels] = strips_##rows##_by_##panels,
    EACH_TILE(ROW)
#undef ROW
};

static int panels_for(int64_t rows, int64_t columns) {
    int panels = MOST_PANELS;
    while (panels > 1 &&
           (!FITS(TD_MIN(rows, TILE_ROWS), panels) || (int64_t)panels * TD_PANEL_WIDTH > columns))
        panels /= 2;
    return panels;
}

/* A last strip of a row or two would wait on its own sums, so it shares with the one before. */
static void sweep_rows(sweep *s, int panels) {
    int64_t strips = s->block->rows / TILE_ROWS, rest = s->block->rows % TILE_ROWS;
    bool shares = strips > 0 && rest > 0 && rest <= TILE_ROWS / 3;
    if (strips > shares)
        microkernels[TILE_ROWS][panels](s, strips - shares);
    if (shares) {
        int64_t half = (TILE_ROWS + rest) / 2;
        microkernels[half][panels](s, 1);
        rest += TILE_ROWS - half;
    }
    if (rest)
        microkernels[rest][panels](s, 1);
}

/* A panel that C has only part of is computed whole, on the stack. */
static void sweep_edge(sweep s) {
    enum { ROWS = 8 * TILE_ROWS };
    _Alignas(CACHE_LINE) float sums[ROWS * TD_PANEL_WIDTH];
    const td_gemm_block *block = s.block;
    const int64_t column = s.column, width = block->columns - column;
    td_gemm_block part = *block;
    part.c = sums;
    part.c_row_stride = TD_PANEL_WIDTH;
    part.epilogue = (td_epilogue){0};
    s.block = &part;
    for (int64_t row = 0; row < block->rows; row += ROWS) {
        float *c = block->c + (row * block->c_row_stride) + column;
        part.rows = TD_MIN(ROWS, block->rows - row);
        if (block->a_rows)
            part.a_rows = block->a_rows + (row * block->segments);
        else
            part.a = block->a + (row * block->a_row_stride);
        if (block->accumulate)
            pack(sums, c, block->c_row_stride, 1, part.rows, width);
        s.row = s.column = 0;
        sweep_rows(&s, 1);
        td_epilogue epilogue = td_epilogue_at(block->epilogue, row, column);
        apply_epilogue(&epilogue, sums, TD_PANEL_WIDTH, part.rows, width);
        gather(c, block->c_row_stride, sums, TD_PANEL_WIDTH, 1, part.rows, width);
    }
}

static void run_block(const td_gemm_block *block) {
    const int64_t strips = td_divide_up(block->rows, TILE_ROWS);
    const td_activation activation = block->epilogue.activation;
    for (int64_t column = 0, width; column < block->columns && strips > 0; column += width) {
        int panels = panels_for(block->rows, block->columns - column);
        width = (int64_t)panels * TD_PANEL_WIDTH;
        sweep s = {.block = block,
                   .column = column,
                   .b = block->b + (column / TD_PANEL_WIDTH * block->b_panel_stride),
                   .b_row_stride = block->b_row_stride ? block->b_row_stride : TD_PANEL_WIDTH};
        const float *next = column + width < block->columns ? s.b + (panels * block->b_panel_stride)
                                                            : block->b_next;
        s.ahead = (uintptr_t)s.b;
        if (block->b_is_cold && next) {
            s.ahead = (uintptr_t)next;
            s.ahead_step = td_divide_up(CACHE_LINE, strips);
        }
        if (column + width > block->columns) {
            sweep_edge(s);
            break;
        }
        sweep_rows(&s, panels);
        if (activation.kind != TD_ACTIVATE_CLIP)
            activate_block(activation, block->c + column, TD_MAX(block->c_row_stride, width),
                           block->rows, width);
    }
}

const td_gemm_routines TD_VARIANT(td_gemm_loops) = {
    .tile_rows = TILE_ROWS,
    .tile_columns = TD_PANEL_WIDTH * (FITS(TILE_ROWS, MOST_PANELS) ? MOST_PANELS : 1),
    .run_block = run_block,
    .apply_epilogue = apply_epilogue,
    .pack = pack,
    .gather = gather,
    .add_dots = add_dots,
};
