/* Products of an A that is rounded to int8, a group at a time, and a B of codes in blocks.
 *
 * For one group of the depth and one panel, the codes of B are unpacked as bytes, and then meet all
 * the rows of A, a strip of a few at a time. A row's products are summed exactly, and then scaled
 * and added to its total in float32. So every element of C is the same chain of operations, on any
 * instruction set and with any number of rows.
 *
 * A "step" is four codes of each column, which one dot product instruction takes. Unpacking a word
 * of 4-bit codes gives two steps, its even codes and its odd ones. A is stored in that order. */
#include "compute/cpu/integer/rounded_gemm.h"

#include "compute/core/rounding.h"
#include "compute/cpu/integer/bytes.h"
#include "compute/cpu/integer/tile_shapes.h"
#include "compute/cpu/vector/narrow_loads.h"

#include <float.h>

enum {
    PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES,
    MOST_STEPS = TD_MOST_GROUPED / 4,
    STRIP_ROWS = PANEL_VECTORS > 2 ? 2 : 4,
    BLOCK_ROWS = 96,
    CACHE_LINE = 64,
    BYTES_AHEAD = 4096,
    STREAMS = 4,
    STREAM_BYTES_AHEAD = 512,
};

/* ---- Rounding A ---- */

typedef int8_t sixteen_codes __attribute__((vector_size(16)));

TD_INLINE void put_in_step_order(int8_t *to, const int8_t *from, int bits) {
    sixteen_codes x;
    memcpy(&x, from, sizeof x);
    if (bits == 4)
        x = __builtin_shufflevector(x, x, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    else if (bits == 2)
        x = __builtin_shufflevector(x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    memcpy(to, &x, sizeof x);
}

enum { GROUP_VECTORS = TD_MOST_GROUPED / TD_LANES };

/* Folds the lanes of an integer vector by `combine`, which may use `v` and `swapped`. */
#define FOLD_LANES(v, combine)                                                                     \
    do {                                                                                           \
        td_ivec swapped = TD_VEC_SWAP(v, 8);                                                       \
        (v) = TD_LANES > 8 ? (combine) : (v);                                                      \
        swapped = TD_VEC_SWAP(v, 4);                                                               \
        (v) = TD_LANES > 4 ? (combine) : (v);                                                      \
        swapped = TD_VEC_SWAP(v, 2);                                                               \
        (v) = (combine);                                                                           \
        swapped = TD_VEC_SWAP(v, 1);                                                               \
        (v) = (combine);                                                                           \
    } while (0)

TD_INLINE td_ivec larger(td_ivec a, td_ivec b) {
#if defined(TD_VEC_AVX512)
    return (td_ivec)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(TD_VEC_AVX2)
    return (td_ivec)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return (td_ivec)td_vec_select(a > b, (td_vec)a, (td_vec)b);
#endif
}

/* Magnitudes are compared as integers, among which a NaN is the largest. */
TD_INLINE float largest_magnitude(const float *x) {
    td_ivec bits = (td_ivec)td_vec_abs(td_vec_load(x));
    for (int64_t v = 1; v < GROUP_VECTORS; v++)
        bits = larger(bits, (td_ivec)td_vec_abs(td_vec_load(x + (v * TD_LANES))));
    FOLD_LANES(bits, larger(bits, swapped));
    return ((td_vec)bits)[0];
}

TD_INLINE void store_codes(int8_t *to, const td_ivec *codes, int bits) {
    int8_t bytes[TD_MOST_GROUPED];
#if defined(TD_VEC_AVX2)
    __m256i all = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]),
                                     _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]));
    all = _mm256_permutevar8x32_epi32(all, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    memcpy(bytes, &all, sizeof all);
#else
    TD_UNROLLED_FOR (v, GROUP_VECTORS)
        td_store_low_bytes((uint8_t *)bytes + (v * TD_LANES), codes[v], TD_LANES);
#endif
    for (int i = 0; i < TD_MOST_GROUPED; i += sizeof(sixteen_codes))
        put_in_step_order(to + i, bytes + i, bits);
}

