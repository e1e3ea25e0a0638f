/* The 8-bit product, cut into pieces at three levels:
 *
 *   tiles    for the workers: cells of a grid over C, whose parts of B fit the second-level cache.
 *   blocks   A tile copies a few dozen rows of A into scratch, which for a convolution gathers its
 *            patches. It multiplies them by a few panels at a time, over the whole depth, and
 *            finishes those sums while they are in the nearest cache (vector/integer_finish.c).
 *   strips   for the registers (integer/byte_gemm.c).
 *
 * The inner loops multiply unsigned bytes by signed ones, and know no zero points. Operands of the
 * other signedness are shifted by 128, and their zero points with them.
 *
 * A depthwise convolution goes the same way, but has sums of its own (integer/byte_depthwise.h). */
#include "compute/cpu/integer_gemm.h"

#include "compute/cpu/integer/byte_depthwise.h"
#include "compute/cpu/vector/integer_finish.h"

#include <stdalign.h>
#include <string.h>

enum {
    MOST_TILE_COLUMNS = 2048,
    MOST_TILE_WEIGHTS = 600 << 10,
    DEPTHWISE_ROWS = 28,       /* whose bands and sums fit the nearest cache */
    MOST_DEPTHWISE_TAPS = 256, /* of pairs of lines */
    ROW_BYTES = 33 * (TD_MAX_INTEGER_DEPTH + (2 * TD_BYTE_ROW_UNIT)),
    BAND_PIXELS = ROW_BYTES / sizeof(td_channel_block),
    PADDED_COLUMNS = MOST_TILE_COLUMNS + (2 * TD_PANEL_WIDTH),
};

/* In multiply-adds. */
#define LEAST_TILE_WORK 600e3
#define MOST_TILE_WORK 60e6

typedef struct {
    alignas(TD_ALIGNMENT) td_channel_block sums[TD_BYTE_BLOCK_ROWS + TD_DEPTHWISE_PIXELS];
    /* Of the tile's columns, from the start of its first panel. */
    int32_t b_zeros[PADDED_COLUMNS], b_totals[PADDED_COLUMNS];
    /* Of the block's rows. */
    int32_t a_zeros[TD_BYTE_BLOCK_ROWS], a_sums[TD_BYTE_BLOCK_ROWS];
    float a_scales[TD_BYTE_BLOCK_ROWS];
    alignas(TD_ALIGNMENT) td_channel_block depthwise_weights[MOST_DEPTHWISE_TAPS];
    union {
        uint8_t rows[ROW_BYTES];
        td_channel_block bands[BAND_PIXELS];
    };
} workspace;
_Static_assert(sizeof(workspace) <= TD_INTEGER_SCRATCH_BYTES, "it fits");

/* Rows [top, bottom) and columns [left, right) of C. */
typedef struct {
    const td_integer_gemm *gemm;
    const td_byte_gemm_routines *loops;
    td_integer_isa isa;
    const td_integer_finish_routines *finishing;
    workspace *room;
    int64_t top, bottom, left, right;
} part;

/* A filter or a dilation too large for the workspace is left to the general way. */
static bool is_depthwise(const td_integer_gemm *gemm) {
    const td_window *window = gemm->window;
    return gemm->groups > 1 && gemm->groups == gemm->b.columns &&
           gemm->b.depth == td_window_taps(window) &&
           td_line_pairs(window) * window->axes[2].kernel <= MOST_DEPTHWISE_TAPS &&
           td_band_pixels(window, DEPTHWISE_ROWS) <= BAND_PIXELS / td_line_pairs(window);
}

static int64_t panel_start(int64_t column) {
    return column - (column % TD_PANEL_WIDTH);
}

/* ---- Zero points and scales ---- */

