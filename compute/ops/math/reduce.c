/* The Reduce family, ArgMax and ArgMin. All expand into the one internal op `Reduce`, which takes
 * one range of adjacent axes. Other sets of axes take several of those. ReduceL2 and the like add
 * element-wise ops around it, and ArgMax reduces the positions at which the maximum is found. */
#include "compute/ops/math/reduce.h"

#include <string.h>

static const char *const kind_names[] = {
    [TD_REDUCE_SUM] = "sum",         [TD_REDUCE_MEAN] = "mean",
    [TD_REDUCE_MAX] = "max",         [TD_REDUCE_MIN] = "min",
    [TD_REDUCE_PRODUCT] = "product", [TD_REDUCE_LOG_SUM_EXP] = "log_sum_exp",
};

const char *td_reduction_name(td_reduction kind) {
    return kind_names[kind];
}

td_reduction td_reduction_of(const td_attr *attrs) {
    const char *name = td_attr_string(attrs, "kind");
    td_reduction kind = 0;
    while (kind < TD_REDUCE_LOG_SUM_EXP && strcmp(name, kind_names[kind]) != 0)
        kind++;
    return kind;
}

td_value *td_reduce(td_builder *builder, td_reduction kind, td_value *x, int first, int end) {
    if (td_shape_product(&x->shape, first, end) == 1)
        return x;
    return TD_OP_WITH(
        builder, "Reduce",
        TD_ATTRS(TD_STRING("kind", kind_names[kind]), TD_INT("first", first), TD_INT("end", end)),
        x);
}

/* From the last axis back, each run of the set is one Reduce. An axis of size 1 joins two runs. */
td_value *td_reduce_axes(td_builder *builder, td_reduction kind, td_value *x, td_set axes) {
    for (int end = x->shape.rank; end > 0; end--) {
        if (!(axes & TD_ONLY(end - 1)))
            continue;
        int first = end - 1;
        for (int axis = first - 1; axis >= 0; axis--) {
            if (axes & TD_ONLY(axis))
                first = axis;
            else if (x->shape.sizes[axis] != 1)
                break;
        }
        x = td_reduce(builder, kind, x, first, end);
        end = first + 1;
    }
    return x;
}

td_value *td_widen(td_builder *builder, td_value *x) {
    if (td_dtype_in(x->dtype, TD_FLOATS | TD_ONLY(TD_UINT64)))
        return td_widen_half(builder, x);
    return td_cast(builder, x, TD_INT64);
}

static td_status shape_of_reduce(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    td_shape shape = x->shape;
    for (int64_t axis = td_attr_int(call->attrs, "first"); axis < td_attr_int(call->attrs, "end");
         axis++)
        shape.sizes[axis] = 1;
    td_set_output(call, 0, x->dtype, &shape);
    return TD_OK;
}

/* The product of all the others in each line, which is right even where an element is 0. */
static td_value *other_factors(td_builder *b, td_value *x, td_lines lines) {
    td_value *flat = td_reshape(b, x, TD_SHAPE(lines.outer, lines.length, lines.inner));
    td_value *before = td_accumulate_along(b, TD_REDUCE_PRODUCT, flat, 1, true, false);
    td_value *after = td_accumulate_along(b, TD_REDUCE_PRODUCT, flat, 1, true, true);
    return td_reshape(b, TD_OP(b, "Mul", before, after), x->shape);
}