/* A group with an infinity or a NaN has codes of 0 and that as its scale, so it gives NaN. */
TD_INLINE void round_group(td_rounded_group *group, const float *x, int bits) {
    const float largest = largest_magnitude(x), whole = 0x1.8p23F;
    td_ivec codes[GROUP_VECTORS] = {0}, sums = {0};
    if (largest > INT8_MAX * FLT_MIN && largest <= FLT_MAX) {
        const float factor = INT8_MAX / largest;
        /* Adding `whole` rounds to an integer, which is then in the low bits. */
        TD_UNROLLED_FOR (v, GROUP_VECTORS) {
            codes[v] = (td_ivec)((td_vec_load(x + (v * TD_LANES)) * factor) + whole) -
                       (td_ivec)td_vec_splat(whole);
            sums += codes[v];
        }
    }
    store_codes(group->codes, codes, bits);
    FOLD_LANES(sums, sums + swapped);
    group->scale = largest / INT8_MAX;
    group->sum = (float)sums[0];
    group->start = -sums[0] * (1 << (bits - 1));
}

static void round_rows(const td_gemm *gemm, int64_t first, int64_t end) {
    const int size = td_group_size(gemm->narrow.b->block_size),
              bits = gemm->narrow.b->elements.bits;
    const int64_t step = gemm->a_depth_stride;
    for (int64_t row = first; row < end; row++) {
        td_rounded_group *groups = gemm->rounded.groups + row;
        for (int64_t k = 0, at = 0; k < gemm->depth; k += size, at += gemm->rounded.stride) {
            const float *x = gemm->a + (row * gemm->a_row_stride) + (k * step);
            const int64_t count = TD_MIN(size, gemm->depth - k);
            float padded[TD_MOST_GROUPED];
            if (count < TD_MOST_GROUPED || step != 1) {
                memset(padded, 0, sizeof padded);
                for (int64_t i = 0; i < count; i++)
                    padded[i] = x[i * step];
                x = padded;
            }
            round_group(groups + at, x, bits);
        }
    }
}

/* ---- The sum of a group's products, with B's codes less the middle of their range ---- */

#if defined(__AVX512VNNI__) && defined(TD_VEC_AVX512)
#define ADD_DOTS(sums, b, a)                                                                       \
    (td_ivec) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(b), (__m512i)(a))
#elif defined(__AVXVNNI__) && defined(TD_VEC_AVX2)
#define ADD_DOTS(sums, b, a)                                                                       \
    (td_ivec) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(b), (__m256i)(a))
#elif defined(__ARM_FEATURE_DOTPROD)
#define ADD_DOTS(sums, b, a) vdotq_s32(sums, (int8x16_t)(b), (int8x16_t)(a))
#define SIGNS_BYTES
#elif defined(TD_VEC_AVX2)
#define SIGNS_BYTES
#else
#define ADD_DOTS add_dots

TD_INLINE td_ivec add_dots(td_ivec sums, td_uvec b, td_ivec a) {
    sums = td_add_pair_products(sums, td_even_unsigned_bytes((td_ivec)b), td_even_signed_bytes(a));
    return td_add_pair_products(sums, td_odd_unsigned_bytes((td_ivec)b), td_odd_signed_bytes(a));
}
#endif

/* Whether 8-bit codes are made signed, which takes the middle of their range from them. */
TD_INLINE bool is_signed(int bits) {
#if defined(SIGNS_BYTES)
    return bits == 8;
#else
    (void)bits;
    return false;
#endif
}

TD_INLINE td_ivec first_sums(int bits, const td_rounded_group *a) {
    return is_signed(bits) ? (td_ivec){0} : td_ivec_broadcast(&a->start);
}

TD_INLINE td_ivec splat_step(const td_rounded_group *a, int64_t step) {
    return td_ivec_broadcast(a->codes + (4 * step));
}

