/* The depth is taken a slice at a time. All of B's slice is packed into panels of STRIP_COLUMNS
 * columns, which stay in the second-level cache. A is packed STRIP_ROWS rows at a time, and those
 * meet each panel in a strip of C that is summed in registers. Packing pads with zeros, so that one
 * microkernel serves every size and every stride. */
#include "compute/cpu/vector/gemm64.h"

#include "compute/cpu/vector/vector.h"

enum {
    LANES = TD_LANES / 2,
    STRIP_VECTORS = 2,
    STRIP_COLUMNS = STRIP_VECTORS * LANES,
    STRIP_ROWS = TD_VEC_REGISTERS * 3 / 4 / STRIP_VECTORS, /* the other registers hold operands */
    SLICE_DEPTH = 256,
    PACKING_DEPTH = 8, /* B is read this many rows at a time, which the prefetcher can follow */
};

_Static_assert(TD_GEMM64_MAX_COLUMNS % STRIP_COLUMNS == 0, "the padding fits");
_Static_assert(sizeof(double) * SLICE_DEPTH * (TD_GEMM64_MAX_COLUMNS + STRIP_ROWS) <=
                   TD_SCRATCH_BYTES,
               "the packed operands fit");

typedef double doubles __attribute__((vector_size(LANES * sizeof(double)), aligned(8)));

/* a * b + c, rounded once where the processor can. */
TD_INLINE doubles multiply_add(double a, doubles b, doubles c) {
#if defined(TD_VEC_AVX512)
    return _mm512_fmadd_pd(_mm512_set1_pd(a), b, c);
#elif defined(TD_VEC_AVX2)
    return _mm256_fmadd_pd(_mm256_set1_pd(a), b, c);
#elif defined(TD_VEC_NEON)
    return vfmaq_n_f64(c, b, a);
#else
    return (a * b) + c;
#endif
}

/* Interleaves `count` rows of A or columns of B, and zeros up to the constant `width`. */
TD_INLINE void pack(double *restrict to, int width, const double *restrict from, int64_t count,
                    int64_t line_stride, int64_t depth, int64_t depth_stride) {
    for (int64_t k = 0; k < depth; k++, to += width) {
        const double *elements = from + (k * depth_stride);
        if (count == width && line_stride == 1) {
            memcpy(to, elements, width * sizeof *to);
            continue;
        }
        TD_UNROLL
        for (int line = 0; line < width; line++)
            to[line] = line < count ? elements[line * line_stride] : 0;
    }
}

typedef struct {
    double *c;
    int64_t row_stride;
    int64_t rows, columns; /* those that exist in C */
    bool accumulate;
} strip;

TD_INLINE void store_row(double *to, const doubles *sums, int64_t columns, bool accumulate) {
    if (columns == STRIP_COLUMNS) {
        doubles *vectors = (doubles *)to;
        TD_UNROLL
        for (int v = 0; v < STRIP_VECTORS; v++)
            vectors[v] = accumulate ? vectors[v] + sums[v] : sums[v];
        return;
    }
    double row[STRIP_COLUMNS];
    TD_UNROLL
    for (int v = 0; v < STRIP_VECTORS; v++)
        ((doubles *)row)[v] = sums[v];
    for (int64_t column = 0; column < columns; column++)
        to[column] = accumulate ? to[column] + row[column] : row[column];
}

static void multiply_strip(const double *a, const doubles *b, int64_t depth, strip to) {
    doubles sums[STRIP_ROWS][STRIP_VECTORS] = {0};
    for (int64_t k = 0; k < depth; k++, a += STRIP_ROWS, b += STRIP_VECTORS) {
        TD_UNROLL
        for (int row = 0; row < STRIP_ROWS; row++) {
            TD_UNROLL
            for (int v = 0; v < STRIP_VECTORS; v++)
                sums[row][v] = multiply_add(a[row], b[v], sums[row][v]);
        }
    }
    TD_UNROLL
    for (int row = 0; row < STRIP_ROWS; row++)
        if (row < to.rows)
            store_row(to.c + (row * to.row_stride), sums[row], to.columns, to.accumulate);
}

static void multiply_slice(const td_gemm64_block *block, int64_t first, double *scratch) {
    const int64_t depth = TD_MIN(SLICE_DEPTH, block->depth - first);
    const double *a = block->a + (first * block->a_depth_stride);
    const double *b = block->b + (first * block->b_depth_stride);
    double *packed_a = scratch;
    double *packed_b = scratch + ((size_t)SLICE_DEPTH * STRIP_ROWS);

    for (int64_t k = 0; k < depth; k += PACKING_DEPTH)
        for (int64_t column = 0; column < block->columns; column += STRIP_COLUMNS)
            pack(packed_b + (column * depth) + (k * STRIP_COLUMNS), STRIP_COLUMNS,
                 b + (column * block->b_column_stride) + (k * block->b_depth_stride),
                 TD_MIN(STRIP_COLUMNS, block->columns - column), block->b_column_stride,
                 TD_MIN(PACKING_DEPTH, depth - k), block->b_depth_stride);

    for (int64_t row = 0; row < block->rows; row += STRIP_ROWS) {
        int64_t rows = TD_MIN(STRIP_ROWS, block->rows - row);
        pack(packed_a, STRIP_ROWS, a + (row * block->a_row_stride), rows, block->a_row_stride,
             depth, block->a_depth_stride);
        for (int64_t column = 0; column < block->columns; column += STRIP_COLUMNS)
            multiply_strip(packed_a, (const doubles *)(packed_b + (column * depth)), depth,
                           (strip){.c = block->c + (row * block->c_row_stride) + column,
                                   .row_stride = block->c_row_stride,
                                   .rows = rows,
                                   .columns = TD_MIN(STRIP_COLUMNS, block->columns - column),
                                   .accumulate = block->accumulate || first > 0});
    }
}

static void multiply(const td_gemm64_block *block, void *scratch) {
    for (int64_t first = 0; first < block->depth; first += SLICE_DEPTH)
        multiply_slice(block, first, scratch);
}

const td_gemm64_routines TD_VARIANT(td_gemm64) = {multiply};
