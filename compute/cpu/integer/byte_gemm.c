/* The microkernel of the 8-bit product keeps a strip of sums in registers: a few rows by a panel or
 * more. For each quad of the panels, it broadcasts four bytes of each row, and adds four products
 * to every sum. How it does that depends on the processor:
 *
 *   VNNI, dotprod   One instruction. Arm's takes two signed operands, so it is given the rows less
 *                   128, and the sums start from 128 times each column's sum.
 *   AVX2            From two and a half to five, by the quad's kind (td_quad_kind). The order of
 *                   a sum does not matter, so it takes each kind in a loop of its own.
 *                   Rows of small bytes need only two (short_sums.h).
 *   any             Both operands are widened to 16 bits, and multiplied two at a time.
 *
 * AMX multiplies whole tiles instead, unless the rows are too few or too short to fill them. */
#include "compute/cpu/integer/byte_gemm.h"

#include "compute/core/rounding.h"
#include "compute/cpu/integer/bytes.h"
#include "compute/cpu/integer/short_sums.h"

enum {
    PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES,
    STRIP_PANELS = TD_LANES == 16 ? 4 : 1,
    STRIP_VECTORS = STRIP_PANELS * PANEL_VECTORS,
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
    STRIP_ROWS = 6,
#elif defined(TD_VEC_AVX2) || defined(TD_VEC_NEON)
    STRIP_ROWS = 4,
#else
    STRIP_ROWS = 2,
#endif
};

#if defined(TD_SUMS_IN_16_BITS)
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
#elif defined(TD_SUMS_IN_16_BITS)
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

#if defined(TD_SUMS_IN_16_BITS)
/* Large quads meet a copy of the row that is widened to 16 bits, and follows it. Each of its quads
 * is two lanes: the even bytes, and then the odd ones. */
static int64_t wide_offset(int64_t depth) {
    return td_round_up(depth, TD_BYTE_ROW_UNIT);
}

static void widen_row(uint8_t *row, int64_t depth) {
    uint8_t *wide = row + wide_offset(depth);
    for (int64_t k = 0; k < depth; k += 16) {
        const __m256i order =
            _mm256_setr_epi8(0, -1, 2, -1, 1, -1, 3, -1, 4, -1, 6, -1, 5, -1, 7, -1, 8, -1, 10, -1,
                             9, -1, 11, -1, 12, -1, 14, -1, 13, -1, 15, -1);
        const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(row + k)));
        td_ivec_store(wide + (2 * k), (td_ivec)_mm256_shuffle_epi8(twice, order));
    }
}
#endif

static void arrange(td_byte_rows *a, const td_byte_panels *b, int64_t first_panel,
                    int64_t panel_count) {
    (void)a, (void)b, (void)first_panel, (void)panel_count;
#if defined(__ARM_FEATURE_DOTPROD)
    flip_signs(a);
#elif defined(TD_SUMS_IN_16_BITS)
    a->are_small = td_short_sums_measure(a);
    if (a->are_small)
        return;
    bool has_large_quads = false;
    for (int64_t p = first_panel; p < first_panel + panel_count && !has_large_quads; p++)
        has_large_quads = td_quads_of(b, p)->counts[TD_LARGE_QUADS] > 0;
    for (int64_t i = 0; i < a->count && has_large_quads; i++)
        widen_row(a->data + (i * a->stride), a->depth);
#endif
}

/* ---- Strips ---- */

typedef struct {
    const uint8_t *a;
    int64_t a_stride, depth;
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
        __builtin_prefetch(at + TD_BYTE_FETCH_AHEAD);
    return td_ivec_load(at + (vector % PANEL_VECTORS * TD_VECTOR_BYTES));
}

/* Where each of a strip's rows starts. */
typedef struct {
    const uint8_t *at[STRIP_ROWS];
} row_starts;

/* In what follows, `rows` and `vectors` are constants. */

TD_INLINE row_starts find_rows(const strip *s, int64_t offset, int rows) {
    row_starts starts = {0};
    TD_UNROLL
    for (int i = 0; i < rows; i++) {
        starts.at[i] = s->a + (i * s->a_stride) + offset;
        __asm__("" : "+r"(starts.at[i])); /* or the compiler works it out again for each quad */
    }
    return starts;
}

TD_INLINE td_ivec load_lane(const row_starts *starts, int row, int64_t lane) {
    return td_ivec_broadcast(starts->at[row] + (lane * TD_QUAD_DEPTH));
}

TD_INLINE void add_quad(strip_sums sums, const strip *s, const row_starts *starts, int64_t quad,
                        int rows, int vectors) {
    td_ivec b[STRIP_VECTORS];
    TD_UNROLL
    for (int v = 0; v < vectors; v++)
        b[v] = load_weights(s, quad, v);
    TD_UNROLL
    for (int i = 0; i < rows; i++) {
        const td_ivec a = load_lane(starts, i, quad);
        TD_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[i][v] = add_quad_products(sums[i][v], a, b[v]);
    }
}