#if defined(ADD_DOTS)
TD_INLINE td_ivec add_step(int bits, int step, td_ivec sums, td_uvec b, const td_rounded_group *a) {
    return ADD_DOTS(step == 0 ? first_sums(bits, a) : sums, b, splat_step(a, step));
}

TD_INLINE td_ivec finish_sums(int bits, td_ivec sums, const td_rounded_group *a) {
    (void)bits, (void)a;
    return sums;
}
#else
/* AVX2 adds pairs of products in 16 bits. Those hold a whole group's with codes of 4 bits, but only
 * one pair with codes of 8, and that only once their signs have moved to A. */
TD_INLINE td_ivec add_step(int bits, int step, td_ivec sums, td_uvec b, const td_rounded_group *a) {
    const __m256i x = (__m256i)splat_step(a, step), codes = (__m256i)b;
    if (is_signed(bits)) {
        __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes));
        td_ivec quads = (td_ivec)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        sums = step == 0 ? quads : sums + quads;
    } else {
        __m256i pairs = _mm256_maddubs_epi16(codes, x);
        sums = (td_ivec)(step == 0 ? pairs : _mm256_add_epi16((__m256i)sums, pairs));
    }
    /* The compiler would otherwise put all the additions off, and run out of registers. */
    __asm__ volatile("" : "+x"(sums));
    return sums;
}

