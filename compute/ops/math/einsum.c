/* Einsum, which expands into transposes, sums and matrix products.
 *
 * The equation is parsed into a term for each input and one for the output: a list of labels, one
 * for each axis. Operands are then multiplied two at a time, the cheapest pair first. For a pair, a
 * label that both have is a batch axis if it is still needed afterwards, and otherwise is summed
 * over; the others are rows or columns. Grouping the axes that way makes the pair one MatMul. */
#include "compute/ops/common/expansion.h"
#include "compute/ops/shape/strided.h"

#include <string.h>

#define MAX_OPERANDS 64

/* A label is a number below 64: first the axes that an ellipsis can stand for, aligned to the
 * right, and then the letters in ASCII order. That is also their order in an implied output. */
enum { FIRST_LETTER = TD_MAX_RANK, LABELS = FIRST_LETTER + 52 };
typedef uint64_t label_set;
#define ONLY(label) ((label_set)1 << (label))
#define ELLIPSIS_LABELS (ONLY(FIRST_LETTER) - 1)

typedef struct {
    int count, labels[TD_MAX_RANK];
} term;

/* Its axes have distinct labels, and none has size 1, so that broadcasting needs no more care. */
typedef struct {
    td_value *value;
    term axes;
} operand;

typedef struct {
    td_builder *builder;
    int64_t sizes[LABELS];
    label_set used, repeated;
} equation;

static label_set set_of(const term *axes) {
    label_set set = 0;
    for (int i = 0; i < axes->count; i++)
        set |= ONLY(axes->labels[i]);
    return set;
}

static int axis_of(const term *axes, int label) {
    for (int i = 0; i < axes->count; i++)
        if (axes->labels[i] == label)
            return i;
    return -1;
}

static void append(equation *e, term *axes, int label) {
    if (axes->count == TD_MAX_RANK)
        td_build_fail(e->builder, TD_UNSUPPORTED, "the equation needs more than %d axes at once",
                      TD_MAX_RANK);
    axes->labels[axes->count++] = label;
}

/* Appends those of `from` that are in `set`. */
static void append_some(equation *e, term *axes, const term *from, label_set set) {
    for (int i = 0; i < from->count; i++)
        if (set & ONLY(from->labels[i]))
            append(e, axes, from->labels[i]);
}

static td_shape shape_of(const equation *e, const term *axes) {
    td_shape shape = {axes->count};
    for (int i = 0; i < axes->count; i++)
        shape.sizes[i] = e->sizes[axes->labels[i]];
    return td_checked_shape(e->builder, shape);
}

static double size_of(const equation *e, label_set set) {
    double size = 1;
    for (; set; set &= set - 1)
        size *= (double)e->sizes[__builtin_ctzll(set)];
    return size;
}

/* Reads `length` characters, in which an ellipsis stands for `ellipsis_rank` axes. */
static term parse_term(equation *e, const char *text, size_t length, int ellipsis_rank) {
    term axes = {0};
    bool had_ellipsis = false;
    for (size_t i = 0; i < length; i++) {
        if (text[i] >= 'A' && text[i] <= 'Z') {
            append(e, &axes, FIRST_LETTER + text[i] - 'A');
        } else if (text[i] >= 'a' && text[i] <= 'z') {
            append(e, &axes, FIRST_LETTER + 26 + text[i] - 'a');
        } else if (!had_ellipsis && !strncmp(text + i, "...", 3)) {
            for (int label = FIRST_LETTER - ellipsis_rank; label < FIRST_LETTER; label++)
                append(e, &axes, label);
            had_ellipsis = true;
            i += 2;
        } else {
            TD_REQUIRE(e->builder, text[i] == ' ',
                       "the term '%.*s' may hold only letters and one ellipsis",
                       (int)TD_MIN(length, 100), text);
        }
    }
    return axes;
}