static void reduce_gradient(td_builder *b, const td_node *node, td_value *const *dy,
                            td_value **dx) {
    td_value *x = node->inputs[0];
    int first = (int)td_attr_int(node->attrs, "first"), end = (int)td_attr_int(node->attrs, "end");
    td_lines lines = td_lines_of(&x->shape, first, end);
    td_reduction kind = td_reduction_of(node->attrs);
    if (kind == TD_REDUCE_SUM || kind == TD_REDUCE_MEAN) {
        double share = kind == TD_REDUCE_SUM ? 1 : 1 / (double)lines.length;
        dx[0] = td_broadcast_to(b, td_times(b, dy[0], share), x->shape);
    } else if (kind == TD_REDUCE_PRODUCT) {
        dx[0] = TD_OP(b, "Mul", dy[0], other_factors(b, x, lines));
    } else if (td_attr_int(node->attrs, "first_wins")) {
        td_value *flat = td_reshape(b, x, TD_SHAPE(lines.outer, lines.length, lines.inner));
        td_value *chosen = TD_OP(b, "Equal", td_positions(b, flat, 1, TD_INT64),
                                 td_position_of(b, kind, flat, 1, false));
        dx[0] = td_masked(b, td_reshape(b, chosen, x->shape), dy[0]);
    } else { /* elements that tie share it */
        td_value *chosen = TD_OP(b, "Equal", x, node->outputs[0]);
        td_value *ties = td_reduce(b, TD_REDUCE_SUM, td_cast(b, chosen, x->dtype), first, end);
        dx[0] = td_masked(b, chosen, TD_OP(b, "Div", dy[0], ties));
    }
}

/* A public reduction of a widened value, keeping its axes. */
typedef struct {
    td_value *(*emit)(td_builder *b, td_value *x, td_set axes);
    td_reduction kind; /* if there is nothing more to emit than this */
} reduction_details;

static td_value *sum_of(td_builder *b, td_value *x, td_set axes) {
    return td_reduce_axes(b, TD_REDUCE_SUM, x, axes);
}

static td_value *as_float(td_builder *b, td_value *x) {
    return td_dtype_in(x->dtype, TD_FLOATS) ? x : td_cast(b, x, TD_FLOAT64);
}

static int64_t count_along(const td_shape *shape, td_set axes) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= axes & TD_ONLY(axis) ? shape->sizes[axis] : 1;
    return count;
}

static td_value *mean_of(td_builder *b, td_value *x, td_set axes) {
    if (td_dtype_in(x->dtype, TD_FLOATS))
        return td_reduce_axes(b, TD_REDUCE_MEAN, x, axes);
    return TD_OP(b, "Div", sum_of(b, x, axes),
                 td_number(b, x, (double)count_along(&x->shape, axes)));
}

static td_value *l1_of(td_builder *b, td_value *x, td_set axes) {
    return sum_of(b, TD_OP(b, "Abs", x), axes);
}

static td_value *sum_square_of(td_builder *b, td_value *x, td_set axes) {
    return sum_of(b, TD_OP(b, "Mul", x, x), axes);
}

/* The square root's derivative at 0 is infinite. The Where makes the norm's gradient 0 there. */
static td_value *l2_of(td_builder *b, td_value *x, td_set axes) {
    td_value *sum = sum_square_of(b, as_float(b, x), axes), *zero = td_number(b, sum, 0);
    return TD_OP(b, "Sqrt", TD_OP(b, "Where", TD_OP(b, "Equal", sum, zero), zero, sum));
}

static td_value *log_sum_of(td_builder *b, td_value *x, td_set axes) {
    return TD_OP(b, "Log", sum_of(b, x, axes));
}

static td_value *log_sum_exp_of(td_builder *b, td_value *x, td_set axes) {
    td_value *top = TD_OP(b, "StopGradient", td_reduce_axes(b, TD_REDUCE_MAX, x, axes));
    top = TD_OP(b, "Where", TD_OP(b, "IsInf", top), td_number(b, x, 0), top);
    return TD_OP(b, "Add", log_sum_of(b, TD_OP(b, "Exp", TD_OP(b, "Sub", x, top)), axes), top);
}

/* Reducing no integers gives a limit of the widened dtype. This makes it the limit of `dtype`. */
static td_value *clamp_to_dtype(td_builder *b, td_value *limit, td_dtype dtype) {
    int bits = dtype == TD_BOOL ? 1 : (int)td_dtype_size(dtype) * 8;
    if (td_dtype_in(dtype, TD_FLOATS) || bits == 64)
        return limit;
    double low = td_dtype_in(dtype, TD_SIGNED) ? -ldexp(1, bits - 1) : 0;
    return TD_OP(b, "Clip", limit, td_number(b, limit, low),
                 td_number(b, limit, low + ldexp(1, bits) - 1));
}