TD_INLINE td_ivec finish_sums(int bits, td_ivec sums, const td_rounded_group *a) {
    if (is_signed(bits))
        return sums;
    return first_sums(bits, a) + (td_ivec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}
#endif

/* ---- A panel ---- */

#if defined(TD_VEC_AVX2)
#define KEEP_IN_REGISTER(v) __asm__("" : "+x"(v))
#else
#define KEEP_IN_REGISTER(v) ((void)0)
#endif

/* What is the same throughout a product, and a constant in each copy of its loops. */
typedef struct {
    int bits, steps;
    bool has_zero_points;
} form;

/* One group of a vector of B's columns. */
typedef struct {
    td_uvec steps[MOST_STEPS];
    td_vec scale, zero_point; /* the latter less the middle of the codes' range */
} unpacked_group;

/* Where a group's first word is, for the first column of a panel. */
TD_INLINE const char *words_at(form f, const td_narrow *b, int64_t column, int64_t k) {
    return td_column_at(TD_LOAD_CODES, &b->elements, column) + ((k * f.bits >> 5) * CACHE_LINE);
}

TD_INLINE void fetch_ahead(form f, const char *words) {
    TD_UNROLL
    for (int line = 0; line < f.steps * f.bits / 8; line++)
        __builtin_prefetch(
            (const void *)((uintptr_t)words + BYTES_AHEAD + ((uintptr_t)line * CACHE_LINE)), 0, 2);
}

TD_INLINE td_uvec unpack_step(form f, const char *words, int64_t v, int64_t step) {
    const int steps_per_word = 8 / f.bits;
    const char *at = words + (step / steps_per_word * CACHE_LINE) + (v * TD_VECTOR_BYTES);
    td_uvec codes = (td_uvec)td_ivec_load(at) >> (step % steps_per_word * f.bits);
    codes &= 0x01010101U * ((1U << f.bits) - 1);
    return is_signed(f.bits) ? codes ^ 0x80808080U : codes;
}

TD_INLINE void unpack_codes(form f, unpacked_group *to, const char *words) {
    TD_UNROLLED_FOR (v, PANEL_VECTORS)
        TD_UNROLLED_FOR (step, f.steps)
            to[v].steps[step] = unpack_step(f, words, v, step);
}

/* Scales are nearly always float32, which need no call to find or convert. */
TD_INLINE void unpack_scales(form f, unpacked_group *to, const td_narrow *b, int64_t column,
                             int64_t block) {
    const char *floats = td_column_at(TD_LOAD_FLOAT32, &b->scales, column);
    TD_UNROLLED_FOR (v, PANEL_VECTORS) {
        if (__builtin_expect(b->scales.dtype == TD_FLOAT32, true))
            to[v].scale = td_load_row(TD_LOAD_FLOAT32, floats + (v * TD_VECTOR_BYTES), 32, block);
        else
            to[v].scale = td_load_any(&b->scales, column + (v * TD_LANES), block);
        if (f.has_zero_points)
            to[v].zero_point =
                td_load_zero_points(b, column + (v * TD_LANES), block) - (float)(1 << (f.bits - 1));
    }
}

TD_INLINE int64_t block_at(const td_narrow *b, int64_t k) {
    return k >> __builtin_ctzll((uint64_t)b->block_size);
}

TD_INLINE td_vec scaled_sums(form f, td_ivec sums, const unpacked_group *b,
                             const td_rounded_group *a) {
    td_vec x = td_vec_from_ints(sums);
    if (f.has_zero_points) /* These are all whole numbers below 2^24, so nothing is rounded. */
        x = td_vec_fma(-b->zero_point, td_vec_splat(a->sum), x);
    return x * (b->scale * a->scale);
}

typedef td_vec panel_totals[PANEL_VECTORS];

/* The rows of A that a panel meets, and their totals so far. */
typedef struct {
    const td_gemm *gemm;
    int64_t first_row, rows, column;
    panel_totals *totals;
    int64_t spacing; /* if it is not 0, one row meets several panels; see multiply_streams */
} panel_work;

TD_INLINE void add_to_totals(form f, td_vec *totals, const td_ivec *sums, const unpacked_group *b,
                             const td_rounded_group *a) {
    TD_UNROLLED_FOR (v, PANEL_VECTORS)
        totals[v] += scaled_sums(f, finish_sums(f.bits, sums[v], a), b + v, a);
}

/* One group of a strip of rows. The codes are in `b` if they are unpacked, and else at `words`. */
TD_INLINE void multiply_strip(form f, int rows, panel_totals *totals, const td_rounded_group *a,
                              const unpacked_group *b, const char *words, bool is_unpacked) {
    td_ivec sums[STRIP_ROWS][PANEL_VECTORS] = {0};
    TD_UNROLLED_FOR (step, f.steps) {
        td_uvec codes[PANEL_VECTORS];
        TD_UNROLLED_FOR (v, PANEL_VECTORS) {
            codes[v] = is_unpacked ? b[v].steps[step] : unpack_step(f, words, v, step);
            KEEP_IN_REGISTER(codes[v]);
        }
        TD_UNROLLED_FOR (i, rows)
            TD_UNROLLED_FOR (v, PANEL_VECTORS)
                sums[i][v] = add_step(f.bits, (int)step, sums[i][v], codes[v], a + i);
    }
    TD_UNROLLED_FOR (i, rows)
        add_to_totals(f, totals[i], sums[i], b, a + i);
}

/* Whole strips of so many rows. If there are several, the codes are unpacked once for them all. */
TD_INLINE void multiply_panel(form f, int rows, bool has_several, const panel_work *work,
                              int64_t first, int64_t end) {
    const td_gemm *gemm = work->gemm;
    const td_narrow b = *gemm->narrow.b;
    const int64_t column = gemm->narrow.first_column + work->column, stride = gemm->rounded.stride;
    const int64_t size = (int64_t)4 * f.steps, last = gemm->narrow.first_depth + gemm->depth;
    const td_rounded_group *groups = gemm->rounded.groups + work->first_row;
    panel_totals *totals = work->totals;
    const char *words = words_at(f, &b, column, gemm->narrow.first_depth);
    for (int64_t k = gemm->narrow.first_depth, at = k / size * stride; k < last;
         k += size, at += stride, words += (int64_t)f.steps * f.bits / 8 * CACHE_LINE) {
        unpacked_group codes[PANEL_VECTORS];
        fetch_ahead(f, words);
        unpack_scales(f, codes, &b, column, block_at(&b, k));
        if (!has_several) {
            multiply_strip(f, rows, totals + first, groups + at + first, codes, words, false);
            continue;
        }
        unpack_codes(f, codes, words);
        for (int64_t row = first; row < end; row += rows) {
            /* Hiding the address keeps the compiler from holding a few of the codes in registers
             * across strips, and then loading the others for every row. */
            const unpacked_group *hidden = codes;
            __asm__ volatile("" : "+r"(hidden));
            multiply_strip(f, rows, totals + row, groups + at + row, hidden, words, true);
        }
    }
}

/* ---- One row ---- */

/* One row waits only for memory, which delivers several streams faster than one. So it meets
 * STREAMS panels at once, `spacing` columns apart, and each has its totals in the place of a row's.
 */
TD_INLINE void multiply_streams(form f, const panel_work *work, int64_t spacing) {
    const td_gemm *gemm = work->gemm;
    const td_narrow b = *gemm->narrow.b;
    const int64_t column = gemm->narrow.first_column + work->column, stride = gemm->rounded.stride;
    const int64_t size = (int64_t)4 * f.steps, last = gemm->narrow.first_depth + gemm->depth;
    const int64_t apart = spacing / TD_PANEL_WIDTH * b.elements.panel_bytes;
    const td_rounded_group *a =
        gemm->rounded.groups + work->first_row + (gemm->narrow.first_depth / size * stride);
    const char *words = words_at(f, &b, column, gemm->narrow.first_depth);
    panel_totals *totals = work->totals;
    for (int64_t k = gemm->narrow.first_depth; k < last;
         k += size, a += stride, words += (int64_t)f.steps * f.bits / 8 * CACHE_LINE) {
        td_ivec sums[STREAMS][PANEL_VECTORS] = {0};
        TD_UNROLLED_FOR (step, f.steps)
            TD_UNROLLED_FOR (i, STREAMS) {
                if (step % (8 / f.bits) == 0)
                    __builtin_prefetch(
                        (const void *)((uintptr_t)words +
                                       (uintptr_t)((i * apart) + (step * f.bits / 8 * CACHE_LINE) +
                                                   STREAM_BYTES_AHEAD)));
                TD_UNROLLED_FOR (v, PANEL_VECTORS)
                    sums[i][v] = add_step(f.bits, (int)step, sums[i][v],
                                          unpack_step(f, words + (i * apart), v, step), a);
            }
        TD_UNROLLED_FOR (i, STREAMS) {
            unpacked_group scales[PANEL_VECTORS];
            unpack_scales(f, scales, &b, column + (i * spacing), block_at(&b, k));
            add_to_totals(f, totals[i], sums[i], scales, a);
        }
    }
}

/* ---- A panel, on AMX's tiles ---- */

#if defined(__AMX_INT8__)

enum { TILE_ROWS = 16, TILE_GROUPS = 32, TILES_IN_FLIGHT = 4 };

/* Tiles 0 and 1 hold sums, 2 and 3 a group of some rows of A, and 4 and 5 a group of B. */
static void take_tiles(const panel_work *work) {
    if (work->rows < TILE_ROWS)
        return;
    const uint8_t size = (uint8_t)td_group_size(work->gemm->narrow.b->block_size);
    td_configure_tiles(&(td_tile_shapes){
        .bytes = {CACHE_LINE, CACHE_LINE, size, size, CACHE_LINE, CACHE_LINE},
        .rows = {TILE_ROWS, TILE_ROWS, TILE_ROWS, TILE_ROWS, size / 4, size / 4}});
}

static void release_tiles(const panel_work *work) {
    if (work->rows >= TILE_ROWS)
        _tile_release();
}

TD_INLINE void sum_tile(td_ivec *sums, const td_rounded_group *a, const unpacked_group *b,
                        bool is_odd) {
#define SUM_IN(sums_tile, a_tile, b_tile)                                                          \
    _tile_zero(sums_tile);                                                                         \
    _tile_loadd(a_tile, a, sizeof *a);                                                             \
    _tile_loadd(b_tile, b->steps, CACHE_LINE);                                                     \
    _tile_dpbssd(sums_tile, a_tile, b_tile);                                                       \
    _tile_stored(sums_tile, sums, CACHE_LINE)
    if (is_odd) {
        SUM_IN(1, 3, 5);
    } else {
        SUM_IN(0, 2, 4);
    }
#undef SUM_IN
}

/* A tile's sums take long to reach memory, so they are scaled while later ones are computed. */
TD_INLINE void multiply_tile_rows(form f, td_vec *totals, const td_rounded_group *a, int64_t stride,
                                  const unpacked_group *b, int64_t count) {
    const int64_t lag = TILES_IN_FLIGHT - 1;
    td_ivec sums[TILES_IN_FLIGHT][TILE_ROWS];
    td_vec kept[TILE_ROWS];
    TD_UNROLL
    for (int i = 0; i < TILE_ROWS; i++)
        kept[i] = totals[i];
    for (int64_t next = 0, g = -lag; g < count; next++, g++) {
        if (next < count)
            sum_tile(sums[next % TILES_IN_FLIGHT], a + (next * stride), b + next, next % 2);
        if (g < 0)
            continue;
        TD_UNROLL
        for (int i = 0; i < TILE_ROWS; i++)
            kept[i] += scaled_sums(f, sums[g % TILES_IN_FLIGHT][i], b + g, a + (g * stride) + i);
    }
    TD_UNROLL
    for (int i = 0; i < TILE_ROWS; i++)
        totals[i] = kept[i];
}

/* Multiplies as many of the first rows as fill whole tiles, and returns how many. */
TD_INLINE int64_t multiply_tiles(form f, const panel_work *work) {
    const td_gemm *gemm = work->gemm;
    const td_narrow_part *b = &gemm->narrow;
    const int64_t rows = work->rows - (work->rows % TILE_ROWS), size = (int64_t)4 * f.steps;
    const int64_t end = td_divide_up(b->first_depth + gemm->depth, size);
    const __m512i middle = _mm512_set1_epi8((char)(1 << (f.bits - 1)));
    unpacked_group *codes = (unpacked_group *)(work->totals + work->rows);
    for (int64_t first = b->first_depth / size; first < end && rows > 0; first += TILE_GROUPS) {
        const int64_t count = TD_MIN(TILE_GROUPS, end - first), stride = gemm->rounded.stride;
        for (int64_t g = 0; g < count; g++) {
            const int64_t column = b->first_column + work->column, k = (first + g) * size;
            fetch_ahead(f, words_at(f, b->b, column, k));
            unpack_codes(f, codes + g, words_at(f, b->b, column, k));
            unpack_scales(f, codes + g, b->b, column, block_at(b->b, k));
            TD_UNROLL
            for (int step = 0; step < f.steps; step++)
                codes[g].steps[step] =
                    (td_uvec)_mm512_sub_epi8((__m512i)codes[g].steps[step], middle);
        }
        td_finish_stores_for_tiles();
        const td_rounded_group *a = gemm->rounded.groups + (first * stride) + work->first_row;
        for (int64_t row = 0; row < rows; row += TILE_ROWS)
            multiply_tile_rows(f, work->totals[row], a + row, stride, codes, count);
    }
    return rows;
}

#else

#define take_tiles(work) ((void)0)
#define release_tiles(work) ((void)0)
#define multiply_tiles(f, work) 0

#endif

/* ---- The product ---- */

TD_INLINE void run_panel(form f, const panel_work *work) {
    if (work->spacing > 0) {
        multiply_streams(f, work, work->spacing);
        return;
    }
    int64_t done = multiply_tiles(f, work);
    const int64_t whole = work->rows - ((work->rows - done) % STRIP_ROWS);
    if (done < whole)
        multiply_panel(f, STRIP_ROWS, true, work, done, whole);
    done = whole;
    if (STRIP_ROWS > 2 && work->rows - done >= 2) {
        multiply_panel(f, 2, false, work, done, done + 2);
        done += 2;
    }
    if (done < work->rows)
        multiply_panel(f, 1, false, work, done, done + 1);
}

#define EACH_FORM_OF(X, bits) X(bits, 4, 0) X(bits, 4, 1) X(bits, 8, 0) X(bits, 8, 1)
#define EACH_FORM(X) EACH_FORM_OF(X, 2) EACH_FORM_OF(X, 4) EACH_FORM_OF(X, 8)

#define DEFINE(bits, steps, has_zero_points)                                                       \
    static void panel_##bits##_##steps##_##has_zero_points(const panel_work *work) {               \
        run_panel((form){bits, steps, has_zero_points}, work);                                     \
    }