static term parse_input(equation *e, const char *text, size_t length, const td_shape *shape) {
    int letters = parse_term(e, text, length, 0).count;
    term axes = parse_term(e, text, length, TD_MAX(0, shape->rank - letters));
    TD_REQUIRE(e->builder, axes.count == shape->rank,
               "the term '%.*s' names %d axes, but its input has rank %d", (int)TD_MIN(length, 100),
               text, axes.count, shape->rank);
    for (int i = 0; i < axes.count; i++) {
        int label = axes.labels[i];
        int64_t size = shape->sizes[i], *known = &e->sizes[label];
        bool is_new = !(e->used & ONLY(label)), on_diagonal = axis_of(&axes, label) < i;
        int64_t other = on_diagonal ? shape->sizes[axis_of(&axes, label)] : *known;
        TD_REQUIRE_SIZES(
            e->builder, is_new || size == other || (!on_diagonal && (size == 1 || other == 1)),
            TD_SIZES(other, size), "sizes %" PRId64 " and %" PRId64 " share a label", other, size);
        if (is_new || size != 1)
            *known = size;
        e->repeated |= e->used & ONLY(label);
        e->used |= ONLY(label);
    }
    return axes;
}

/* `text` is what follows the arrow, or NULL. */
static term parse_output(equation *e, const char *text) {
    term axes = {0};
    if (!text) {
        for (int label = 0; label < LABELS; label++)
            if (ONLY(label) & e->used & (ELLIPSIS_LABELS | ~e->repeated))
                append(e, &axes, label);
        return axes;
    }
    axes = parse_term(e, text, strlen(text), __builtin_popcountll(e->used & ELLIPSIS_LABELS));
    TD_REQUIRE(e->builder, __builtin_popcountll(set_of(&axes)) == axes.count,
               "the output repeats a label");
    TD_REQUIRE(e->builder, !(set_of(&axes) & ~e->used), "the output has a label that no input has");
    return axes;
}

/* Drops the axes of size 1, and takes the diagonal of those that share a label. */
static operand make_operand(equation *e, td_value *x, const term *axes) {
    operand result = {0};
    td_walk whole = td_walk_whole(&x->shape), walk = {0};
    bool has_diagonal = false;
    for (int i = 0; i < axes->count; i++) {
        if (x->shape.sizes[i] == 1)
            continue;
        if (axis_of(&result.axes, axes->labels[i]) < 0)
            append(e, &result.axes, axes->labels[i]);
        else
            has_diagonal = true;
        walk.strides[axis_of(&result.axes, axes->labels[i])] += whole.strides[i];
    }
    td_shape shape = shape_of(e, &result.axes);
    result.value = has_diagonal ? td_strided_read(e->builder, x, shape, walk)
                                : td_reshape(e->builder, x, shape);
    return result;
}

static operand sum_all_but(equation *e, operand x, label_set kept) {
    int64_t axes[TD_MAX_RANK];
    size_t count = 0;
    for (int i = 0; i < x.axes.count; i++)
        if (!(kept & ONLY(x.axes.labels[i])))
            axes[count++] = i;
    if (count == 0)
        return x;
    operand sum = {TD_OP_WITH(e->builder, "ReduceSum", TD_ATTRS(TD_INT("keepdims", 0)), x.value,
                              td_int_list(e->builder, axes, count))};
    append_some(e, &sum.axes, &x.axes, kept);
    return sum;
}

/* Puts the axes of `x` in the order of `order`, and then gives it another shape. */
static td_value *arrange(equation *e, const operand *x, const term *order, td_shape shape) {
    int64_t permutation[TD_MAX_RANK];
    for (int i = 0, count = 0; i < order->count; i++)
        if (axis_of(&x->axes, order->labels[i]) >= 0)
            permutation[count++] = axis_of(&x->axes, order->labels[i]);
    return td_reshape(e->builder, td_transpose(e->builder, x->value, permutation), shape);
}

/* `x` as a batch of matrices. Within a group, axes take their order in the given term. */
static td_value *as_matrices(equation *e, const operand *x, const term *orders[3],
                             const label_set groups[3]) {
    term order = {0};
    td_shape shape = {3};
    for (int i = 0; i < 3; i++) {
        append_some(e, &order, orders[i], groups[i]);
        shape.sizes[i] = (int64_t)size_of(e, groups[i]);
    }
    return arrange(e, x, &order, shape);
}

