/* The float32 convolutions and pools, in each variant that the host runs, against the reference
 * kernels in float64. The sizes cross those of vectors, panels, blocks, tiles and rounds. */
#include "compute/cpu/isa.h"
#include "compute/exec/eager.h"
#include "compute/graph/builder/driver.h"
#include "compute/ops/vision/conv.h"

#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

static td_isa isa;
static td_job job;
static td_builder builder;
static td_tensor *made[4096];
static size_t made_count;

/* The linker sends the kernels' calls of td_job_isa here, so that the tests choose the variant. */
td_isa __wrap_td_job_isa(const td_job *asking) { // NOLINT(bugprone-reserved-identifier)
    (void)asking;
    return TD_MIN(isa, td_isa_best());
}

static void start(void) {
    td_pool *pool = NULL;
    cr_assert_eq(td_pool_create(3, &pool, &job.error), TD_OK);
    td_job_init(&job, pool, NULL);
    td_builder_init(&builder, &job);
}

static void finish(void) {
    td_tensors_release(made, made_count);
    td_builder_clear(&builder);
    td_pool_destroy(job.pool);
}

TestSuite(conv, .init = start, .fini = finish);

#define SUCCEED(status) cr_assert_eq(status, TD_OK, "%s", job.error.message)
#define EACH_ISA for (isa = 0; isa <= td_isa_best(); isa++)
#define RUN(op, attrs, ...)                                                                        \
    run(op, attrs, (td_tensor *[]){__VA_ARGS__}, TD_COUNT_OF(((td_tensor *[]){__VA_ARGS__})))

static td_tensor **next_tensor(void) {
    cr_assert_lt(made_count, TD_COUNT_OF(made));
    return &made[made_count++];
}

/* Multiples of an eighth, so that a pool's window often has two largest elements. */
static td_tensor *noise(td_shape shape) {
    static uint32_t state = 1;
    td_tensor **tensor = next_tensor();
    SUCCEED(td_tensor_create(&job, TD_FLOAT32, &shape, tensor));
    for (int64_t i = 0; i < td_shape_count(&shape); i++) {
        state = (state * 1664525) + 1013904223;
        ((float *)(*tensor)->data)[i] = (float)((int)(state >> 27) - 16) / 8;
    }
    return *tensor;
}

static td_tensor *wide(const td_tensor *narrow) {
    td_tensor **tensor = next_tensor();
    SUCCEED(td_tensor_create(&job, TD_FLOAT64, &narrow->shape, tensor));
    td_convert((*tensor)->data, TD_FLOAT64, narrow->data, TD_FLOAT32,
               (size_t)td_tensor_count(narrow));
    return *tensor;
}

static td_tensor *run(const char *op, const td_attr *attrs, td_tensor **inputs, size_t count) {
    td_tensor **output = next_tensor();
    SUCCEED(td_op_run(&job, op, attrs, inputs, count, output));
    return *output;
}

static void expect_close(const td_tensor *actual, const td_tensor *expected, size_t row) {
    cr_assert(td_shape_equal(&actual->shape, &expected->shape));
    const double *wanted = expected->data;
    double scale = 1;
    for (int64_t i = 0; i < td_tensor_count(expected); i++)
        scale = isfinite(wanted[i]) ? fmax(scale, fabs(wanted[i])) : scale;
    for (int64_t i = 0; i < td_tensor_count(expected); i++) {
        double got = ((float *)actual->data)[i];
        if (got != wanted[i] && !(fabs(got - wanted[i]) <= 1e-5 * scale))
            cr_assert_fail("row %zu, %s: element %ld is %g and not %g", row, td_isa_name(isa),
                           (long)i, got, wanted[i]);
    }
}

/* An axis is {input, kernel, stride, dilation, pad before, pad after}. */
typedef struct {
    int64_t batch, groups, inputs, outputs;
    int64_t axes[TD_WINDOW_AXES][6];
} sizes;

