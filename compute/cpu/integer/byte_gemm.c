/* The microkernel of the 8-bit product keeps a strip of sums in registers: a few rows by a panel or
 * more. For each quad of the panels, it broadcasts four bytes of each row, and adds four products
 * to every sum. How it does that depends on the processor:
 *
 *   VNNI, dotprod   One instruction. Arm's takes two signed operands, so it is given the rows less
 *                   128, and the sums start from 128 times each column's sum.
 *   AVX2            Three, of which the first saturates at 16 bits. That is exact only for weights
 *                   of 7 bits, so others take the last way.
 *   any             Both operands are widened to 16 bits, and multiplied two at a time. The rows
 * are widened beforehand, and each quad as it is loaded.
 *
 * AMX multiplies whole tiles instead, unless there are too few rows to fill them. */
#include "compute/cpu/integer/byte_gemm.h"

#include "compute/core/rounding.h"
#include "compute/cpu/integer/bytes.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define HAS_DOT_PRODUCTS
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
};

static bool widens(const td_byte_panels *b) {
    (void)b;
#if defined(HAS_DOT_PRODUCTS)
    return false;
#elif defined(TD_VEC_AVX2)
    return !b->is_7_bit;
#else
    return true;
#endif
}

/* Adds to each lane the four products of its bytes. Assembly keeps the sum in one register, which
 * GCC 12 does not do for the intrinsics. */
TD_INLINE td_ivec add_quad_products(td_ivec sum, td_ivec a, td_ivec b) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__ARM_FEATURE_DOTPROD)
    sum = vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b);
#elif defined(TD_VEC_AVX2)
    __m256i pairs = _mm256_maddubs_epi16((__m256i)a, (__m256i)b);
    __m256i quads = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(quads));
#else
    sum = td_add_pair_products(sum, td_even_unsigned_bytes(a), td_even_signed_bytes(b));
    sum = td_add_pair_products(sum, td_odd_unsigned_bytes(a), td_odd_signed_bytes(b));
#endif
    return sum;
}

/* ---- Preparing rows ---- */

static int64_t growth(const td_byte_panels *b) {
    return widens(b) ? 2 : 1;
}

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

/* Each quad becomes two lanes: its even bytes, and then its odd ones. It goes from the end, so that
 * nothing is overwritten before it is read. */
static void widen_row(uint8_t *row, int64_t depth) {
#define FIRST_HALF(lane, unused) ((lane) / 2 + (lane) % 2 * TD_LANES)
#define SECOND_HALF(lane, unused) (FIRST_HALF(lane, unused) + TD_LANES / 2)
    for (int64_t k = td_round_up(depth, TD_VECTOR_BYTES); k > 0;) {
        k -= TD_VECTOR_BYTES;
        const td_ivec v = td_ivec_load(row + k);
        const td_ivec even = td_even_unsigned_bytes(v), odd = td_odd_unsigned_bytes(v);
        td_ivec_store(row + (2 * k), TD_VEC_SHUFFLE(even, odd, FIRST_HALF, 0));
        td_ivec_store(row + (2 * k) + TD_VECTOR_BYTES, TD_VEC_SHUFFLE(even, odd, SECOND_HALF, 0));
    }
}

static void arrange(const td_byte_rows *a, const td_byte_panels *b) {
#if defined(__ARM_FEATURE_DOTPROD)
    flip_signs(a);
#endif
    for (int64_t i = 0; i < a->count && widens(b); i++)
        widen_row(a->data + (i * a->stride), a->depth);
}

/* ---- Strips ---- */

