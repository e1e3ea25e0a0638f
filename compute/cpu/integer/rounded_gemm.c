/* Products of an A that is rounded to int8, a group at a time, and a B of codes in blocks.
 *
 * For one group of the depth and one panel, the codes of B are unpacked into registers as bytes,
 * and then meet all the rows of A. A row's products are summed exactly, and then scaled and added
 * to its total in float32. So every element of C is the same chain of operations, on any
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
    BLOCK_ROWS = 96,
    CACHE_LINE = 64,
    BYTES_AHEAD = 4096,
};

/* ---- Rounding A. Compilers vectorise these loops, whose lengths are constant. ---- */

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

/* Magnitudes are compared as integers, among which a NaN is the largest. */
TD_INLINE float largest_magnitude(const float *x) {
    int32_t bits[TD_MOST_GROUPED], largest = 0;
    memcpy(bits, x, sizeof bits);
    for (int i = 0; i < TD_MOST_GROUPED; i++)
        largest = TD_MAX(largest, bits[i] & INT32_MAX);
    float magnitude = 0;
    memcpy(&magnitude, &largest, sizeof magnitude);
    return magnitude;
}

/* A group with an infinity or a NaN has codes of 0 and that as its scale, so it gives NaN. */
TD_INLINE void round_group(td_rounded_group *group, const float *x, int bits) {
    const float largest = largest_magnitude(x), whole = 0x1.8p23F;
    int8_t codes[TD_MOST_GROUPED] = {0};
    int32_t sum = 0;
    if (largest > INT8_MAX * FLT_MIN && largest <= FLT_MAX) {
        const float factor = INT8_MAX / largest;
        for (int i = 0; i < TD_MOST_GROUPED; i++) {
            int32_t code = (int32_t)(((x[i] * factor) + whole) - whole);
            codes[i] = (int8_t)code;
            sum += code;
        }
    }
    for (int i = 0; i < TD_MOST_GROUPED; i += sizeof(sixteen_codes))
        put_in_step_order(group->codes + i, codes + i, bits);
    group->scale = largest / INT8_MAX;
    group->sum = (float)sum;
    group->start = -sum * (1 << (bits - 1));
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
TD_INLINE td_ivec sum_group(int bits, int steps, const td_uvec *b, const td_rounded_group *a) {
    td_ivec sums = first_sums(bits, a);
    TD_UNROLL
    for (int step = 0; step < steps; step++)
        sums = ADD_DOTS(sums, b[step], splat_step(a, step));
    return sums;
}
#else
/* AVX2 adds pairs of products in 16 bits. Those hold a whole group's with codes of 4 bits, but only
 * one pair with codes of 8, and that only once their signs have moved to A. */
TD_INLINE td_ivec sum_group(int bits, int steps, const td_uvec *b, const td_rounded_group *a) {
    const __m256i ones = _mm256_set1_epi16(1);
    td_ivec sums = first_sums(bits, a);
    __m256i pairs = _mm256_setzero_si256();
    TD_UNROLL
    for (int step = 0; step < steps; step++) {
        __m256i x = (__m256i)splat_step(a, step), codes = (__m256i)b[step];
        if (is_signed(bits))
            sums += (td_ivec)_mm256_madd_epi16(
                _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)), ones);
        else
            pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, x));
    }
    return is_signed(bits) ? sums : sums + (td_ivec)_mm256_madd_epi16(pairs, ones);
}
#endif

/* ---- A panel ---- */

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

TD_INLINE void unpack_group(form f, unpacked_group *to, const td_narrow *b, int64_t column,
                            int64_t k) {
    const int steps_per_word = 8 / f.bits;
    const char *words =
        td_column_at(TD_LOAD_CODES, &b->elements, column) + ((k * f.bits >> 5) * CACHE_LINE);
    TD_UNROLL
    for (int step = 0; step < f.steps; step++) {
        const char *at = words + ((ptrdiff_t)(step / steps_per_word) * CACHE_LINE);
        if (step % steps_per_word == 0)
            __builtin_prefetch((const void *)((uintptr_t)at + BYTES_AHEAD), 0, 2);
        td_uvec codes = (td_uvec)td_ivec_load(at) >> (step % steps_per_word * f.bits);
        codes &= 0x01010101U * ((1U << f.bits) - 1);
        to->steps[step] = is_signed(f.bits) ? codes ^ 0x80808080U : codes;
    }
    const int64_t block = k >> __builtin_ctzll((uint64_t)b->block_size);
    to->scale = td_load_any(&b->scales, column, block);
    if (f.has_zero_points)
        to->zero_point = td_load_zero_points(b, column, block) - (float)(1 << (f.bits - 1));
}

TD_INLINE td_vec scaled_sums(form f, td_ivec sums, const unpacked_group *b,
                             const td_rounded_group *a) {
    td_vec x = td_vec_from_ints(sums);
    if (f.has_zero_points) /* These are all whole numbers below 2^24, so nothing is rounded. */
        x = td_vec_fma(-b->zero_point, td_vec_splat(a->sum), x);
    return x * (b->scale * a->scale);
}

/* The rows of A that a panel meets, and their totals so far. */
typedef struct {
    const td_gemm *gemm;
    int64_t first_row, rows, column;
    td_vec (*totals)[PANEL_VECTORS];
} panel_work;

TD_INLINE void multiply_panel(form f, const panel_work *work, int64_t first, int64_t rows) {
    const td_gemm *gemm = work->gemm;
    const td_narrow b = *gemm->narrow.b;
    const int64_t column = gemm->narrow.first_column + work->column, stride = gemm->rounded.stride;
    const td_rounded_group *groups = gemm->rounded.groups + work->first_row + first;
    td_vec(*totals)[PANEL_VECTORS] = work->totals + first;
    const int64_t size = (int64_t)4 * f.steps, end = gemm->narrow.first_depth + gemm->depth;
    for (int64_t k = gemm->narrow.first_depth, at = k / size * stride; k < end;
         k += size, at += stride)
        for (int64_t v = 0; v < PANEL_VECTORS; v++) {
            unpacked_group codes;
            unpack_group(f, &codes, &b, column + (v * TD_LANES), k);
            const td_rounded_group *a = groups + at;
            for (int64_t i = 0; i < rows; i++)
                totals[i][v] +=
                    scaled_sums(f, sum_group(f.bits, f.steps, codes.steps, a + i), &codes, a + i);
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
            unpack_group(f, codes + g, b->b, b->first_column + work->column, (first + g) * size);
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
    int64_t done = multiply_tiles(f, work);
    if (work->rows == 1)
        multiply_panel(f, work, 0, 1);
    else if (done < work->rows)
        multiply_panel(f, work, done, work->rows - done);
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

static void multiply_block(panel_kernel *kernel, panel_work *work) {
    const td_gemm *gemm = work->gemm;
    for (work->column = 0; work->column < gemm->columns; work->column += TD_PANEL_WIDTH) {
        const int64_t width = TD_MIN(TD_PANEL_WIDTH, gemm->columns - work->column);
        float *c = gemm->c + (work->first_row * gemm->c_row_stride) + work->column;
        memset(work->totals, 0, (size_t)work->rows * sizeof *work->totals);
        for (int64_t row = 0; row < work->rows && gemm->accumulate; row++)
            memcpy(work->totals[row], c + (row * gemm->c_row_stride), (size_t)width * sizeof *c);
        kernel(work);
        for (int64_t row = 0; row < work->rows; row++)
            TD_EACH_VECTOR(width, td_vec_store_some(c + (row * gemm->c_row_stride) + i,
                                                    work->totals[row][i / TD_LANES], count));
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