static td_conv conv_of(const sizes *s) {
    td_conv conv = {{0}, s->batch, s->groups, s->inputs, s->outputs};
    while (conv.window.rank < TD_WINDOW_AXES && s->axes[conv.window.rank][0] > 0)
        conv.window.rank++;
    for (int i = 0, missing = TD_WINDOW_AXES - conv.window.rank; i < TD_WINDOW_AXES; i++) {
        const int64_t *a = i < missing ? (int64_t[]){1, 1, 1, 1, 0, 0} : s->axes[i - missing];
        td_window_axis *axis = &conv.window.axes[i];
        *axis = (td_window_axis){a[0], 0, a[1], a[2], a[3], a[4], a[5]};
        axis->output = ((a[0] + a[4] + a[5] - td_window_span(axis)) / axis->stride) + 1;
    }
    return conv;
}

typedef struct {
    const td_window *window;
    const td_attr *others, *all;
} attributes;

static void build_attributes(td_builder *b, void *context) {
    attributes *attrs = context;
    attrs->all = td_window_attrs(b, attrs->window, attrs->others);
}

static const td_attr *attrs_of(const td_conv *conv, const td_attr *others) {
    attributes attrs = {&conv->window, others};
    SUCCEED(td_build(&builder, build_attributes, &attrs));
    return attrs.all;
}

static td_tensor *input_of(const td_conv *conv) {
    return noise(td_window_input_shape(&conv->window, conv->batch, conv->groups * conv->inputs));
}

static td_tensor *output_of(const td_conv *conv) {
    return noise(td_window_output_shape(&conv->window, conv->batch, conv->groups * conv->outputs));
}

static td_tensor *filter_of(const td_conv *conv) {
    td_shape shape = TD_SHAPE(conv->groups * conv->outputs, conv->inputs);
    for (int i = TD_WINDOW_AXES - conv->window.rank; i < TD_WINDOW_AXES; i++)
        shape.sizes[shape.rank++] = conv->window.axes[i].kernel;
    return noise(shape);
}

static td_tensor *packed(td_tensor *filter) {
    td_tensor **tensor = next_tensor();
    SUCCEED(td_tensor_convert(&job, filter, TD_PANELS_FIRST, TD_ON_HOST, tensor));
    return *tensor;
}

/* A clip is applied in registers, and the others afterwards. */
#define ACTIVATION(row)                                                                            \
    TD_STRING("activation", (row) % 2 ? "clip" : "silu"), TD_FLOAT("low", -3), TD_FLOAT("high", 1e3)

static const sizes CONVOLUTIONS[] = {
    {1, 1, 3, 20, {{33, 7, 2, 1, 3, 3}, {31, 7, 2, 1, 3, 3}}},
    {3, 1, 1, 32, {{9, 3, 1, 1, 1, 1}, {28, 3, 1, 1, 1, 1}}},
    {2, 1, 70, 17, {{6, 3, 2, 1, 1, 0}, {7, 4, 1, 2, 2, 5}}},
    {1, 1, 700, 5, {{9, 2, 1, 1, 1, 1}}},
    {2, 1, 9, 530, {{5, 1, 1, 1, 0, 0}, {4, 1, 1, 1, 0, 0}}},
    {1, 1, 16, 16, {{9, 1, 2, 1, 0, 0}, {8, 1, 3, 1, 0, 0}}},
    {1, 1, 2, 3, {{300, 130, 3, 2, 40, 0}}},
    {1, 1, 3, 4, {{2, 2, 1, 1, 0, 0}, {2, 5, 1, 1, 6, 6}}},
    {1, 1, 4, 6, {{4, 2, 1, 2, 1, 1}, {5, 3, 2, 1, 1, 1}, {6, 3, 2, 2, 0, 3}}},
    {2, 3, 5, 7, {{6, 3, 1, 1, 1, 1}, {6, 3, 2, 1, 1, 1}}},
    {1, 12, 4, 4, {{4, 3, 1, 1, 1, 1}, {13, 3, 1, 1, 1, 1}}},
    {2, 4, 8, 8, {{5, 3, 2, 1, 1, 1}, {22, 3, 2, 1, 1, 1}}},
    {1, 2, 8, 32, {{40, 3, 1, 1, 1, 1}}},
    {2, 53, 1, 1, {{5, 3, 1, 1, 1, 1}, {19, 3, 1, 1, 1, 1}}},
    {1, 24, 1, 1, {{4, 3, 2, 1, 0, 1}, {30, 3, 2, 1, 0, 1}}},
    {1, 16, 1, 1, {{3, 5, 1, 1, 2, 2}, {21, 5, 1, 1, 4, 3}}},
    {1, 17, 1, 1, {{37, 5, 2, 1, 2, 2}}},
    {1, 18, 1, 1, {{2, 7, 1, 1, 3, 3}, {18, 7, 1, 1, 3, 3}}},
    {1, 32, 1, 1, {{7, 5, 2, 1, 6, 2}, {45, 5, 2, 2, 2, 2}}},
    {1, 5, 1, 1, {{3, 2, 1, 1, 1, 0}, {4, 3, 1, 1, 1, 1}, {12, 2, 1, 1, 0, 3}}},
    {1, 1, 2, 2, {{5000, 3, 1, 1, 1, 1}}},
};

