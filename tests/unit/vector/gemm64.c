/* Each variant of the float64 product, against the formula. The elements are small integers, so
 * that every order of summing gives the same bits. */
#include "compute/cpu/vector/gemm64.h"

#include "tests/unit/vector/fenced.h"

#include <stdlib.h>

/* At its exact size, so that a sanitizer sees any access past it. */
static double *integers(int64_t count) {
    static uint32_t state = 1;
    double *elements = malloc((size_t)count * sizeof *elements);
    for (int64_t i = 0; i < count; i++) {
        state = (state * 1664525) + 1013904223;
        elements[i] = (double)(state >> 24) - 128;
    }
    return elements;
}

static double sum_of_products(const td_gemm64_block *block, int64_t row, int64_t column) {
    double sum = 0;
    for (int64_t k = 0; k < block->depth; k++)
        sum += block->a[(row * block->a_row_stride) + (k * block->a_depth_stride)] *
               block->b[(k * block->b_depth_stride) + (column * block->b_column_stride)];
    return sum;
}

static void check(td_isa isa, int64_t rows, int64_t columns, int64_t depth, bool transposed,
                  bool accumulate) {
    static _Alignas(64) char scratch[TD_SCRATCH_BYTES];
    const int64_t c_stride = columns + 1;
    double *a = integers(rows * depth), *b = integers(depth * columns);
    double *c = integers(rows * c_stride), *expected = integers(rows * c_stride);
    td_gemm64_block block = {.rows = rows,
                             .columns = columns,
                             .depth = depth,
                             .a = a,
                             .b = b,
                             .c = c,
                             .a_row_stride = transposed ? 1 : depth,
                             .a_depth_stride = transposed ? rows : 1,
                             .b_depth_stride = transposed ? 1 : columns,
                             .b_column_stride = transposed ? depth : 1,
                             .c_row_stride = c_stride,
                             .accumulate = accumulate};
    for (int64_t i = 0; i < rows * c_stride; i++) {
        bool is_gap = i % c_stride == columns;
        expected[i] = is_gap || accumulate ? c[i] : 0;
        if (!is_gap)
            expected[i] += sum_of_products(&block, i / c_stride, i % c_stride);
    }
    td_gemm64(isa)->multiply(&block, scratch);
    for (int64_t i = 0; i < rows * c_stride; i++)
        EXPECT_NEAR(c[i], expected[i], 0, 0, "%s: %d x %d x %d", td_isa_name(isa), (int)rows,
                    (int)depth, (int)columns);
    free(a);
    free(b);
    free(c);
    free(expected);
}

Test(gemm64, every_edge_of_a_strip_gives_the_formula_and_writes_nothing_else) {
    EACH_ISA(isa) {
        for (int64_t rows = 1; rows <= 25; rows++)
            for (int64_t columns = 1; columns <= 33; columns++)
                for (int form = 0; form < 4; form++)
                    check(isa, rows, columns, 3, form & 1, form & 2);
    }
}

Test(gemm64, the_widest_block_sums_over_several_slices_of_its_depth) {
    EACH_ISA(isa) {
        for (int form = 0; form < 4; form++)
            check(isa, 13, TD_GEMM64_MAX_COLUMNS, 513, form & 1, form & 2);
    }
}
