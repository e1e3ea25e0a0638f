/* The float32 microkernel, and the packing and the epilogue around it.
 *
 * run_block takes a few adjacent panels of B and sweeps them down the rows of A, a strip of rows at
 * a time. A strip's sums stay in registers through the whole depth: each step loads one row of the
 * panels, and multiplies it by one element from each row of A. The microkernel is one inline
 * function, run_strip, of which there is a copy for each number of rows and of panels that fits in
 * the registers. During a sweep, the panels of the next one are prefetched. */
#include "compute/cpu/vector/gemm32.h"

#include "compute/core/rounding.h"
#include "compute/cpu/vector/activation.h"
#include "compute/cpu/vector/transpose.h"

enum {
    PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES,
    /* Three quarters of the registers hold sums, and the rest feed them. */
    SUM_VECTORS = TD_VEC_REGISTERS * 3 / 4,
    STRIP_ROWS = TD_MIN(6, SUM_VECTORS / PANEL_VECTORS),
    MOST_PANELS = 4,
    CHAINS = 4,
    CACHE_LINE = 64,
    /* As many prefetches as can be in flight without holding up the loads. */
    LINES_AT_ONCE = 8,
    SHALLOW_DEPTH = 128,
    PANEL_PARTS = 4,
};

/* Where vector `v` is, counting through lines of a panel's width that are `stride` apart. */
TD_INLINE int64_t panel_offset(int64_t v, int64_t stride) {
    return (v / PANEL_VECTORS * stride) + (v % PANEL_VECTORS * TD_LANES);
}

/* ---- The epilogue, on sums in memory ---- */

/* Each step of an activation waits for the one before, so a few rows go through it side by side. */
TD_INLINE void activate_rows(td_activation_kind kind, td_activation activation, float *c,
                             int64_t stride, int rows, int64_t columns) {
    for (float *at = c; at < c + columns; at += TD_PANEL_WIDTH) {
        td_vec y[CHAINS];
        TD_UNROLL
        for (int64_t v = 0; v < (int64_t)rows * PANEL_VECTORS; v++)
            y[v] = td_vec_activate(kind, activation, td_vec_load(at + panel_offset(v, stride)));
        TD_UNROLL
        for (int64_t v = 0; v < (int64_t)rows * PANEL_VECTORS; v++)
            td_vec_store(at + panel_offset(v, stride), y[v]);
    }
}