static void check_with_epilogue(const char *op, size_t row) {
    td_conv conv = conv_of(&CONVOLUTIONS[row]);
    bool transposed = strcmp(op, "ConvolveTransposed") == 0;
    td_tensor *x = transposed ? output_of(&conv) : input_of(&conv), *filter = filter_of(&conv);
    td_tensor *residual = transposed ? input_of(&conv) : output_of(&conv);
    td_shape channels = TD_SHAPE(td_channel_count(&residual->shape));
    td_tensor *shift = noise(channels), *scale = noise(channels);
    const td_attr *attrs = attrs_of(&conv, TD_ATTRS(TD_INT("group", conv.groups), ACTIVATION(row)));
    td_tensor *expected =
        RUN(op, attrs, wide(x), wide(filter), wide(shift), wide(scale), wide(residual));
    EACH_ISA {
        expect_close(RUN(op, attrs, x, filter, shift, scale, residual), expected, row);
        expect_close(RUN(op, attrs, x, packed(filter), shift, scale, residual), expected, row);
    }
}

Test(conv, direct_convolution_matches_the_formula) {
    for (size_t row = 0; row < TD_COUNT_OF(CONVOLUTIONS); row++)
        check_with_epilogue("Convolve", row);
}

Test(conv, transposed_convolution_matches_the_formula) {
    for (size_t row = 0; row < TD_COUNT_OF(CONVOLUTIONS); row++)
        check_with_epilogue("ConvolveTransposed", row);
}

Test(conv, filter_gradient_matches_the_formula) {
    for (size_t row = 0; row < TD_COUNT_OF(CONVOLUTIONS); row++) {
        td_conv conv = conv_of(&CONVOLUTIONS[row]);
        td_tensor *x = input_of(&conv), *y = output_of(&conv);
        const td_attr *attrs = attrs_of(&conv, TD_ATTRS(TD_INT("group", conv.groups)));
        td_tensor *expected = RUN("ConvolveFilterGradient", attrs, wide(x), wide(y));
        EACH_ISA {
            expect_close(RUN("ConvolveFilterGradient", attrs, x, y), expected, row);
        }
    }
}

static const sizes AFTER_POINTWISE[] = {
    {2, 40, 1, 1, {{7, 3, 1, 1, 1, 1}, {7, 3, 1, 1, 1, 1}}},
    {1, 19, 1, 1, {{45, 3, 2, 1, 0, 1}, {160, 3, 2, 1, 1, 1}}},
    {1, 100, 1, 1, {{16, 5, 1, 2, 7, 1}, {9, 2, 1, 1, 0, 0}}},
    {1, 3, 1, 1, {{40, 1, 3, 1, 50, 25}, {4, 3, 1, 1, 1, 1}}},
};