/* Returns whether any of the zero points is other than 0. */
static bool describe_columns(const part *p) {
    const td_integer_gemm *gemm = p->gemm;
    const uint8_t *given = gemm->b_zero_points.data, flip = gemm->b_dtype == TD_INT8 ? 0x80 : 0;
    const int64_t first = panel_start(p->left), count = p->right - first;
    int32_t *zeros = p->room->b_zeros, *totals = p->room->b_totals;
    const int64_t step = gemm->b_zero_points.count > 1;
    const uint8_t *own = gemm->b_zero_points.count ? given + (first * step) : &(uint8_t){0};
    const bool are_equal = !step || memcmp(own, own + 1, (size_t)count - 1) == 0;
    if (are_equal && (own[0] ^ flip) == 0x80) {
        memset(zeros, 0, (size_t)td_round_up(count, TD_PANEL_WIDTH) * sizeof *zeros);
        memcpy(totals, gemm->b.column_sums + first, (size_t)count * sizeof *totals);
        return false;
    }
    for (int64_t j = 0; j < td_round_up(count, TD_PANEL_WIDTH); j++) {
        zeros[j] = j < count ? (own[j * step] ^ flip) - 0x80 : 0;
        totals[j] = gemm->b.column_sums[first + j] - ((int32_t)gemm->b.depth * zeros[j]);
    }
    return true;
}

static int64_t element_for(td_spread spread, int64_t row, int64_t rows) {
    if (spread.count == rows)
        return row;
    return spread.count > 1 ? row / (rows / spread.count) : 0;
}

/* Returns whether the rows all have the first one's zero point and scale. */
static bool describe_rows(const part *p, int64_t top, int64_t count) {
    const td_integer_gemm *gemm = p->gemm;
    const td_spread zeros = gemm->a_zero_points, scales = gemm->row_scales;
    const int64_t last = top + count - 1, rows = gemm->rows;
    const bool are_alike = element_for(zeros, top, rows) == element_for(zeros, last, rows) &&
                           element_for(scales, top, rows) == element_for(scales, last, rows);
    for (int64_t i = 0; i < (are_alike ? 1 : count); i++) {
        const uint8_t zero =
            zeros.count ? ((const uint8_t *)zeros.data)[element_for(zeros, top + i, rows)] : 0;
        p->room->a_zeros[i] = gemm->a_dtype == TD_INT8 ? zero ^ 0x80 : zero;
        p->room->a_scales[i] =
            scales.count ? ((const float *)scales.data)[element_for(scales, top + i, rows)] : 1;
    }
    return are_alike;
}

/* ---- Blocks ---- */

static td_byte_images images_of(const td_integer_gemm *gemm, int64_t first_channel,
                                int64_t channels) {
    static const uint8_t no_zero_point;
    const int64_t taps = gemm->window ? td_window_taps(gemm->window) : 1;
    return (td_byte_images){.window = gemm->window,
                            .x = (const uint8_t *)gemm->a + first_channel,
                            .channels = channels,
                            .pixel_stride = gemm->b.depth / taps * gemm->groups,
                            .padding = gemm->a_zero_points.count ? gemm->a_zero_points.data
                                                                 : &no_zero_point,
                            .padding_step = gemm->a_zero_points.count > 1};
}

/* Room for a block of rows. */
static td_byte_rows rows_for(const part *p, int64_t depth) {
    const int64_t stride = td_round_up_to_odd(
        td_round_up(depth, TD_BYTE_ROW_UNIT) * p->loops->copies, TD_BYTE_ROW_UNIT);
    return (td_byte_rows){p->room->rows, TD_MIN(ROW_BYTES / stride, p->loops->block_rows), depth,
                          stride, .are_small = false};
}

/* Once is enough, since nothing writes past the rows' depth. */
static void pad_with_zeros(const td_byte_rows *rows, int64_t count) {
    const int64_t last_unit = rows->depth / TD_BYTE_ROW_UNIT * TD_BYTE_ROW_UNIT;
    for (int64_t i = 0; i < TD_MIN(count, rows->count) && last_unit < rows->depth; i++)
        memset(rows->data + (i * rows->stride) + last_unit, 0, TD_BYTE_ROW_UNIT);
}

/* Describes some rows for `finish`. */
static td_integer_block block_of(const part *p, int64_t top, int64_t count) {
    return (td_integer_block){.rows = count,
                              .sum_stride = TD_BYTE_BLOCK_COLUMNS,
                              .a_zeros = p->room->a_zeros,
                              .a_scales = p->room->a_scales,
                              .rows_are_alike = describe_rows(p, top, count),
                              .residual_dtype = p->gemm->residual_dtype,
                              .epilogue = &p->gemm->epilogue,
                              .c_stride = p->gemm->c_row_stride};
}

