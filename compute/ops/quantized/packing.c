/* Pack and Unpack, which store small codes densely in words. A group of codes is the digits of a
 * number, and the numbers' bits follow each other through the words, lowest first.
 *
 * Both expand into integer arithmetic. Pack joins each group's digits into a number, cuts the
 * numbers into pieces whose width divides both a group's and a word's, and joins the pieces into
 * words. Unpack does the reverse. */
#include "compute/core/rounding.h"
#include "compute/ops/common/expansion.h"

#define WORDS (TD_ONLY(TD_UINT8) | TD_ONLY(TD_UINT32))
#define MAX_DIGITS 64

typedef struct {
    int64_t radix, group_size;
    int64_t group_bits, word_bits;
    int64_t piece_bits; /* the greatest common divisor of those two */
    td_dtype working;   /* holds a group's number, and a word */
} packing;

static packing describe(td_builder *builder, const td_attr *attrs, td_dtype word) {
    const int64_t bits = td_attr_int(attrs, "bits");
    packing p = {td_attr_int(attrs, "radix"), td_attr_int(attrs, "group_size"),
                 .word_bits = 8 * (int64_t)td_dtype_size(word)};
    TD_REQUIRE(builder, bits ? !p.radix && !p.group_size : p.radix && p.group_size,
               "either bits, or radix and group_size, must be given");
    TD_REQUIRE(builder, bits <= 8, "bits is %" PRId64 ", but must be 1 to 8", bits);
    if (bits) {
        p.radix = (int64_t)1 << bits;
        p.group_size = 1;
    }
    TD_REQUIRE(builder, p.radix >= 2 && p.radix <= 256,
               "radix is %" PRId64 ", but must be 2 to 256", p.radix);
    int64_t numbers = 1;
    for (int64_t i = 0; i < p.group_size; i++)
        TD_REQUIRE(builder, !__builtin_mul_overflow(numbers, p.radix, &numbers),
                   "%" PRId64 " codes of radix %" PRId64 " do not fit into an int64", p.group_size,
                   p.radix);
    p.group_bits = 64 - __builtin_clzll((uint64_t)numbers - 1);
    p.piece_bits = TD_MIN(p.group_bits & -p.group_bits, p.word_bits);
    p.working = p.group_bits <= p.word_bits ? word : TD_UINT64;
    return p;
}

static td_value *powers(td_builder *builder, td_dtype dtype, int64_t radix, int64_t count) {
    uint64_t items[MAX_DIGITS] = {1};
    for (int64_t i = 1; i < count; i++)
        items[i] = items[i - 1] * (uint64_t)radix;
    return td_cast(builder, td_constant_data(builder, TD_UINT64, TD_SHAPE(count), items), dtype);
}

/* Each element of a matrix becomes `count` adjacent digits, and `kept` columns of those remain. */
static td_value *to_digits(td_builder *builder, td_value *x, int64_t radix, int64_t count,
                           int64_t kept) {
    const int64_t rows = x->shape.sizes[0], columns = x->shape.sizes[1];
    if (count > 1) {
        x = TD_OP(builder, "Div", td_reshape(builder, x, TD_SHAPE(rows, columns, 1)),
                  powers(builder, x->dtype, radix, count));
        x = td_reshape(builder, td_with_number(builder, "Mod", x, (double)radix),
                       TD_SHAPE(rows, columns * count));
    }
    return td_slice(builder, x, 1, 0, kept);
}

/* The reverse, with zeros for the digits that a row's last element lacks. */
static td_value *from_digits(td_builder *builder, td_value *x, int64_t radix, int64_t count) {
    if (count == 1)
        return x;
    const int64_t rows = x->shape.sizes[0], columns = td_divide_up(x->shape.sizes[1], count);
    x = TD_OP(builder, "Pad", x,
              TD_INT_LIST(builder, 0, 0, 0, (columns * count) - x->shape.sizes[1]));
    x = TD_OP(builder, "Mul", td_reshape(builder, x, TD_SHAPE(rows, columns, count)),
              powers(builder, x->dtype, radix, count));
    return TD_OP_WITH(builder, "ReduceSum", TD_ATTRS(TD_INT("keepdims", 0)), x,
                      TD_INT_LIST(builder, 2));
}

