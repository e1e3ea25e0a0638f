/* The microkernel of the 8-bit product keeps a strip of sums in registers: a few rows by a panel or
 * more. For each quad of the panels, it broadcasts four bytes of each row, and adds four products
 * to every sum. How it does that depends on the processor:
 *
 *   VNNI, dotprod   One instruction. Arm's takes two signed operands, so it is given the rows less
 *                   128, and the sums start from 128 times each column's sum.
 *   AVX2            From two and a half to six, by the quad's kind (td_quad_kind). The order of a
 * sum does not matter, so it takes each kind in a loop of its own. any             Both operands
 * are widened to 16 bits, and multiplied two at a time.
 *
 * AMX multiplies whole tiles instead, unless the rows are too few or too short to fill them. */
#include "compute/cpu/integer/byte_gemm.h"

#include "compute/cpu/integer/bytes.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define HAS_DOT_PRODUCTS
#elif defined(TD_VEC_AVX2)
#define SORTS_QUADS
#endif

enum {
    PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES,
    STRIP_PANELS = TD_LANES == 16 ? 4 : 1,
    STRIP_VECTORS = STRIP_PANELS * PANEL_VECTORS,
#if defined(HAS_DOT_PRODUCTS)
    STRIP_ROWS = 6,
#elif defined(TD_VEC_AVX2) || defined(TD_VEC_NEON)
    STRIP_ROWS = 4,
#else
    STRIP_ROWS = 2,
#endif
    /* How far ahead in a panel to fetch, since weights seldom stay in the nearer caches. */
    FETCH_AHEAD = 2048,
    ALL_BYTES = -1,
    EVEN_BYTES = 0x00FF00FF,
};

#if defined(SORTS_QUADS)
TD_INLINE td_ivec add_halves(td_ivec sum, __m256i halves) {
    static const td_ivec ones = {TD_EACH_LANE(TD_LANE_SAME, 0x00010001)};
    __asm__("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "+x"(halves) : "m"(ones));
    return sum;
}
#endif

/* Adds to each lane the four products of its bytes. */
TD_INLINE td_ivec add_quad_products(td_ivec sum, td_ivec a, td_ivec b) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__ARM_FEATURE_DOTPROD)
    sum = vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b);
#elif defined(SORTS_QUADS)
    sum = add_halves(sum, _mm256_maddubs_epi16((__m256i)a, (__m256i)b));
#else
    sum = td_add_pair_products(sum, td_even_unsigned_bytes(a), td_even_signed_bytes(b));
    sum = td_add_pair_products(sum, td_odd_unsigned_bytes(a), td_odd_signed_bytes(b));
#endif
    return sum;
}

/* ---- Preparing rows ---- */

static void flip_signs(const td_byte_rows *a) {
    const td_byte_rows rows = *a;
    for (uint8_t *row = rows.data; row < rows.data + (rows.count * rows.stride);
         row += rows.stride) {
        int64_t k = 0;
        for (; k + TD_VECTOR_BYTES <= rows.depth; k += TD_VECTOR_BYTES)
            td_ivec_store(row + k, (td_ivec)((td_bytes)td_ivec_load(row + k) ^ 0x80));
        for (; k < rows.depth; k++)
            row[k] ^= 0x80;
    }
}

static void sum_rows(const td_byte_rows *a, int32_t *sums) {
    const td_ivec ones = (td_ivec)((td_shorts){0} + 1);
    for (int64_t i = 0; i < a->count; i++) {
        td_ivec lanes = {0};
        for (int64_t k = 0; k < a->depth; k += TD_VECTOR_BYTES) {
            td_ivec v = td_ivec_load(a->data + (i * a->stride) + k);
            lanes += td_add_pair_products(
                (td_ivec){0}, td_even_unsigned_bytes(v) + td_odd_unsigned_bytes(v), ones);
        }
        /* At TD_MAX_INTEGER_DEPTH, a sum is still exact as a float. */
        sums[i] = (int32_t)td_vec_sum_lanes(td_vec_from_ints(lanes));
    }
}

/* ---- Strips ---- */

typedef struct {
    const uint8_t *a;
    int64_t a_stride;
    const int8_t *b;
    int64_t panel_bytes;
    const int32_t *column_sums;
    const td_quad_list *list;
    int32_t *sums;
} strip;

typedef td_ivec strip_sums[STRIP_ROWS][STRIP_VECTORS];

TD_INLINE td_ivec first_sum(const strip *s, int vector) {
#if defined(__ARM_FEATURE_DOTPROD)
    return td_ivec_load(s->column_sums + ((int64_t)vector * TD_LANES)) * 128;
#else
    (void)s, (void)vector;
    return (td_ivec){0};
#endif
}

TD_INLINE td_ivec load_weights(const strip *s, int64_t quad, int vector) {
    const int8_t *at = s->b + (vector / PANEL_VECTORS * s->panel_bytes) + (quad * TD_QUAD_BYTES);
    if (vector % PANEL_VECTORS == 0)
        __builtin_prefetch(at + FETCH_AHEAD);
    return td_ivec_load(at + (vector % PANEL_VECTORS * TD_VECTOR_BYTES));
}