static td_value *drop_axes(td_builder *b, const td_node *node, td_value *y, td_set axes) {
    if (td_attr_int(node->attrs, "keepdims"))
        return y;
    td_shape shape = {0};
    for (int axis = 0; axis < y->shape.rank; axis++)
        if (!(axes & TD_ONLY(axis)))
            shape.sizes[shape.rank++] = y->shape.sizes[axis];
    return td_reshape(b, y, shape);
}

static td_set axes_of(td_builder *b, const td_node *node) {
    const td_value *x = node->inputs[0];
    td_ints axes = td_sizing_ints(b, node, 1);
    if (axes.count > 0) /* A scalar counts as a list of one element. */
        return td_build_axis_set(b, axes, TD_MAX(x->shape.rank, 1));
    return td_attr_int(node->attrs, "noop_with_empty_axes") ? 0 : TD_ONLY(x->shape.rank) - 1;
}

/* Along one axis, as PyTorch's max and min do: the first of the elements that tie is the result. */
static td_value *first_extreme(td_builder *b, td_reduction kind, td_value *x, td_set axes) {
    if (__builtin_popcountll(axes) != 1 || count_along(&x->shape, axes) <= 1)
        return td_reduce_axes(b, kind, x, axes);
    int axis = __builtin_ctzll(axes);
    return TD_OP_WITH(b, "Reduce",
                      TD_ATTRS(TD_STRING("kind", kind_names[kind]), TD_INT("first", axis),
                               TD_INT("end", axis + 1), TD_INT("first_wins", 1)),
                      x);
}

static void expand_reduction(td_builder *b, const td_node *node, td_value **outputs) {
    const reduction_details *details = node->op->details;
    td_dtype dtype = node->inputs[0]->dtype;
    td_set axes = axes_of(b, node);
    td_value *x = td_widen(b, node->inputs[0]);
    td_value *y;
    if (td_attr_int_or(node->attrs, "first_wins", 0))
        y = first_extreme(b, details->kind, x, axes);
    else
        y = details->emit ? details->emit(b, x, axes) : td_reduce_axes(b, details->kind, x, axes);
    if (!details->emit && count_along(&x->shape, axes) == 0)
        y = clamp_to_dtype(b, y, dtype);
    outputs[0] = drop_axes(b, node, td_cast(b, y, dtype), axes);
}

td_value *td_positions(td_builder *builder, const td_value *x, int axis, td_dtype dtype) {
    td_shape shape = {.rank = x->shape.rank - axis, .sizes = {x->shape.sizes[axis]}};
    for (int later = 1; later < shape.rank; later++)
        shape.sizes[later] = 1;
    td_value *range = td_arange(builder, shape.sizes[0]);
    return td_reshape(builder, td_cast(builder, range, dtype), shape);
}

td_value *td_position_of(td_builder *builder, td_reduction kind, td_value *x, int axis, bool last) {
    int64_t length = x->shape.sizes[axis];
    x = td_widen(builder, x);
    td_value *found = TD_OP(builder, "Equal", x, td_reduce(builder, kind, x, axis, axis + 1));
    if (td_dtype_in(x->dtype, TD_FLOATS))
        found = TD_OP(builder, "Or", found, TD_OP(builder, "IsNaN", x));
    /* Positions that a float32 holds exactly keep all of this in the vector kernels. */
    td_value *positions = td_positions(builder, x, axis, length <= 1 << 24 ? TD_FLOAT32 : TD_INT64);
    td_value *elsewhere = td_number(builder, positions, last ? 0 : (double)length);
    td_value *candidates = TD_OP(builder, "Where", found, positions, elsewhere);
    td_reduction pick = last ? TD_REDUCE_MAX : TD_REDUCE_MIN;
    return td_cast(builder, td_reduce(builder, pick, candidates, axis, axis + 1), TD_INT64);
}