/* The product, summed over all labels but `kept`. */
static operand multiply(equation *e, operand a, operand b, label_set kept) {
    a = sum_all_but(e, a, kept | set_of(&b.axes));
    b = sum_all_but(e, b, kept | set_of(&a.axes));
    label_set shared = set_of(&a.axes) & set_of(&b.axes);
    label_set batch = shared & kept, inner = shared & ~kept;
    label_set rows = set_of(&a.axes) & ~shared, columns = set_of(&b.axes) & ~shared;
    td_value *left = as_matrices(e, &a, (const term *[]){&a.axes, &a.axes, &a.axes},
                                 (label_set[]){batch, rows, inner});
    td_value *right = as_matrices(e, &b, (const term *[]){&a.axes, &a.axes, &b.axes},
                                  (label_set[]){batch, inner, columns});
    operand product = {0};
    append_some(e, &product.axes, &a.axes, batch);
    append_some(e, &product.axes, &a.axes, rows);
    append_some(e, &product.axes, &b.axes, columns);
    product.value = td_reshape(e->builder, TD_OP(e->builder, inner ? "MatMul" : "Mul", left, right),
                               shape_of(e, &product.axes));
    return product;
}

/* The labels that are still needed once the operands at two places are multiplied. */
static label_set needed_after(const operand *operands, size_t count, size_t a, size_t b,
                              label_set output) {
    for (size_t i = 0; i < count; i++)
        if (i != a && i != b)
            output |= set_of(&operands[i].axes);
    return output;
}

/* Greedily multiplies the pair that takes the least arithmetic, until one operand is left. */
static operand contract(equation *e, operand *operands, size_t count, label_set output) {
    for (; count > 1; count--) {
        size_t first = 0, second = 0;
        double least = 0;
        for (size_t a = 0; a < count; a++) {
            for (size_t b = a + 1; b < count; b++) {
                double cost = size_of(e, set_of(&operands[a].axes) | set_of(&operands[b].axes));
                if (second == 0 || cost < least) {
                    first = a;
                    second = b;
                    least = cost;
                }
            }
        }
        operands[first] = multiply(e, operands[first], operands[second],
                                   needed_after(operands, count, first, second, output));
        operands[second] = operands[count - 1];
    }
    return sum_all_but(e, operands[0], output);
}

static void expand_einsum(td_builder *builder, const td_node *node, td_value **outputs) {
    size_t count = node->input_count;
    if (count > MAX_OPERANDS)
        td_build_fail(builder, TD_UNSUPPORTED, "%zu inputs are more than the %d supported", count,
                      MAX_OPERANDS);
    equation e = {builder};
    term terms[MAX_OPERANDS];
    const char *text = td_attr_string(node->attrs, "equation"), *arrow = strstr(text, "->");
    for (size_t i = 0; i < count; i++) {
        size_t length = strcspn(text, ",-");
        bool ends = text[length] == '\0' || text + length == arrow;
        TD_REQUIRE(
            builder, i + 1 == count ? ends : text[length] == ',',
            "the equation needs %zu terms with commas between, then perhaps '->' and another",
            count);
        terms[i] = parse_input(&e, text, length, &node->inputs[i]->shape);
        text += length + 1;
    }
    term output = parse_output(&e, arrow ? arrow + 2 : NULL);

    /* Integers may be computed in int64, since truncating afterwards gives the same wrapped
     * result. */
    td_dtype dtype = node->inputs[0]->dtype;
    td_dtype working = td_dtype_in(dtype, TD_FLOATS) ? td_working_dtype(dtype) : TD_INT64;
    operand *operands = td_build_alloc(builder, count, sizeof *operands);
    for (size_t i = 0; i < count; i++)
        operands[i] = make_operand(&e, td_cast(builder, node->inputs[i], working), &terms[i]);
    operand result = contract(&e, operands, count, set_of(&output));
    outputs[0] = td_cast(builder, arrange(&e, &result, &output, shape_of(&e, &output)), dtype);
}

static const td_op ops[] = {
    {"Einsum", .inputs = {{"Inputs", TD_NUMBERS, TD_VARIADIC | TD_SAME_DTYPE}},
     .outputs = {{"Output"}}, .attrs = {{TD_REQUIRED_ATTR("equation", TD_ATTR_STRING)}},
     .expand = expand_einsum},
};
TD_REGISTER_OPS(ops);