typedef struct {
    const uint8_t *a;
    int64_t a_stride;
    const int8_t *b;
    int64_t panel_bytes;
    const int32_t *column_sums;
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

TD_INLINE td_ivec load_quads(const int8_t *b, int64_t panel_bytes, int vector) {
    const int8_t *quad = b + (vector / PANEL_VECTORS * panel_bytes);
    if (vector % PANEL_VECTORS == 0)
        __builtin_prefetch(quad + FETCH_AHEAD);
    return td_ivec_load(quad + (vector % PANEL_VECTORS * TD_VECTOR_BYTES));
}

/* Adds the products of one lane of each row with each of `b`. */
TD_INLINE void add_step(strip_sums sums, const uint8_t *a, int64_t a_stride, const td_ivec *b,
                        int rows, int vectors, bool is_wide) {
    TD_UNROLL
    for (int i = 0; i < rows; i++) {
        const td_ivec lane = td_ivec_broadcast(a + (i * a_stride));
        TD_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[i][v] = is_wide ? td_add_pair_products(sums[i][v], lane, b[v])
                                 : add_quad_products(sums[i][v], lane, b[v]);
    }
}

TD_INLINE void add_wide_steps(strip_sums sums, const uint8_t *a, int64_t a_stride,
                              const td_ivec *quads, int rows, int vectors) {
    td_ivec halves[STRIP_VECTORS];
    TD_UNROLL
    for (int v = 0; v < vectors; v++)
        halves[v] = td_even_signed_bytes(quads[v]);
    add_step(sums, a, a_stride, halves, rows, vectors, true);
    TD_UNROLL
    for (int v = 0; v < vectors; v++)
        halves[v] = td_odd_signed_bytes(quads[v]);
    add_step(sums, a + TD_QUAD_DEPTH, a_stride, halves, rows, vectors, true);
}

/* Inlined with constants for its last three arguments. */
TD_INLINE void multiply_strip(strip s, int rows, int vectors, bool is_wide) {
    strip_sums sums;
    TD_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        sums[i / vectors][i % vectors] = first_sum(&s, i % vectors);
    const uint8_t *a = s.a;
    for (const int8_t *b = s.b; b < s.b + s.panel_bytes; b += TD_QUAD_BYTES) {
        td_ivec quads[STRIP_VECTORS];
        TD_UNROLL
        for (int v = 0; v < vectors; v++)
            quads[v] = load_quads(b, s.panel_bytes, v);
        if (is_wide)
            add_wide_steps(sums, a, s.a_stride, quads, rows, vectors);
        else
            add_step(sums, a, s.a_stride, quads, rows, vectors, false);
        a += is_wide ? 2 * TD_QUAD_DEPTH : TD_QUAD_DEPTH;
    }
    TD_UNROLL
    for (int64_t i = 0; i < (int64_t)rows * vectors; i++)
        td_ivec_store(s.sums + (i / vectors * TD_BYTE_BLOCK_COLUMNS) + (i % vectors * TD_LANES),
                      sums[i / vectors][i % vectors]);
}

/* All the rows, in strips as tall as they allow. */
TD_INLINE void multiply_column(strip s, int64_t rows, int vectors, bool is_wide) {
    for (int64_t done; rows > 0; rows -= done) {
        if (rows >= STRIP_ROWS)
            multiply_strip(s, (int)(done = STRIP_ROWS), vectors, is_wide);
        else if (STRIP_ROWS > 4 && rows >= 4)
            multiply_strip(s, (int)(done = 4), vectors, is_wide);
        else if (STRIP_ROWS > 2 && rows >= 2)
            multiply_strip(s, (int)(done = 2), vectors, is_wide);
        else
            multiply_strip(s, (int)(done = 1), vectors, is_wide);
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
                   .sums = sums};
}

static void multiply_in_strips(const td_byte_rows *a, const td_byte_panels *b, int64_t first_panel,
                               int64_t panel_count, int32_t *sums) {
    for (int64_t p = 0, step; p < panel_count; p += step) {
        const strip s = strip_at(a, b, first_panel + p, sums + (p * TD_PANEL_WIDTH));
        step = TD_MIN(STRIP_PANELS, panel_count - p);
        if (widens(b))
            multiply_column(s, a->count, STRIP_VECTORS, true);
        else if (step == STRIP_PANELS)
            multiply_column(s, a->count, STRIP_VECTORS, false);
        else if (step >= 2)
            multiply_column(s, a->count, (int)(step = 2) * PANEL_VECTORS, false);
        else
            multiply_column(s, a->count, PANEL_VECTORS, false);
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
    if (a->count < LEAST_TILED_ROWS) {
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
    BLOCK_ROWS, growth, flip_signs, sum_rows, arrange, begin, end, multiply};

#else

static void nothing(int64_t rows) {
    (void)rows;
}

const td_byte_gemm_routines TD_VARIANT(td_byte_gemm_loops) = {
    TD_BYTE_BLOCK_ROWS, growth, flip_signs, sum_rows, arrange, nothing, nothing,
    multiply_in_strips};

#endif
