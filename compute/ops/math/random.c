/* Random ops. Each is expanded over RandomDraw, whose uniform numbers are a plain function of a
 * key. A `seed` attribute starts a stream: the key then depends only on that and on how many runs
 * came before. */
#include "compute/ops/math/reduce.h"

#include <string.h>

static td_status shape_from_attrs(td_call *call) {
    td_dtype dtype;
    TD_TRY(td_attr_dtype(call->attrs, "dtype", TD_FLOATS, &dtype, call->error));
    td_ints sizes = td_attr_ints(call->attrs, "shape");
    td_shape shape = {0};
    for (size_t i = 0; i < sizes.count; i++)
        TD_TRY(td_shape_append(&shape, sizes.items[i], call->error));
    TD_TRY(td_shape_check(&shape, call->error));
    td_set_output(call, 0, dtype, &shape);
    return TD_OK;
}

#define MAX_DRAWS 2 /* of one node in one run */

/* The key for a node with a seed: (seed, draws so far). An eager op is a new node each time, so it
 * always starts its stream afresh. */
static td_value *seeded_key(td_builder *b, int64_t seed, int draw_number) {
    td_value *first = TD_INT_LIST(b, seed, draw_number);
    if (!b->random || (b->origin && b->origin->standalone))
        return first;
    td_value *draws_so_far = TD_OP(b, "Mul", b->random, TD_INT_LIST(b, 0, MAX_DRAWS));
    return TD_OP(b, "Add", first, draws_so_far);
}

/* A node that draws more than once numbers its draws. */
static td_value *key_of(td_builder *b, const td_node *node, int draw_number) {
    const td_attr *seed = td_attr_get(node->attrs, "seed");
    if (!seed)
        return td_random_key(b);
    int64_t bits = seed->integer;
    if (seed->type == TD_ATTR_FLOAT) { /* as ONNX stores it */
        float narrow = (float)seed->real;
        uint32_t word;
        memcpy(&word, &narrow, sizeof word);
        bits = word;
    }
    return seeded_key(b, bits, draw_number);
}

/* Uniform in [0, 1): float64 if the result is to be, else float32. */
static td_value *draw(td_builder *b, td_value *key, td_dtype result, const td_shape *shape) {
    int dtype = td_dtype_to_onnx(result == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32);
    return TD_OP_WITH(b, "RandomDraw",
                      TD_ATTRS(TD_INTS("shape", shape->sizes, shape->rank), TD_INT("dtype", dtype)),
                      key);
}

/* That of the `dtype` attribute, or else of the input. */
static td_dtype result_dtype(td_builder *b, const td_node *node, td_set allowed) {
    td_dtype dtype;
    if (td_attr_get(node->attrs, "dtype")) {
        td_build_check(b, td_attr_dtype(node->attrs, "dtype", allowed, &dtype, b->error));
        return dtype;
    }
    dtype = node->inputs[0]->dtype;
    if (!td_dtype_in(dtype, allowed))
        td_build_fail(b, TD_INVALID_TYPE, "an input of %s needs a float `dtype`",
                      td_dtype_name(dtype));
    return dtype;
}

static td_shape result_shape(td_builder *b, const td_node *node) {
    return node->input_count > 0 ? node->inputs[0]->shape
                                 : td_shape_from(b, td_attr_ints(node->attrs, "shape"));
}

static void expand_uniform(td_builder *b, const td_node *node, td_value **outputs) {
    td_dtype dtype = result_dtype(b, node, TD_FLOATS);
    td_shape shape = result_shape(b, node);
    double low = td_attr_float(node->attrs, "low"), high = td_attr_float(node->attrs, "high");
    td_value *unit = draw(b, key_of(b, node, 0), dtype, &shape);
    outputs[0] = td_cast(b, td_plus(b, td_times(b, unit, high - low), low), dtype);
}

/* The Box-Muller transform. */
static void expand_normal(td_builder *b, const td_node *node, td_value **outputs) {
    td_dtype dtype = result_dtype(b, node, TD_FLOATS);
    td_shape shape = result_shape(b, node);
    td_value *first = draw(b, key_of(b, node, 0), dtype, &shape);
    td_value *second = draw(b, key_of(b, node, 1), dtype, &shape);
    td_value *above_zero = TD_OP(b, "Sub", td_number(b, first, 1), first);
    td_value *radius = TD_OP(b, "Sqrt", td_times(b, TD_OP(b, "Log", above_zero), -2));
    td_value *unit = TD_OP(b, "Mul", radius, TD_OP(b, "Cos", td_times(b, second, 2 * M_PI)));
    td_value *spread = td_times(b, unit, td_attr_float(node->attrs, "scale"));
    outputs[0] = td_cast(b, td_plus(b, spread, td_attr_float(node->attrs, "mean")), dtype);
}

static void expand_bernoulli(td_builder *b, const td_node *node, td_value **outputs) {
    td_dtype dtype = result_dtype(b, node, TD_ALL_DTYPES);
    td_value *chance = td_widen_half(b, node->inputs[0]);
    td_value *unit = draw(b, key_of(b, node, 0), chance->dtype, &chance->shape);
    outputs[0] = td_cast(b, TD_OP(b, "Less", unit, chance), dtype);
}