TD_INLINE td_ivec load_row(const strip *s, int64_t quad, int row) {
    return td_ivec_broadcast(s->a + (row * s->a_stride) + (quad * TD_QUAD_DEPTH));
}

/* In what follows, `rows` and `vectors` are constants. */

/* Adds the products of a quad, but only of those of its bytes that the mask keeps. */
TD_INLINE void add_quad(strip_sums sums, const strip *s, int64_t quad, int32_t mask, int rows,
                        int vectors) {
    td_ivec b[STRIP_VECTORS];
    TD_UNROLL
    for (int v = 0; v < vectors; v++)
        b[v] = load_weights(s, quad, v) & mask;
    TD_UNROLL
    for (int i = 0; i < rows; i++) {
        const td_ivec a = load_row(s, quad, i);
        TD_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[i][v] = add_quad_products(sums[i][v], a, b[v]);
    }
}

#if defined(SORTS_QUADS)
TD_INLINE void add_small_quads(strip_sums sums, const strip *s, int64_t quad, int rows) {
    __m256i b[2][STRIP_VECTORS];
    TD_UNROLL
    for (int v = 0; v < 2 * STRIP_VECTORS; v++)
        b[v / STRIP_VECTORS][v % STRIP_VECTORS] =
            (__m256i)load_weights(s, quad + (v / STRIP_VECTORS), v % STRIP_VECTORS);
    TD_UNROLL
    for (int i = 0; i < rows; i++) {
        const __m256i first = (__m256i)load_row(s, quad, i),
                      second = (__m256i)load_row(s, quad + 1, i);
        TD_UNROLL
        for (int v = 0; v < STRIP_VECTORS; v++)
            sums[i][v] =
                add_halves(sums[i][v], _mm256_add_epi16(_mm256_maddubs_epi16(first, b[0][v]),
                                                        _mm256_maddubs_epi16(second, b[1][v])));
    }
}

TD_INLINE void add_all_quads(strip_sums sums, const strip *s, int rows, int vectors) {
    const uint16_t *counts = s->list->counts, *quad = s->list->quads;
    for (const uint16_t *end = quad + counts[TD_SMALL_QUADS]; quad < end; quad++)
        add_small_quads(sums, s, *quad, rows);
    for (const uint16_t *end = quad + counts[TD_MEDIUM_QUADS]; quad < end; quad++)
        add_quad(sums, s, *quad, ALL_BYTES, rows, vectors);
    /* One product alone cannot saturate. */
    for (const uint16_t *end = quad + counts[TD_LARGE_QUADS]; quad < end; quad++) {
        add_quad(sums, s, *quad, EVEN_BYTES, rows, vectors);
        add_quad(sums, s, *quad, ~EVEN_BYTES, rows, vectors);
    }
}
#else
TD_INLINE void add_all_quads(strip_sums sums, const strip *s, int rows, int vectors) {
    for (int64_t quad = 0; quad < s->panel_bytes / TD_QUAD_BYTES; quad++)
        add_quad(sums, s, quad, ALL_BYTES, rows, vectors);
}
#endif

TD_INLINE void multiply_strip(strip s, int rows, int vectors) {
    strip_sums sums;
    TD_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        sums[i / vectors][i % vectors] = first_sum(&s, i % vectors);
    add_all_quads(sums, &s, rows, vectors);
    TD_UNROLL
    for (int64_t i = 0; i < (int64_t)rows * vectors; i++)
        td_ivec_store(s.sums + (i / vectors * TD_BYTE_BLOCK_COLUMNS) + (i % vectors * TD_LANES),
                      sums[i / vectors][i % vectors]);
}

/* All the rows, in strips as tall as they allow. */
TD_INLINE void multiply_column(strip s, int64_t rows, int vectors) {
    for (int64_t done; rows > 0; rows -= done) {
        if (rows >= STRIP_ROWS) {
            multiply_strip(s, STRIP_ROWS, vectors);
            done = STRIP_ROWS;
        } else if (STRIP_ROWS > 4 && rows >= 4) {
            multiply_strip(s, 4, vectors);
            done = 4;
        } else if (STRIP_ROWS > 2 && rows >= 2) {
            multiply_strip(s, 2, vectors);
            done = 2;
        } else {
            multiply_strip(s, 1, vectors);
            done = 1;
        }
        s.a += done * s.a_stride;
        s.sums += done * TD_BYTE_BLOCK_COLUMNS;
    }
}

static strip strip_at(const td_byte_rows *a, const td_byte_panels *b, int64_t panel,
                      int32_t *sums) {
    return (strip){.a = a->data,
                   .a_stride = a->stride,
                   .b = b->panels + (panel * b->panel_bytes),
                   .panel_bytes = b->panel_bytes,
                   .column_sums = b->column_sums + (panel * TD_PANEL_WIDTH),
                   .list = td_quads_of(b, panel),
                   .sums = sums};
}

