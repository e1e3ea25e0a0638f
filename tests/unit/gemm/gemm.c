/* Each variant of the GEMM that the host runs, against the formula in double. Operands are
 * allocated at their exact sizes, so that a sanitizer sees any access past them. */
#include "compute/cpu/gemm.h"

#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define EACH_ISA(isa) for (td_isa isa = 0; isa <= td_isa_best(); isa++)
#define EACH(name, ...)                                                                            \
    for (int64_t name##s[] = {__VA_ARGS__, -1}, *name = name##s; *name >= 0; name++)

typedef enum { ROW_MAJOR, TRANSPOSED, SPREAD, PACKED } arrangement;

typedef struct {
    td_gemm gemm, plain; /* the second never has a packed B */
    float *before;       /* what C held */
    size_t c_count;
    void *blocks[8];
    size_t block_count;
} problem;

static float *noise(problem *p, int64_t count) {
    static uint32_t state = 1;
    float *data = malloc(TD_MAX((size_t)count * sizeof *data, 1));
    for (int64_t i = 0; i < count; i++) {
        state = (state * 1664525) + 1013904223;
        data[i] = ((float)(state >> 8) / (1 << 23)) - 1;
    }
    p->blocks[p->block_count++] = data;
    return data;
}

static const float *matrix(problem *p, arrangement how, int64_t rows, int64_t columns,
                           int64_t *row_stride, int64_t *column_stride) {
    if (how == TRANSPOSED) {
        *column_stride = rows;
        *row_stride = 1;
    } else if (how == SPREAD) {
        *column_stride = 3;
        *row_stride = (3 * columns) + 1;
    } else {
        *column_stride = 1;
        *row_stride = columns;
    }
    bool empty = rows * columns == 0;
    return noise(p, empty ? 0 : ((rows - 1) * *row_stride) + ((columns - 1) * *column_stride) + 1);
}

static problem make_problem(td_isa isa, int64_t rows, int64_t columns, int64_t depth, arrangement a,
                            arrangement b) {
    problem p = {.gemm = {.rows = rows, .columns = columns, .depth = depth}};
    td_gemm *g = &p.gemm;
    g->a = matrix(&p, a, rows, depth, &g->a_row_stride, &g->a_depth_stride);
    g->b = matrix(&p, b, depth, columns, &g->b_depth_stride, &g->b_column_stride);
    g->c_row_stride = columns + (a == SPREAD);
    p.c_count = (size_t)(rows * g->c_row_stride);
    g->c = noise(&p, (int64_t)p.c_count);
    p.before = memcpy(noise(&p, (int64_t)p.c_count), g->c, p.c_count * sizeof(float));
    p.plain = *g;
    if (b == PACKED) {
        int64_t count = (columns + TD_PANEL_WIDTH - 1) / TD_PANEL_WIDTH;
        float *panels = noise(&p, count * depth * TD_PANEL_WIDTH);
        td_gemm_pack(isa, panels, g->b, g->b_depth_stride, g->b_column_stride, depth, columns);
        g->b = panels;
        g->b_panel_stride = depth * TD_PANEL_WIDTH;
    }
    return p;
}

static void add_epilogue(problem *p, td_activation_kind kind) {
    td_gemm *g = &p->gemm;
    g->accumulate = kind % 2;
    g->epilogue.scale = noise(p, g->columns);
    g->epilogue.shift = noise(p, g->columns);
    g->epilogue.residual = noise(p, g->rows * (g->columns + 2));
    g->epilogue.residual_stride = g->columns + 2;
    g->epilogue.activation = (td_activation){kind, -0.25F, 1.5F};
}

static double formula(const problem *p, int64_t i, int64_t j) {
    const td_gemm *g = &p->plain;
    const td_epilogue *e = &p->gemm.epilogue;
    double sum = p->gemm.accumulate ? p->before[(i * g->c_row_stride) + j] : 0;
    for (int64_t k = 0; k < g->depth; k++)
        sum += (double)g->a[(i * g->a_row_stride) + (k * g->a_depth_stride)] *
               g->b[(k * g->b_depth_stride) + (j * g->b_column_stride)];
    if (!e->scale)
        return sum;
    sum = (sum * e->scale[j]) + e->shift[j] + e->residual[(i * e->residual_stride) + j];
    return td_activate(e->activation, sum);
}

static void discard(problem *p) {
    while (p->block_count)
        free(p->blocks[--p->block_count]);
}

static void check(td_isa isa, problem *p) {
    const td_gemm *g = &p->gemm;
    for (size_t at = 0; at < p->c_count; at++) {
        int64_t i = (int64_t)at / g->c_row_stride, j = (int64_t)at % g->c_row_stride;
        double expected = j < g->columns ? formula(p, i, j) : p->before[at];
        if (!(fabs(g->c[at] - expected) <= 1e-5 + (1e-7 * (double)g->depth)))
            cr_assert_fail("%s, %ld x %ld x %ld: C[%ld, %ld] is %g, not %g", td_isa_name(isa),
                           g->rows, g->columns, g->depth, i, j, g->c[at], expected);
    }
    discard(p);
}

static void check_serial(td_isa isa, problem p) {
    static _Alignas(TD_ALIGNMENT) char scratch[TD_GEMM_SCRATCH_BYTES];
    td_gemm_run_serial(isa, &p.gemm, scratch);
    check(isa, &p);
}

Test(gemm, is_right_below_at_and_above_each_strip_size_for_every_arrangement) {
    EACH_ISA(isa)
    EACH(m, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 19)
    EACH(n, 1, 7, 15, 16, 17, 32, 49, 64, 113)
    EACH(k, 1, 7, 16, 19)
    for (arrangement a = 0; a < PACKED; a++)
        for (arrangement b = 0; b <= PACKED; b++)
            check_serial(isa, make_problem(isa, *m, *n, *k, a, b));
}

Test(gemm, applies_each_epilogue_once_across_blocks_and_edges) {
    EACH_ISA(isa)
    EACH(m, 1, 8, 53)
    EACH(k, 0, 5, 530)
    for (td_activation_kind kind = 0; kind <= TD_ACTIVATE_LEAKY_RELU; kind++) {
        arrangement b = *k ? (kind + *m) % (PACKED + 1) : ROW_MAJOR;
        problem p = make_problem(isa, *m, 83, *k, ROW_MAJOR, b);
        add_epilogue(&p, kind);
        check_serial(isa, p);
    }
}

Test(gemm, is_right_past_each_cache_block) {
    EACH_ISA(isa)
    for (arrangement b = 0; b <= PACKED; b++) {
        check_serial(isa, make_problem(isa, 197, 33, 515, b % 2 ? TRANSPOSED : ROW_MAJOR, b));
        check_serial(isa, make_problem(isa, 3, 300, 40, ROW_MAJOR, b));
    }
}

static void run_on_pool(int threads, const td_gemm *gemm) {
    td_pool *pool;
    td_error error;
    td_job job;
    cr_assert_eq(td_pool_create(threads, &pool, &error), TD_OK);
    td_job_init(&job, pool, NULL);
    void *workspace = malloc(TD_MAX(td_gemm_split_bytes(gemm), 1));
    cr_assert_eq(td_gemm_run_split(&job, gemm, workspace), TD_OK);
    free(workspace);
    td_pool_destroy(pool);
}

Test(gemm, gives_the_same_right_bits_for_any_number_of_threads) {
    static const int64_t sizes[][3] = {{100, 150, 70}, {1, 700, 300},  {700, 1, 300},
                                       {3, 5, 262150}, {70, 40, 1001}, {9, 33, 16500}};
    for (size_t s = 0; s < TD_COUNT_OF(sizes); s++)
        for (arrangement b = 0; b <= PACKED; b++) {
            td_isa isa = td_isa_chosen();
            problem p = make_problem(isa, sizes[s][0], sizes[s][1], sizes[s][2], b % 2, b);
            if (b >= SPREAD)
                add_epilogue(&p, TD_ACTIVATE_GELU);
            td_gemm again = p.gemm;
            again.c = memcpy(malloc(p.c_count * 4), p.before, p.c_count * 4);
            run_on_pool(1, &p.gemm);
            run_on_pool(5, &again);
            cr_assert_eq(memcmp(p.gemm.c, again.c, p.c_count * 4), 0, "sizes %zu, B %d", s, b);
            free(again.c);
            check(isa, &p);
        }
}