/* Finishes columns [left, right), whose sums start at the panel of the first. */
static void finish(const part *p, td_integer_block *block, int64_t top, int64_t left,
                   int64_t right) {
    const td_integer_gemm *gemm = p->gemm;
    const int64_t described = left - panel_start(p->left);
    const size_t at = (size_t)((top * gemm->c_row_stride) + left);
    block->columns = right - left;
    block->sums = p->room->sums->lanes + (left % TD_PANEL_WIDTH);
    block->b_zeros = p->room->b_zeros + described;
    block->b_totals = p->room->b_totals + described;
    block->bias = gemm->bias ? gemm->bias + left : NULL;
    block->scale = gemm->scale ? gemm->scale + left : NULL;
    block->shift = gemm->shift ? gemm->shift + left : NULL;
    block->residual_stride = gemm->repeats_residual ? 0 : gemm->c_row_stride;
    if (gemm->residual)
        block->residual =
            (const char *)gemm->residual +
            ((size_t)((top * block->residual_stride) + left) * td_dtype_size(gemm->residual_dtype));
    block->c = (char *)gemm->c + (at * td_dtype_size(gemm->epilogue.dtype));
    p->finishing->finish(block);
}

/* The part lies within one group. */
static void multiply(const part *p, int64_t group) {
    const td_integer_gemm *gemm = p->gemm;
    const int64_t channels = gemm->b.depth / (gemm->window ? td_window_taps(gemm->window) : 1);
    td_byte_images images = images_of(gemm, group * channels, channels);
    if (images.window && td_window_is_pointwise(images.window))
        images.window = NULL;
    const bool needs_row_sums = describe_columns(p);
    td_byte_rows rows = rows_for(p, gemm->b.depth);
    pad_with_zeros(&rows, p->bottom - p->top);
    for (int64_t top = p->top; top < p->bottom; top += rows.count) {
        rows.count = TD_MIN(rows.count, p->bottom - top);
        td_byte_patches(p->isa)->gather(&images, top, &rows);
        if (gemm->a_dtype == TD_INT8)
            p->loops->flip_signs(&rows);
        td_integer_block block = block_of(p, top, rows.count);
        if (needs_row_sums) {
            p->loops->sum_rows(&rows, p->room->a_sums);
            block.a_sums = p->room->a_sums;
        }
        p->loops->arrange(&rows, &gemm->b, p->left / TD_PANEL_WIDTH,
                          td_divide_up(p->right - panel_start(p->left), TD_PANEL_WIDTH));
        for (int64_t left = p->left, right; left < p->right; left = right) {
            const int64_t start = panel_start(left);
            right = TD_MIN(start + TD_BYTE_BLOCK_COLUMNS, p->right);
            p->loops->multiply(&rows, &gemm->b, start / TD_PANEL_WIDTH,
                               td_divide_up(right - start, TD_PANEL_WIDTH), p->room->sums->lanes);
            finish(p, &block, top, left, right);
        }
    }
}

/* The part is one block wide, and starts at a panel's edge. */
static void sum_channels(const part *p) {
    const td_integer_gemm *gemm = p->gemm;
    const td_byte_depthwise_routines *loops = td_byte_depthwise(p->isa);
    const td_byte_images images = images_of(gemm, p->left, p->right - p->left);
    workspace *room = p->room;
    describe_columns(p);
    loops->spread_filter(&gemm->b, gemm->window, p->left / TD_PANEL_WIDTH, images.channels,
                         room->b_zeros, room->depthwise_weights);
    for (int64_t top = p->top, count; top < p->bottom; top += count) {
        count = TD_MIN(DEPTHWISE_ROWS, p->bottom - top);
        loops->sum(&images, gemm->a_dtype == TD_INT8 ? 0x80 : 0, top, count,
                   room->depthwise_weights, room->bands, room->sums);
        td_integer_block block = block_of(p, top, count);
        finish(p, &block, top, p->left, p->right);
    }
}

/* ---- Tiles ---- */

/* The most columns that one pass over the rows may take, in whole blocks where it can. */
static int64_t widest_part(const td_integer_gemm *gemm) {
    const int64_t blocks = MOST_TILE_WEIGHTS / gemm->b.depth / TD_BYTE_BLOCK_COLUMNS;
    return TD_MIN(MOST_TILE_COLUMNS, TD_MAX(blocks, 1) * TD_BYTE_BLOCK_COLUMNS);
}