static void expand_multinomial(td_builder *b, const td_node *node, td_value **outputs) {
    td_dtype dtype = result_dtype(b, node, TD_INDICES);
    td_value *logits = node->inputs[0];
    if (logits->shape.rank != 2 || logits->shape.sizes[1] == 0)
        TD_BUILD_REFUSE_SIZES(b, TD_SIZES(td_shape_sum(&logits->shape)),
                              "the input must be [batch, classes] with at least one class, not %s",
                              td_shape_text(&logits->shape).text);
    td_value *chances = TD_OP(b, "Softmax", td_cast(b, logits, TD_FLOAT64));
    td_value *totals = td_accumulate_along(b, TD_REDUCE_SUM, chances, 1, false, false);
    td_shape shape = TD_SHAPE(logits->shape.sizes[0], td_attr_int(node->attrs, "sample_size"));
    td_value *unit = draw(b, key_of(b, node, 0), TD_FLOAT64, &shape);
    outputs[0] = td_cast(b, TD_OP(b, "Quantile", totals, unit), dtype);
}

static td_status shape_of_quantile(td_call *call) {
    td_set_output(call, 0, TD_INT64, &td_input(call, 1)->shape);
    return TD_OK;
}

static void expand_dropout(td_builder *b, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    td_value *ratio = td_scalar_input(b, node, 1), *training = td_scalar_input(b, node, 2);
    ratio = ratio ? td_cast(b, TD_OP(b, "StopGradient", ratio), TD_FLOAT64)
                  : td_scalar(b, TD_FLOAT64, 0.5);
    double known;
    if (!training)
        training = td_scalar(b, TD_BOOL, (double)td_attr_int(node->attrs, "training_mode"));
    if (td_is_scalar(training, &known) && known == 0)
        ratio = td_number(b, ratio, 0);
    else
        ratio = td_masked(b, training, ratio);
    bool is_known = td_is_scalar(ratio, &known);
    if (is_known && !(known >= 0 && known < 1))
        TD_BUILD_REFUSE(b, "`ratio` must be in [0, 1), not %g", known);
    if (is_known && known == 0) {
        outputs[0] = x;
        if (node->output_count > 1 && node->outputs[1])
            outputs[1] = td_filled(b, TD_BOOL, x->shape, 1);
        return;
    }
    td_value *unit = draw(b, key_of(b, node, 0), TD_FLOAT32, &x->shape);
    td_value *scale = TD_OP(b, "Reciprocal", TD_OP(b, "Sub", td_number(b, ratio, 1), ratio));
    outputs[1] = TD_OP(b, "GreaterOrEqual", unit, td_cast(b, ratio, TD_FLOAT32));
    outputs[0] = td_masked(b, outputs[1], TD_OP(b, "Mul", x, td_cast(b, scale, x->dtype)));
}

// clang-format off
#define SEED {TD_OPTIONAL_ATTR("seed", TD_ATTR_FLOAT)}
#define ANY_DTYPE {TD_OPTIONAL_ATTR("dtype", TD_ATTR_INT)}
#define TYPE {TD_REQUIRED_ATTR("shape", TD_ATTR_INTS)}, {TD_INT("dtype", 1)}
#define UNIFORM {TD_FLOAT("low", 0)}, {TD_FLOAT("high", 1)}, SEED
#define NORMAL {TD_FLOAT("mean", 0)}, {TD_FLOAT("scale", 1)}, SEED
// clang-format on
#define RANDOM(expansion)                                                                          \
    .expand = (expansion), .flags = TD_OP_RANDOM, .replicas = TD_DIFFERS_BY_REPLICA
#define FROM(dtypes, flags)                                                                        \
    .inputs = {{"input", dtypes, TD_NO_GRADIENT | (flags)}}, .outputs = {{"output"}}

static const td_op ops[] = {
    {"RandomDraw", .inputs = {{"key", TD_ONLY(TD_INT64)}}, .outputs = {{"output"}}, .attrs = {TYPE},
     .flags = TD_OP_INTERNAL, .shape = shape_from_attrs},
    /* For each fraction, where its row's running totals first exceed that share of their last. */
    {"Quantile", .inputs = {{"totals", TD_ONLY(TD_FLOAT64)}, {"fractions", TD_ONLY(TD_FLOAT64)}},
     .outputs = {{"positions"}}, .flags = TD_OP_INTERNAL, .shape = shape_of_quantile},

    {"RandomUniform", .outputs = {{"output"}}, .attrs = {TYPE, UNIFORM}, .shape = shape_from_attrs,
     RANDOM(expand_uniform)},
    {"RandomNormal", .outputs = {{"output"}}, .attrs = {TYPE, NORMAL}, .shape = shape_from_attrs,
     RANDOM(expand_normal)},
    {"RandomUniformLike", FROM(TD_ALL_DTYPES, TD_SHAPE_ONLY), .attrs = {ANY_DTYPE, UNIFORM},
     RANDOM(expand_uniform)},
    {"RandomNormalLike", FROM(TD_ALL_DTYPES, TD_SHAPE_ONLY), .attrs = {ANY_DTYPE, NORMAL},
     RANDOM(expand_normal)},
    {"Bernoulli", FROM(TD_FLOATS, 0), .attrs = {ANY_DTYPE, SEED}, RANDOM(expand_bernoulli)},
    {"Multinomial", FROM(TD_FLOATS, 0),
     .attrs = {{TD_INT("dtype", 6)}, {TD_INT("sample_size", 1), .range = TD_POSITIVE}, SEED},
     RANDOM(expand_multinomial)},
    {"Dropout",
     .inputs = {{"data", TD_FLOATS, TD_KEEPS_ROWS},
                {"ratio", TD_FLOATS, TD_OPTIONAL | TD_NO_GRADIENT},
                {"training_mode", TD_ONLY(TD_BOOL), TD_OPTIONAL}},
     .outputs = {{"output"}, {"mask", 0, TD_OPTIONAL}},
     .attrs = {{TD_OPTIONAL_ATTR("seed", TD_ATTR_INT)},
               {TD_INT("training_mode", 0), .range = TD_FLAG},
               {TD_INT("trains", 0), .range = TD_FLAG}},
     RANDOM(expand_dropout)},
};
TD_REGISTER_OPS(ops);