EACH_FORM(DEFINE)
#undef DEFINE

typedef void panel_kernel(const panel_work *work);

static panel_kernel *kernel_for(const td_narrow *b) {
    static panel_kernel *const kernels[3][2][2] = {
#define ROW(bits, steps, has_zero_points)                                                          \
    [(bits) / 4][(steps) / 8][has_zero_points] = panel_##bits##_##steps##_##has_zero_points,
        EACH_FORM(ROW)
#undef ROW
    };
    return kernels[b->elements.bits / 4][td_group_size(b->block_size) / 32]
                  [b->zero_points.data != NULL];
}

/* Multiplies a lone row by as many of the first columns as make whole streams, and returns how
 * many. */
static int64_t multiply_row(panel_kernel *kernel, panel_work work) {
    const td_gemm *gemm = work.gemm;
    work.spacing = gemm->columns / TD_PANEL_WIDTH / STREAMS * TD_PANEL_WIDTH;
    for (work.column = 0; work.column < work.spacing; work.column += TD_PANEL_WIDTH) {
        float *c = gemm->c + (work.first_row * gemm->c_row_stride) + work.column;
        memset(work.totals, 0, STREAMS * sizeof *work.totals);
        for (int64_t i = 0; i < STREAMS && gemm->accumulate; i++)
            memcpy(work.totals[i], c + (i * work.spacing), sizeof *work.totals);
        kernel(&work);
        for (int64_t i = 0; i < STREAMS; i++)
            memcpy(c + (i * work.spacing), work.totals[i], sizeof *work.totals);
    }
    return STREAMS * work.spacing;
}