static void run_part(part p) {
    const int64_t end = p.right, widest = widest_part(p.gemm);
    if (is_depthwise(p.gemm)) {
        for (; p.left < end; p.left = p.right) {
            p.right = TD_MIN(end, p.left + TD_BYTE_BLOCK_COLUMNS);
            sum_channels(&p);
        }
        return;
    }
    const int64_t group_columns = p.gemm->b.columns / p.gemm->groups;
    p.loops->begin(p.bottom - p.top);
    for (; p.left < end; p.left = p.right) {
        const int64_t group = p.left / group_columns;
        p.right = TD_MIN(end, TD_MIN(p.left + widest, (group + 1) * group_columns));
        multiply(&p, group);
    }
    p.loops->end(p.bottom - p.top);
}

static part whole_of(td_isa isa, const td_integer_gemm *gemm) {
    const td_integer_isa integers = td_integer_isa_chosen();
    return (part){gemm,
                  td_byte_gemm_loops(integers),
                  integers,
                  td_integer_finish(isa),
                  .bottom = gemm->rows,
                  .right = gemm->b.columns};
}

void td_integer_gemm_run_serial(td_isa isa, const td_integer_gemm *gemm, int64_t first, int64_t end,
                                void *scratch) {
    part p = whole_of(isa, gemm);
    p.room = scratch;
    p.left = first;
    p.right = end;
    run_part(p);
}

typedef struct {
    part whole;
    int64_t row_tiles, column_tiles, row_unit, column_unit;
} tiling;

static void run_tile(void *context, int64_t tile, void *scratch) {
    const tiling *t = context;
    const int64_t down = tile % t->row_tiles, across = tile / t->row_tiles;
    part p = t->whole;
    p.room = scratch;
    p.top = td_piece_start(t->whole.bottom, t->row_unit, t->row_tiles, down);
    p.bottom = td_piece_start(t->whole.bottom, t->row_unit, t->row_tiles, down + 1);
    p.left = td_piece_start(t->whole.right, t->column_unit, t->column_tiles, across);
    p.right = td_piece_start(t->whole.right, t->column_unit, t->column_tiles, across + 1);
    run_part(p);
}

/* Each cut across the columns copies A once more, and each cut across the rows has another core
 * fetch B. So columns are cut as far as the cache needs, and further only if A is smaller. */
static tiling cut_into_tiles(part whole, int threads) {
    const td_integer_gemm *gemm = whole.gemm;
    const int64_t rows = gemm->rows, columns = gemm->b.columns;
    tiling t = {whole, .row_unit = is_depthwise(gemm) ? DEPTHWISE_ROWS : whole.loops->block_rows,
                .column_unit = TD_BYTE_BLOCK_COLUMNS};
    const int64_t row_units = td_divide_up(rows, t.row_unit);
    const int64_t column_units = td_divide_up(columns, t.column_unit);
    /* Fetching a weight costs as much as some rows do, and finishing a sum as some depth does. */
    const double depth = (double)(gemm->b.depth * (is_depthwise(gemm) ? 16 : 1)) + 128;
    const double work = (double)TD_MAX(rows, 16) * (double)columns * depth;
    const double share = TD_MAX(work / (threads > 1 ? 4 * threads : 1), LEAST_TILE_WORK);
    int64_t pieces = (int64_t)(work / TD_MIN(share, MOST_TILE_WORK) + 0.5);
    pieces = pieces > 1 ? td_round_up(pieces, threads) : 1;

    t.column_tiles = td_divide_up(columns, widest_part(gemm));
    if (2 * rows < columns && !is_depthwise(gemm))
        t.column_tiles = TD_MAX(t.column_tiles, TD_MIN(pieces, threads));
    t.column_tiles = TD_MAX(t.column_tiles, td_divide_up(pieces, row_units));
    if (t.column_tiles > 1 && row_units < (int64_t)4 * threads)
        t.column_tiles = td_round_up(t.column_tiles, threads);
    t.column_tiles = TD_MIN(t.column_tiles, column_units);
    t.row_tiles = TD_MIN(td_divide_up(pieces, t.column_tiles), row_units);
    return t;
}

td_status td_integer_gemm_run(td_job *job, const td_integer_gemm *gemm) {
    if (gemm->rows == 0 || gemm->b.columns == 0)
        return TD_OK;
    tiling t = cut_into_tiles(whole_of(td_job_isa(job), gemm), td_pool_threads(job->pool));
    return td_parallel(job, t.row_tiles * t.column_tiles, run_tile, &t);
}