static void multiply_in_strips(const td_byte_rows *a, const td_byte_panels *b, int64_t first_panel,
                               int64_t panel_count, int32_t *sums) {
    for (int64_t p = 0, step; p < panel_count; p += step) {
        const strip s = strip_at(a, b, first_panel + p, sums + (p * TD_PANEL_WIDTH));
        step = TD_MIN(STRIP_PANELS, panel_count - p);
        if (step == STRIP_PANELS) {
            multiply_column(s, a->count, STRIP_VECTORS);
        } else if (STRIP_PANELS > 2 && step >= 2) {
            multiply_column(s, a->count, 2 * PANEL_VECTORS);
            step = 2;
        } else {
            multiply_column(s, a->count, PANEL_VECTORS);
        }
    }
}

#if defined(__AMX_INT8__)

/* ---- Tiles. Of the eight, 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 panels. ---- */

enum { TILE_ROWS = 16, TILE_BYTES = 64, LEAST_TILED_ROWS = 3, BLOCK_ROWS = 2 * TILE_ROWS };

static void begin(int64_t rows) {
    static const struct {
        _Alignas(64) uint8_t palette;
        uint8_t reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } layout = {.palette = 1,
                .bytes = {TD_EIGHT_LANES(TD_LANE_SAME, 0, TILE_BYTES)},
                .rows = {TD_EIGHT_LANES(TD_LANE_SAME, 0, TILE_ROWS)}};
    if (rows >= LEAST_TILED_ROWS)
        _tile_loadconfig(&layout);
}

/* Spares the system saving the tiles whenever it switches threads. */
static void end(int64_t rows) {
    if (rows >= LEAST_TILED_ROWS)
        _tile_release();
}

TD_INLINE void fetch_tile(const int8_t *b) {
    TD_UNROLL
    for (int64_t row = 0; row < TILE_ROWS; row++)
        __builtin_prefetch(b + (row * TILE_BYTES), 0, 2);
}

/* One or two tiles of rows, by one or two panels. The last step may go past the end of a panel,
 * where it meets the zeros that pad the rows. */
TD_INLINE void multiply_tiles(strip s, bool two_high, bool two_wide) {
    const int64_t sum_stride = TD_BYTE_BLOCK_COLUMNS * sizeof(int32_t);
    int32_t *lower_sums = s.sums + ((int64_t)TILE_ROWS * TD_BYTE_BLOCK_COLUMNS);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    const uint8_t *a = s.a;
    for (const int8_t *b = s.b; b < s.b + s.panel_bytes; b += TILE_ROWS * TD_QUAD_BYTES) {
        _tile_loadd(4, a, s.a_stride);
        _tile_stream_loadd(6, b, TD_QUAD_BYTES);
        _tile_dpbusd(0, 4, 6);
        if (two_wide) {
            _tile_stream_loadd(7, b + s.panel_bytes, TD_QUAD_BYTES);
            _tile_dpbusd(1, 4, 7);
        }
        if (two_high) {
            _tile_loadd(5, a + (TILE_ROWS * s.a_stride), s.a_stride);
            _tile_dpbusd(2, 5, 6);
        }
        if (two_high && two_wide)
            _tile_dpbusd(3, 5, 7);
        if (!two_high) {
            fetch_tile(b + (2 * s.panel_bytes));
            fetch_tile(b + (3 * s.panel_bytes));
        }
        a += TILE_BYTES;
    }
    _tile_stored(0, s.sums, sum_stride);
    if (two_wide)
        _tile_stored(1, s.sums + TD_PANEL_WIDTH, sum_stride);
    if (two_high)
        _tile_stored(2, lower_sums, sum_stride);
    if (two_high && two_wide)
        _tile_stored(3, lower_sums + TD_PANEL_WIDTH, sum_stride);
}

static void multiply(const td_byte_rows *a, const td_byte_panels *b, int64_t first_panel,
                     int64_t panel_count, int32_t *sums) {
    if (a->count < LEAST_TILED_ROWS || a->depth <= TILE_BYTES / 2) {
        multiply_in_strips(a, b, first_panel, panel_count, sums);
        return;
    }
    for (int64_t p = 0; p < panel_count; p += 2) {
        const strip s = strip_at(a, b, first_panel + p, sums + (p * TD_PANEL_WIDTH));
        if (a->count > TILE_ROWS && p + 1 < panel_count)
            multiply_tiles(s, true, true);
        else
            multiply_tiles(s, a->count > TILE_ROWS, p + 1 < panel_count);
    }
}

const td_byte_gemm_routines TD_VARIANT(td_byte_gemm_loops) = {
    BLOCK_ROWS, false, flip_signs, sum_rows, begin, end, multiply};

#else

static void nothing(int64_t rows) {
    (void)rows;
}

const td_byte_gemm_routines TD_VARIANT(td_byte_gemm_loops) = {
    .block_rows = TD_BYTE_BLOCK_ROWS,
#if defined(__ARM_FEATURE_DOTPROD)
    .takes_signed_rows = true,
#endif
    .flip_signs = flip_signs,
    .sum_rows = sum_rows,
    .begin = nothing,
    .end = nothing,
    .multiply = multiply_in_strips,
};

#endif