static void multiply_block(panel_kernel *kernel, panel_work *work) {
    const td_gemm *gemm = work->gemm;
    for (work->column = work->rows == 1 ? multiply_row(kernel, *work) : 0;
         work->column < gemm->columns; work->column += TD_PANEL_WIDTH) {
        const int64_t width = TD_MIN(TD_PANEL_WIDTH, gemm->columns - work->column);
        float *c = gemm->c + (work->first_row * gemm->c_row_stride) + work->column;
        memset(work->totals, 0, (size_t)work->rows * sizeof *work->totals);
        for (int64_t row = 0; row < work->rows && gemm->accumulate; row++)
            memcpy(work->totals[row], c + (row * gemm->c_row_stride), (size_t)width * sizeof *c);
        kernel(work);
        panel_totals *totals = work->totals;
        for (int64_t row = 0, rows = work->rows, stride = gemm->c_row_stride; row < rows;
             row++, c += stride)
            if (width == TD_PANEL_WIDTH)
                memcpy(c, totals[row], sizeof *totals);
            else
                memcpy(c, totals[row], (size_t)width * sizeof *c);
    }
}

static void multiply(const td_gemm *gemm, void *scratch) {
    const int64_t step = td_even_part(gemm->rows, BLOCK_ROWS, TD_ROUNDED_ROW_UNIT);
    for (int64_t row = 0; row < gemm->rows; row += step) {
        panel_work work = {gemm, row, TD_MIN(step, gemm->rows - row), .totals = scratch};
        take_tiles(&work);
        multiply_block(kernel_for(gemm->narrow.b), &work);
        release_tiles(&work);
    }
}

const td_rounded_gemm_routines TD_VARIANT(td_rounded_gemm_loops) = {round_rows, multiply};