/* Turns numbers of `from` bits into numbers of `to` bits, keeping the bits of `groups` groups. */
static td_value *regroup(td_builder *builder, const packing *p, td_value *x, int64_t from,
                         int64_t to, int64_t groups) {
    const int64_t radix = (int64_t)1 << p->piece_bits;
    x = to_digits(builder, x, radix, from / p->piece_bits, groups * p->group_bits / p->piece_bits);
    return from_digits(builder, x, radix, to / p->piece_bits);
}

static int packed_axis(td_builder *builder, const td_node *node) {
    return td_build_axis(builder, td_attr_int(node->attrs, "axis"), node->inputs[0]->shape.rank);
}

/* X as a matrix, with a row for each run along the axis. */
static td_value *as_rows(td_builder *builder, const td_node *node, const packing *p) {
    const int last = node->inputs[0]->shape.rank - 1;
    td_value *x = td_move_axis(builder, node->inputs[0], packed_axis(builder, node), last);
    x = td_reshape(builder, x,
                   TD_SHAPE(td_shape_product(&x->shape, 0, last), x->shape.sizes[last]));
    return td_cast(builder, x, p->working);
}

static td_value *from_rows(td_builder *builder, const td_node *node, td_value *rows) {
    const int axis = packed_axis(builder, node);
    td_shape shape = node->inputs[0]->shape;
    for (int i = axis; i < shape.rank; i++)
        shape.sizes[i] = i + 1 < shape.rank ? shape.sizes[i + 1] : rows->shape.sizes[1];
    rows = td_reshape(builder, rows, td_checked_shape(builder, shape));
    return td_move_axis(builder, rows, shape.rank - 1, axis);
}

static void expand_pack(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_dtype word = td_build_dtype(builder, node, "output_type", WORDS);
    const packing p = describe(builder, node->attrs, word);
    td_value *x = from_digits(builder, as_rows(builder, node, &p), p.radix, p.group_size);
    x = regroup(builder, &p, x, p.group_bits, p.word_bits, x->shape.sizes[1]);
    outputs[0] = from_rows(builder, node, td_cast(builder, x, word));
}

static void expand_unpack(td_builder *builder, const td_node *node, td_value **outputs) {
    const packing p = describe(builder, node->attrs, node->inputs[0]->dtype);
    const int64_t count = td_sizing_int_or(builder, node, 1, 0);
    TD_REQUIRE_SIZES(builder, count >= 0 && count <= TD_MAX_ELEMENTS, TD_SIZES(count),
                     "count cannot be %" PRId64, count);
    const int64_t groups = td_divide_up(count, p.group_size);
    const int64_t words = td_divide_up(groups * p.group_bits, p.word_bits);
    td_value *x = as_rows(builder, node, &p);
    TD_REQUIRE_SIZES(builder, x->shape.sizes[1] == words, TD_SIZES(count, x->shape.sizes[1]),
                     "%" PRId64 " codes take %" PRId64 " words, but the axis has %" PRId64, count,
                     words, x->shape.sizes[1]);
    x = regroup(builder, &p, x, p.word_bits, p.group_bits, groups);
    x = to_digits(builder, x, p.radix, p.group_size, count);
    outputs[0] = from_rows(builder, node, td_cast(builder, x, TD_UINT8));
}

// clang-format off
#define SIZE(name) {TD_OPTIONAL_ATTR(name, TD_ATTR_INT), TD_POSITIVE}
#define PACKING_ATTRS {TD_INT("axis", -1)}, SIZE("bits"), SIZE("radix"), SIZE("group_size")
// clang-format on

static const td_op ops[] = {
    {"Pack", .inputs = {{"X", TD_ONLY(TD_UINT8)}}, .outputs = {{"Y"}},
     .attrs = {PACKING_ATTRS, {TD_INT("output_type", 2)}}, .expand = expand_pack},
    {"Unpack", .inputs = {{"X", WORDS}, {"count", TD_INDICES, TD_SIZING}}, .outputs = {{"Y"}},
     .attrs = {PACKING_ATTRS}, .expand = expand_unpack},
};
TD_REGISTER_OPS(ops);