Test(conv, a_merged_pointwise_and_depthwise_pair_matches_the_two_formulas) {
    for (size_t row = 0; row < TD_COUNT_OF(AFTER_POINTWISE); row++) {
        const sizes *s = &AFTER_POINTWISE[row];
        td_conv second = conv_of(s);
        td_conv first = conv_of(&(sizes){
            s->batch, 1, 5, s->groups, {{s->axes[0][0], 1, 1, 1}, {s->axes[1][0], 1, 1, 1}}});
        td_tensor *x = input_of(&first), *widening = filter_of(&first),
                  *filter = filter_of(&second);
        td_tensor *shift = noise(TD_SHAPE(s->groups)), *scale = noise(TD_SHAPE(s->groups));
        td_tensor *residual = output_of(&second);
        const td_attr *attrs =
            attrs_of(&second, TD_ATTRS(TD_INT("group", s->groups), ACTIVATION(row)));
        td_tensor *between = RUN("Convolve", attrs_of(&first, TD_ATTRS(ACTIVATION(row))), wide(x),
                                 wide(widening), wide(scale), wide(shift));
        td_tensor *expected =
            RUN("Convolve", attrs, between, wide(filter), wide(shift), wide(scale), wide(residual));
        EACH_ISA {
            expect_close(RUN("PointwiseDepthwise", attrs, x, row % 2 ? packed(filter) : filter,
                             shift, scale, residual, row / 2 ? packed(widening) : widening, scale,
                             shift),
                         expected, row);
        }
    }
}

/* With and without padding on each side, and some that the 3 x 3 loops must leave to the others. */
static const sizes DEPTHWISE_THREE_BY_THREE[] = {
    {2, 40, 1, 1, {{7, 3, 1, 1, 1, 1}, {7, 3, 1, 1, 1, 1}}},
    {3, 19, 1, 1, {{45, 3, 2, 1, 0, 1}, {160, 3, 2, 1, 1, 1}}},
    {1, 150, 1, 1, {{30, 3, 1, 1, 0, 0}, {8, 3, 2, 1, 0, 1}}},
    {1, 16, 1, 1, {{2, 3, 2, 1, 1, 1}, {2, 3, 1, 1, 1, 1}}},
    {1, 5, 1, 1, {{31, 3, 2, 1, 1, 1}, {3, 3, 1, 1, 0, 0}}},
    {1, 5, 1, 1, {{1, 3, 1, 1, 1, 1}, {9, 3, 1, 1, 1, 1}}},
    {1, 5, 1, 1, {{6, 3, 1, 1, 1, 1}, {9, 3, 1, 1, 0, 2}}},
};

Test(conv, three_by_three_depthwise_matches_the_formula_alone_and_after_a_pointwise) {
    for (size_t row = 0; row < TD_COUNT_OF(DEPTHWISE_THREE_BY_THREE); row++) {
        const sizes *s = &DEPTHWISE_THREE_BY_THREE[row];
        td_conv second = conv_of(s);
        td_conv first = conv_of(&(sizes){
            s->batch, 1, 5, s->groups, {{s->axes[0][0], 1, 1, 1}, {s->axes[1][0], 1, 1, 1}}});
        td_tensor *x = input_of(&first), *widening = filter_of(&first);
        td_tensor *filter = filter_of(&second), *gradient = output_of(&second);
        td_tensor *shift = noise(TD_SHAPE(s->groups)), *scale = noise(TD_SHAPE(s->groups));
        const td_attr *attrs =
            attrs_of(&second, TD_ATTRS(TD_INT("group", s->groups), ACTIVATION(row)));
        td_tensor *between =
            RUN("Convolve", attrs_of(&first, TD_ATTRS(ACTIVATION(row))), x, widening);
        td_tensor *expected =
            RUN("Convolve", attrs, wide(between), wide(filter), wide(shift), wide(scale));
        td_tensor *transposed = RUN("ConvolveTransposed", attrs, wide(gradient), wide(filter));
        EACH_ISA {
            expect_close(RUN("Convolve", attrs, between, filter, shift, scale), expected, row);
            expect_close(RUN("PointwiseDepthwise", attrs, x, filter, shift, scale, NULL, widening),
                         expected, row);
            expect_close(RUN("ConvolveTransposed", attrs, gradient, filter), transposed, row);
        }
    }
}