static void expand_position(td_builder *b, const td_node *node, td_value **outputs) {
    const reduction_details *details = node->op->details;
    td_value *x = node->inputs[0];
    int axis = td_build_axis(b, td_attr_int(node->attrs, "axis"), TD_MAX(x->shape.rank, 1));
    if (x->shape.rank == 0) {
        outputs[0] = td_scalar(b, TD_INT64, 0);
        return;
    }
    if (x->shape.sizes[axis] == 0)
        TD_BUILD_REFUSE(b, "axis %d has size 0, so no element to choose", axis);
    bool last = td_attr_int(node->attrs, "select_last_index");
    outputs[0] = drop_axes(b, node, td_position_of(b, details->kind, x, axis, last), TD_ONLY(axis));
}

#define REDUCTION_OPERANDS(dtypes)                                                                 \
    .inputs = {{"data", dtypes}, {"axes", TD_ONLY(TD_INT64), TD_OPTIONAL | TD_SIZING}},            \
    .outputs = {{"reduced"}}
#define FLAG(name, value)                                                                          \
    { TD_INT(name, value), .range = TD_FLAG }
#define REDUCTION(dtypes, ...)                                                                     \
    REDUCTION_OPERANDS(dtypes), .attrs = {FLAG("keepdims", 1), FLAG("noop_with_empty_axes", 0)},   \
                                .expand = expand_reduction,                                        \
                                .details = &(const reduction_details) {                            \
        __VA_ARGS__                                                                                \
    }
#define EXTREME(extreme)                                                                           \
    REDUCTION_OPERANDS(TD_ALL_DTYPES),                                                             \
        .attrs = {FLAG("keepdims", 1), FLAG("noop_with_empty_axes", 0), FLAG("first_wins", 0)},    \
        .expand = expand_reduction, .details = &(const reduction_details) {                        \
        .kind = (extreme)                                                                          \
    }
#define POSITION(extreme)                                                                          \
    .inputs = {{"data", TD_NUMBERS, TD_NO_GRADIENT}}, .outputs = {{"reduced"}},                    \
    .attrs = {{TD_INT("axis", 0)},                                                                 \
              {TD_INT("keepdims", 1), .range = TD_FLAG},                                           \
              {TD_INT("select_last_index", 0), .range = TD_FLAG}},                                 \
    .expand = expand_position, .details = &(const reduction_details) {                             \
        .kind = (extreme)                                                                          \
    }

static const td_op ops[] = {
    {"Reduce", .inputs = {{"data", TD_FLOATS | TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64)}},
     .outputs = {{"reduced"}},
     .attrs = {{TD_STRING("kind", "sum"), .choices = "sum|mean|max|min|product"},
               {TD_REQUIRED_ATTR("first", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("end", TD_ATTR_INT)},
               FLAG("first_wins", 0)},
     .flags = TD_OP_INTERNAL, .shape = shape_of_reduce, .gradient = reduce_gradient},
    {"ReduceSum", REDUCTION(TD_NUMBERS, .kind = TD_REDUCE_SUM)},
    {"ReduceProd", REDUCTION(TD_NUMBERS, .kind = TD_REDUCE_PRODUCT)},
    {"ReduceMax", EXTREME(TD_REDUCE_MAX)},
    {"ReduceMin", EXTREME(TD_REDUCE_MIN)},
    {"ReduceMean", REDUCTION(TD_NUMBERS, mean_of)},
    {"ReduceL1", REDUCTION(TD_NUMBERS, l1_of)},
    {"ReduceL2", REDUCTION(TD_NUMBERS, l2_of)},
    {"ReduceSumSquare", REDUCTION(TD_NUMBERS, sum_square_of)},
    {"ReduceLogSum", REDUCTION(TD_FLOATS, log_sum_of)},
    {"ReduceLogSumExp", REDUCTION(TD_FLOATS, log_sum_exp_of)},
    {"ArgMax", POSITION(TD_REDUCE_MAX)},
    {"ArgMin", POSITION(TD_REDUCE_MIN)},
};
TD_REGISTER_OPS(ops);