#if defined(TD_SUMS_IN_16_BITS)
/* Assembly holds this to four spare registers, which is all that there are. */
TD_INLINE void add_small_quads(strip_sums sums, const strip *s, const row_starts *starts,
                               int64_t quad, int rows) {
    const td_ivec b[] = {load_weights(s, quad, 0), load_weights(s, quad, 1),
                         load_weights(s, quad + 1, 0), load_weights(s, quad + 1, 1)};
    TD_UNROLL
    for (int i = 0; i < rows; i++) {
        typedef const uint8_t lane[TD_QUAD_DEPTH];
        lane *a = (lane *)starts->at[i] + quad;
        __m256i left, right, second, spare;
        __asm__(
            "vpbroadcastd %[a0], %[right]\n\t"
            "vpbroadcastd %[a1], %[second]\n\t"
            "vpmaddubsw %[b0], %[right], %[left]\n\t"
            "vpmaddubsw %[b1], %[right], %[right]\n\t"
            "vpmaddubsw %[b2], %[second], %[spare]\n\t"
            "vpmaddubsw %[b3], %[second], %[second]\n\t"
            "vpaddw %[spare], %[left], %[left]\n\t"
            "vpaddw %[second], %[right], %[right]"
            : [left] "=&x"(left), [right] "=&x"(right), [second] "=&x"(second), [spare] "=&x"(spare)
            : [a0] "m"(a[0]), [a1] "m"(a[1]), [b0] "x"(b[0]), [b1] "x"(b[1]), [b2] "x"(b[2]),
              [b3] "x"(b[3]));
        sums[i][0] = add_halves(sums[i][0], left);
        sums[i][1] = add_halves(sums[i][1], right);
    }
}

TD_INLINE void add_large_quad(strip_sums sums, const strip *s, const row_starts *wide, int64_t quad,
                              int rows) {
    const td_ivec b[] = {load_weights(s, quad, 0), load_weights(s, quad, 1)};
    TD_UNROLL
    for (int odd = 0; odd < 2; odd++) {
        const td_ivec left = odd ? td_odd_signed_bytes(b[0]) : td_even_signed_bytes(b[0]);
        const td_ivec right = odd ? td_odd_signed_bytes(b[1]) : td_even_signed_bytes(b[1]);
        TD_UNROLL
        for (int i = 0; i < rows; i++) {
            const td_ivec a = load_lane(wide, i, (2 * quad) + odd);
            sums[i][0] = td_add_pair_products(sums[i][0], a, left);
            sums[i][1] = td_add_pair_products(sums[i][1], a, right);
        }
    }
}

TD_INLINE void add_all_quads(strip_sums sums, const strip *s, int rows, int vectors) {
    const uint16_t *counts = s->list->counts, *quad = s->list->quads;
    row_starts starts = find_rows(s, 0, rows);
    for (const uint16_t *end = quad + counts[TD_SMALL_QUADS]; quad < end; quad++)
        add_small_quads(sums, s, &starts, *quad, rows);
    for (const uint16_t *end = quad + counts[TD_MEDIUM_QUADS]; quad < end; quad++)
        add_quad(sums, s, &starts, *quad, rows, vectors);
    starts = find_rows(s, wide_offset(s->depth), rows);
    for (const uint16_t *end = quad + counts[TD_LARGE_QUADS]; quad < end; quad++)
        add_large_quad(sums, s, &starts, *quad, rows);
}
#else
TD_INLINE void add_all_quads(strip_sums sums, const strip *s, int rows, int vectors) {
    const row_starts starts = find_rows(s, 0, rows);
    for (int64_t quad = 0; quad < s->panel_bytes / TD_QUAD_BYTES; quad++)
        add_quad(sums, s, &starts, quad, rows, vectors);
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
                   .depth = a->depth,
                   .b = b->panels + (panel * b->panel_bytes),
                   .panel_bytes = b->panel_bytes,
                   .column_sums = b->column_sums + (panel * TD_PANEL_WIDTH),
                   .list = td_quads_of(b, panel),
                   .sums = sums};
}

static void multiply_in_strips(const td_byte_rows *a, const td_byte_panels *b, int64_t first_panel,
                               int64_t panel_count, int32_t *sums) {
#if defined(TD_SUMS_IN_16_BITS)
    if (a->are_small) {
        for (int64_t p = 0; p < panel_count; p++)
            td_short_sums_multiply(a, b, first_panel + p, sums + (p * TD_PANEL_WIDTH));
        return;
    }
#endif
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
    BLOCK_ROWS, 1, flip_signs, sum_rows, arrange, begin, end, multiply};

#else

static void nothing(int64_t rows) {
    (void)rows;
}

const td_byte_gemm_routines TD_VARIANT(td_byte_gemm_loops) = {
    .block_rows = TD_BYTE_BLOCK_ROWS,
#if defined(TD_SUMS_IN_16_BITS)
    .copies = 3,
#else
    .copies = 1,
#endif
    .flip_signs = flip_signs,
    .sum_rows = sum_rows,
    .arrange = arrange,
    .begin = nothing,
    .end = nothing,
    .multiply = multiply_in_strips,
};

#endif