static const sizes THREE_BY_THREE[] = {
    {1, 1, 16, 16, {{8, 3, 1, 1, 1, 1}, {8, 3, 1, 1, 1, 1}}},
    {2, 1, 19, 70, {{7, 3, 1, 1, 1, 1}, {9, 3, 1, 1, 1, 1}}},
    {1, 1, 100, 5, {{3, 3, 1, 1, 0, 0}, {13, 3, 1, 1, 0, 2}}},
    {1, 1, 3, 3, {{1, 3, 1, 1, 7, 1}, {2, 3, 1, 1, 3, 9}}},
    {3, 1, 9, 10, {{30, 3, 1, 1, 1, 1}, {27, 3, 1, 1, 1, 1}}},
    {1, 1, 2, 2, {{98, 3, 1, 1, 1, 1}, {90, 3, 1, 1, 1, 1}}},
    {1, 1, 130, 2, {{26, 3, 1, 1, 1, 1}, {24, 3, 1, 1, 1, 1}}},
    {1, 1, TD_WINOGRAD_CHANNELS, 1, {{12, 3, 1, 1, 1, 1}, {12, 3, 1, 1, 1, 1}}},
};

Test(conv, winograd_matches_the_formula) {
    for (size_t row = 0; row < TD_COUNT_OF(THREE_BY_THREE); row++) {
        td_conv conv = conv_of(&THREE_BY_THREE[row]);
        td_tensor *x = input_of(&conv), *filter = filter_of(&conv), *residual = output_of(&conv);
        td_tensor *shift = noise(TD_SHAPE(conv.outputs)), *scale = noise(TD_SHAPE(conv.outputs));
        td_tensor *expected = RUN("Convolve", attrs_of(&conv, TD_ATTRS(ACTIVATION(row))), wide(x),
                                  wide(filter), wide(shift), wide(scale), wide(residual));
        for (int tile = 2; tile <= 4; tile += 2) {
            const td_attr *attrs =
                attrs_of(&conv, TD_ATTRS(TD_INT("tile", tile), TD_INT("channels", conv.outputs),
                                         ACTIVATION(row)));
            EACH_ISA {
                td_tensor *original = row % 2 ? packed(filter) : filter;
                td_tensor *transformed =
                    RUN("WinogradFilter", TD_ATTRS(TD_INT("tile", tile)), original);
                expect_close(RUN("WinogradConvolve", attrs, x, transformed, shift, scale, residual,
                                 original),
                             expected, row);
            }
        }
    }
}

Test(conv, winograd_filter_gradient_matches_the_formula) {
    for (size_t row = 0; row < TD_COUNT_OF(THREE_BY_THREE); row++) {
        td_conv conv = conv_of(&THREE_BY_THREE[row]);
        td_tensor *x = input_of(&conv), *y = output_of(&conv);
        td_tensor *expected =
            RUN("ConvolveFilterGradient", attrs_of(&conv, NULL), wide(x), wide(y));
        for (int tile = 2; tile <= 4; tile += 2) {
            const td_attr *attrs = attrs_of(&conv, TD_ATTRS(TD_INT("tile", tile)));
            EACH_ISA {
                expect_close(RUN("WinogradFilterGradient", attrs, x, y), expected, row);
            }
        }
    }
}