TD_INLINE void activate_as(td_activation_kind kind, td_activation activation, float *c,
                           int64_t stride, int64_t rows, int64_t columns) {
    const int group = CHAINS / PANEL_VECTORS;
    const int64_t whole = columns - (columns % TD_PANEL_WIDTH), grouped = rows - (rows % group);
    for (int64_t i = 0; i < grouped; i += group)
        activate_rows(kind, activation, c + (i * stride), stride, group, whole);
    for (int64_t i = whole < columns ? 0 : grouped; i < rows; i++)
        for (int64_t j = i < grouped ? whole : 0; j < columns; j += TD_LANES) {
            int count = (int)TD_MIN(TD_LANES, columns - j);
            float *at = c + (i * stride) + j;
            td_vec_store_part(at, td_vec_activate(kind, activation, td_vec_load_part(at, count)),
                              count);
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
    activate_block(e.activation, c, stride, rows, columns);
}

/* ---- Packing ---- */

TD_INLINE void copy_row(float *to, const float *from, int64_t length) {
    TD_EACH_VECTOR(length, td_vec_store_some(to + i, td_vec_load_some(from + i, count, 0), count));
}

static void gather(float *to, int64_t to_stride, const float *from, int64_t row_stride,
                   int64_t column_stride, int64_t rows, int64_t columns) {
    if (row_stride == 1 && column_stride != 1) {
        /* A panel's width at a time: whole cache lines out, and few streams in. */
        for (int64_t j = 0; j < columns; j += TD_PANEL_WIDTH)
            TD_VARIANT(td_transposition)
                .block(to + j, to_stride, from + (j * column_stride), column_stride, rows,
                       TD_MIN(TD_PANEL_WIDTH, columns - j));
        return;
    }
    for (int64_t i = 0; i < rows; i++, to += to_stride, from += row_stride) {
        if (column_stride == 1)
            copy_row(to, from, columns);
        else
            for (int64_t j = 0; j < columns; j++)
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

/* The progress of a few adjacent panels down the rows of A. */
typedef struct {
    const td_gemm_block *block;
    int64_t column, row;
    const float *b;
    int64_t b_row_stride;
    /* What to prefetch: an address in the first of as many panels, and how far it moves for each
     * step in depth, so that the fetches are spread over the whole sweep. */
    uintptr_t ahead, ahead_step;
    uintptr_t ahead_stride; /* between those panels */
    uintptr_t piece_end;    /* where `ahead` jumps to the next piece */
    bool is_ahead_in_parts; /* the stride is between the parts of one panel instead */
    int64_t run_length;     /* steps in depth between prefetches */
} sweep;

typedef td_vec strip_sums[STRIP_ROWS][MOST_PANELS * PANEL_VECTORS];

// clang-format off
#define EACH_ROW(i) TD_UNROLL for (int i = 0; i < rows; i++)
#define EACH_VECTOR(v) TD_UNROLL for (int64_t v = 0; v < (int64_t)panels * PANEL_VECTORS; v++)

/* Does `action` for each of the strip's sums, with `at` its place in a matrix. */
#define ACROSS(at, first, stride, action)                                                          \
    do {                                                                                           \
        __auto_type row_ = (first);                                                                \
        const int64_t stride_ = (stride);                                                          \
        EACH_ROW(i) {                                                                              \
            row_ += i ? stride_ : 0;                                                               \
            EACH_VECTOR(v) { __auto_type at = row_ + (v * TD_LANES); action; }                     \
        }                                                                                          \
    } while (0)
// clang-format on

/* Fetches the lines that so many steps in depth move `ahead` past. */
TD_INLINE void fetch_ahead(int panels, int64_t steps, sweep *s) {
    const uintptr_t panel_bytes = s->ahead_stride;
    uintptr_t end = s->ahead + (steps * s->ahead_step);
    for (uintptr_t line = s->ahead; line < end; line += CACHE_LINE) {
        if (line >= s->piece_end) {
            const uintptr_t jump = s->block->next_piece_stride - panel_bytes;
            line += jump;
            end += jump;
            s->piece_end += s->block->next_piece_stride;
        }
        if (panels == 1 && s->is_ahead_in_parts) {
            TD_UNROLLED_FOR (part, PANEL_PARTS)
                __builtin_prefetch((const void *)(line + (part * panel_bytes)), 0, 2);
            continue;
        }
        TD_UNROLL
        for (int panel = 0; panel < panels; panel++)
            __builtin_prefetch((const void *)(line + (panel * panel_bytes)), 0, 2);
    }
    s->ahead = end;
}

/* A core that runs two hardware threads issues each one's instructions at half the rate, and that
 * rate then limits the inner loop. So the loop has only loads and multiply-adds, and prefetches
 * come between runs of it. */
TD_INLINE void multiply(int rows, int panels, strip_sums sums, const float *const *a,
                        int64_t a_step, const float *b, sweep *s) {
    const int64_t b_step = s->b_row_stride, panel_stride = s->block->b_panel_stride;
    for (int64_t left = s->block->depth, k = 0; left > 0;) {
        int64_t steps = TD_MIN(left, s->run_length);
        left -= steps;
        fetch_ahead(panels, steps, s);
        const float *end = b + (steps * b_step);
        do {
            td_vec across[MOST_PANELS * PANEL_VECTORS];
            EACH_VECTOR(v) {
                across[v] = td_vec_load(b + panel_offset(v, panel_stride));
            }
            EACH_ROW(i) {
                EACH_VECTOR(v) {
                    sums[i][v] = td_vec_fma(td_vec_splat(a[i][k]), across[v], sums[i][v]);
                }
            }
            k += a_step;
            b += b_step;
        } while (b != end);
    }
}

/* A barrier that makes the compiler load its addresses again. It would otherwise compute them
 * before the inner loop, and keep them in registers that the loop needs. */
TD_INLINE void forget_addresses(void) {
    __asm__ volatile("" ::: "memory");
}

TD_INLINE void multiply_strip(int rows, int panels, strip_sums sums, sweep *s) {
    int64_t segment = 0;
    do {
        const td_gemm_block *block = s->block;
        const float *a[STRIP_ROWS], *b = s->b;
        int64_t a_step = 1;
        if (block->a_rows) {
            EACH_ROW(i) {
                a[i] = block->a_rows[((s->row + i) * block->segments) + segment];
            }
            b += segment * block->depth * s->b_row_stride;
        } else {
            EACH_ROW(i) {
                a[i] =
                    i ? a[i - 1] + block->a_row_stride : block->a + (s->row * block->a_row_stride);
            }
            a_step = block->a_depth_stride;
        }
        multiply(rows, panels, sums, a, a_step, b, s);
        forget_addresses();
    } while (s->block->a_rows && ++segment < s->block->segments);
}

TD_INLINE void prefetch_line(const float *at, int64_t vector) {
    if (vector % PANEL_VECTORS == 0)
        __builtin_prefetch(at);
}

TD_INLINE float *results(const sweep *s) {
    return s->block->c + (s->row * s->block->c_row_stride) + s->column;
}

TD_INLINE const float *residuals(const sweep *s) {
    const td_epilogue *e = &s->block->epilogue;
    return e->residual + (s->row * e->residual_stride) + s->column;
}

/* Rows of C and of the residual lie too far apart for the hardware's prefetcher, so they are
 * prefetched here, while the sums are computed. */
TD_INLINE void start_strip(int rows, int panels, strip_sums sums, const sweep *s) {
    const td_gemm_block *block = s->block;
    if (block->accumulate)
        ACROSS(at, results(s), block->c_row_stride, sums[i][v] = td_vec_load(at));
    else
        ACROSS(at, results(s), block->c_row_stride,
               (sums[i][v] = td_vec_zero(), prefetch_line(at, v)));
    if (block->epilogue.residual)
        ACROSS(at, residuals(s), block->epilogue.residual_stride, prefetch_line(at, v));
}

/* Applies the epilogue and stores the sums. Activations other than a clip are too long to repeat in
 * each copy of the microkernel, so run_block applies those afterwards. */
TD_INLINE void finish_strip(int rows, int panels, strip_sums sums, sweep *s) {
    const td_epilogue *e = &s->block->epilogue;
    if (e->scale)
        ACROSS(at, e->scale + s->column, 0, sums[i][v] = scaled(sums[i][v], td_vec_load(at)));
    if (e->shift)
        ACROSS(at, e->shift + s->column, 0, sums[i][v] += td_vec_load(at));
    if (e->residual)
        ACROSS(at, residuals(s), e->residual_stride, sums[i][v] += td_vec_load(at));
    if (e->activation.kind == TD_ACTIVATE_CLIP)
        EACH_ROW(i) {
            EACH_VECTOR(v) {
                sums[i][v] = td_vec_clip(sums[i][v], e->activation);
            }
        }
    ACROSS(at, results(s), s->block->c_row_stride, td_vec_store(at, sums[i][v]));
    s->row += rows;
}

TD_INLINE void run_strip(int rows, int panels, sweep *s) {
    strip_sums sums;
    start_strip(rows, panels, sums, s);
    multiply_strip(rows, panels, sums, s);
    finish_strip(rows, panels, sums, s);
}

/* Few rows take several panels at once, so that enough sums are in flight. */
#define FITS(rows, panels)                                                                         \
    ((rows) <= STRIP_ROWS &&                                                                       \
     ((panels) == 1 || ((rows) + ((rows) > 1)) * (panels)*PANEL_VECTORS < TD_VEC_REGISTERS))

#define EACH_WIDTH(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#define EACH_STRIP_SIZE(X)                                                                         \
    EACH_WIDTH(X, 1)                                                                               \
    EACH_WIDTH(X, 2) EACH_WIDTH(X, 3) EACH_WIDTH(X, 4) EACH_WIDTH(X, 5) EACH_WIDTH(X, 6)

#define DEFINE(rows, panels)                                                                       \
    static void strip_##rows##_by_##panels(sweep *s) {                                             \
        if (FITS(rows, panels))                                                                    \
            run_strip(rows, panels, s);                                                            \
    }
EACH_STRIP_SIZE(DEFINE)
#undef DEFINE

static void (*const microkernels[][MOST_PANELS + 1])(sweep *s) = {
#define ROW(rows, panels) [rows][panels] = strip_##rows##_by_##panels,
    EACH_STRIP_SIZE(ROW)
#undef ROW
};

/* Setting a shallow strip up costs nearly as much as multiplying it. So the commonest kind of block
 * has copies of the microkernel that loop over whole strips, and know more of it in advance. */
static bool is_plain(const sweep *s) {
    const td_gemm_block *block = s->block;
    return !block->a_rows && block->a_depth_stride == 1 && !block->accumulate &&
           !block->epilogue.residual && s->b_row_stride == TD_PANEL_WIDTH &&
           block->depth <= TD_MIN(s->run_length, SHALLOW_DEPTH);
}

TD_INLINE void run_plain_strips(int panels, sweep *shared, int64_t count) {
    td_gemm_block block = *shared->block;
    block.a_rows = NULL;
    block.a_depth_stride = 1;
    block.accumulate = false;
    block.epilogue.residual = NULL;
    sweep s = *shared;
    s.block = &block;
    s.b_row_stride = TD_PANEL_WIDTH;
    s.run_length = INT64_MAX;
    for (; count > 0; count--)
        run_strip(STRIP_ROWS, panels, &s);
    shared->row = s.row;
    shared->ahead = s.ahead;
    shared->piece_end = s.piece_end;
}

#define DEFINE(rows, panels)                                                                       \
    static void plain_strips_by_##panels(sweep *s, int64_t count) {                                \
        if (FITS(rows, panels))                                                                    \
            run_plain_strips(panels, s, count);                                                    \
    }
DEFINE(STRIP_ROWS, 1)
DEFINE(STRIP_ROWS, 2)
DEFINE(STRIP_ROWS, 3)
#undef DEFINE

/* The widest strip has no registers left for what such a loop keeps. */
static void (*const plain_microkernels[MOST_PANELS])(sweep *s, int64_t count) = {
    NULL, plain_strips_by_1, plain_strips_by_2, plain_strips_by_3};

/* As many as fit, unless that would leave a lone panel, which has too few sums to run at speed. */
static int panels_for(int64_t rows, int64_t columns) {
    const int64_t left = td_divide_up(columns, TD_PANEL_WIDTH);
    int panels = (int)TD_MIN(MOST_PANELS, left);
    while (panels > 1 && !FITS(TD_MIN(rows, STRIP_ROWS), panels))
        panels--;
    return panels > 2 && left == panels + 1 ? panels - 1 : panels;
}

/* A short strip has too few sums to hide the latency of a multiply-add. So the rows that the last
 * strip would lack are taken from as many strips as possible. */
static void sweep_rows(sweep *s, int panels) {
    const int64_t rows = s->block->rows, strips = td_divide_up(rows, STRIP_ROWS);
    const int64_t whole = TD_MAX(0, rows - (strips * (STRIP_ROWS - 1)));
    if (panels < MOST_PANELS && is_plain(s))
        plain_microkernels[panels](s, whole);
    else
        for (int64_t strip = 0; strip < whole; strip++)
            microkernels[STRIP_ROWS][panels](s);
    for (int64_t left = strips - whole; left > 0; left--)
        microkernels[(rows - s->row) / left][panels](s);
}

/* Panels that reach past the edge of C are computed whole, on the stack. */
static void sweep_edge(sweep s, int panels) {
    enum { ROWS = 4 * STRIP_ROWS };
    _Alignas(CACHE_LINE) float sums[ROWS * MOST_PANELS * TD_PANEL_WIDTH];
    const int64_t stride = (int64_t)panels * TD_PANEL_WIDTH;
    const td_gemm_block *block = s.block;
    const int64_t column = s.column, width = block->columns - column;
    td_gemm_block part = *block;
    part.c = sums;
    part.c_row_stride = stride;
    part.epilogue = (td_epilogue){0};
    s.block = &part;
    for (int64_t row = 0; row < block->rows; row += ROWS) {
        float *c = block->c + (row * block->c_row_stride) + column;
        part.rows = TD_MIN(ROWS, block->rows - row);
        if (block->a_rows)
            part.a_rows = block->a_rows + (row * block->segments);
        else
            part.a = block->a + (row * block->a_row_stride);
        if (block->accumulate) {
            memset(sums, 0, (size_t)(part.rows * stride) * sizeof *sums);
            gather(sums, stride, c, block->c_row_stride, 1, part.rows, width);
        }
        s.row = s.column = 0;
        sweep_rows(&s, panels);
        td_epilogue epilogue = td_epilogue_at(block->epilogue, row, column);
        apply_epilogue(&epilogue, sums, stride, part.rows, width);
        gather(c, block->c_row_stride, sums, stride, 1, part.rows, width);
    }
}

static void plan_prefetches(sweep *s, int panels, int64_t strips) {
    const td_gemm_block *block = s->block;
    const bool is_last = s->column + ((int64_t)panels * TD_PANEL_WIDTH) >= block->columns;
    td_panels next = block->narrow_next;
    if (block->b_is_cold)
        next = (td_panels){is_last ? block->b_next : s->b + (panels * block->b_panel_stride),
                           TD_FLOAT32, 32, block->b_panel_stride * (int64_t)sizeof(float)};
    s->run_length = block->depth;
    /* Several panels that each meet only a row or two are streamed best by the hardware alone. */
    if (!next.data || !(is_last || block->b_is_cold) ||
        (block->b_is_cold && block->rows <= 2 && panels > 1))
        return;
    s->ahead = (uintptr_t)next.data;
    s->ahead_stride = (uintptr_t)next.panel_bytes;
    if (block->next_piece_stride)
        s->piece_end = s->ahead + s->ahead_stride;
    s->ahead_step = td_divide_up(TD_PANEL_WIDTH * next.bits / 8, strips);
    s->run_length = strips * LINES_AT_ONCE / panels;
    if (next.bits < 32) {
        s->run_length = CACHE_LINE * LINES_AT_ONCE / (panels * (int64_t)s->ahead_step);
    } else if (panels == 1 && strips <= 2 && !block->next_piece_stride) {
        /* It waits for memory, which delivers several streams faster than one. */
        s->is_ahead_in_parts = true;
        s->ahead_stride = (uintptr_t)block->depth * CACHE_LINE / PANEL_PARTS;
        s->ahead_step /= PANEL_PARTS;
    }
}

static void run_block(const td_gemm_block *block) {
    const int64_t strips = td_divide_up(block->rows, STRIP_ROWS);
    const td_activation activation = block->epilogue.activation;
    for (int64_t column = 0, width; column < block->columns && strips > 0; column += width) {
        int panels = panels_for(block->rows, block->columns - column);
        width = (int64_t)panels * TD_PANEL_WIDTH;
        sweep s = {.block = block,
                   .column = column,
                   .piece_end = UINTPTR_MAX,
                   .b = block->b + (column / TD_PANEL_WIDTH * block->b_panel_stride),
                   .b_row_stride = block->b_row_stride ? block->b_row_stride : TD_PANEL_WIDTH};
        plan_prefetches(&s, panels, strips);
        if (column + width > block->columns) {
            sweep_edge(s, panels);
            break;
        }
        sweep_rows(&s, panels);
        if (activation.kind != TD_ACTIVATE_CLIP)
            activate_block(activation, block->c + column, block->c_row_stride, block->rows, width);
    }
}

const td_gemm_routines TD_VARIANT(td_gemm_loops) = {
    .strip_rows = STRIP_ROWS,
    .strip_columns = TD_PANEL_WIDTH * (FITS(STRIP_ROWS, MOST_PANELS) ? MOST_PANELS : 1),
    .run_block = run_block,
    .apply_epilogue = apply_epilogue,
    .pack = pack,
    .gather = gather,
    .add_dots = add_dots,
};