static const sizes POOLS[] = {
    {2, 1, 45, 45, {{30, 2, 2, 1, 0, 0}, {29, 3, 3, 1, 1, 0}}},
    {3, 1, 32, 32, {{8, 2, 2, 1, 0, 0}, {9, 2, 2, 1, 0, 0}}},
    {2, 1, 83, 83, {{41, 3, 2, 1, 1, 1}, {40, 3, 2, 1, 1, 1}}},
    {1, 1, 3, 3, {{30000, 4, 3, 2, 9, 2}}},
    {2, 1, 7, 7, {{4, 2, 1, 1, 0, 1}, {5, 3, 2, 1, 1, 1}, {6, 2, 3, 2, 1, 0}}},
    {1, 1, 1, 1, {{70, 30, 1, 1, 0, 0}, {60, 30, 1, 1, 0, 0}}},
};

static double dot(const td_tensor *a, const td_tensor *b) {
    double sum = 0;
    for (int64_t i = 0; i < td_tensor_count(a); i++)
        sum += isinf(td_tensor_double(a, i)) ? 0 : td_tensor_double(a, i) * td_tensor_double(b, i);
    return sum;
}

static void check_pool(const char *op, const char *gradient_op, const td_attr *others, size_t row) {
    td_conv conv = conv_of(&POOLS[row]);
    td_tensor *x = input_of(&conv), *given = output_of(&conv), *operands[] = {given, x};
    const td_attr *attrs = attrs_of(&conv, others);
    size_t count = others ? 1 : 2;
    td_tensor *y = RUN(op, attrs, wide(x));
    td_tensor *gradient = run(gradient_op, attrs, (td_tensor *[]){wide(given), wide(x)}, count);
    /* The tuned and the reference kernel cut their work the same way, so both could miss a window
     * or visit it twice and still agree. This identity would then fail. */
    cr_assert_float_eq(dot(y, given), dot(x, gradient), 1e-6, "row %zu", row);
    EACH_ISA {
        expect_close(RUN(op, attrs, x), y, row);
        expect_close(run(gradient_op, attrs, operands, count), gradient, row);
    }
}

Test(conv, max_pool_and_its_gradient_match_the_formula) {
    for (size_t row = 0; row < TD_COUNT_OF(POOLS); row++)
        check_pool("WindowMax", "WindowMaxGradient", NULL, row);
}

typedef struct {
    const td_attr *attrs;
    td_tensor *x, *given;
    td_value *results[2];
} winners_graph;

static void build_winners(td_builder *b, void *context) {
    winners_graph *g = context;
    td_emit_many(b, "WindowWinners", g->attrs, TD_VALUES(td_constant(b, g->x)), g->results, 2);
    g->results[1] =
        TD_OP_WITH(b, "WindowWinnersGradient", g->attrs, td_constant(b, g->given), g->results[1]);
}

Test(conv, a_pool_that_notes_its_winners_gives_the_same_gradient) {
    for (size_t row = 0; row < TD_COUNT_OF(POOLS); row++) {
        td_conv conv = conv_of(&POOLS[row]);
        winners_graph g = {attrs_of(&conv, NULL), input_of(&conv), output_of(&conv)};
        td_tensor *y = RUN("WindowMax", g.attrs, wide(g.x));
        td_tensor *gradient = RUN("WindowMaxGradient", g.attrs, wide(g.given), wide(g.x));
        EACH_ISA {
            td_builder own;
            td_tensor *results[2];
            td_builder_init(&own, &job);
            SUCCEED(td_build(&own, build_winners, &g));
            SUCCEED(td_evaluate(&own, g.results, 2, false, results));
            td_builder_clear(&own);
            expect_close(results[0], y, row);
            expect_close(results[1], gradient, row);
            td_tensors_release(results, 2);
        }
    }
}

Test(conv, average_pool_and_its_gradient_match_the_formula) {
    for (size_t row = 0; row < TD_COUNT_OF(POOLS); row++)
        check_pool("WindowMean", "WindowMeanGradient",
                   TD_ATTRS(TD_INT("divisor", (int64_t)row % 3)), row);
}
