/* float16 ends at 65,504, which a sum of squares soon passes on its way to a small result. Models
 * that were converted to float16 rely on ONNX Runtime's CPU back end, where that does no harm,
 * because values stay float32 from one op to the next. This file does the same.
 *
 * As a graph is emitted, each float16 value has two forms:
 *
 *     a, b (float16) ---- Mul ----> product (float32) ---- ReduceSum ----> sum (float32)
 *                                      |                                    |
 *                                     Cast                                 Cast
 *                                      v                                    v
 *                                   product (float16)                    sum (float16)
 *
 * The float16 form stands for the value, and points to the float32 one as its `unrounded`. An op
 * that computes reads the float32 form. Anything else, such as a fetch, an update or a Loop, reads
 * the float16 one. A form that nothing reads is dropped with the other dead values.
 *
 * Where shapes depend on data, so that a value's dtype is not known yet, the casts are the ops
 * WidenFloat16 and RoundToFloat16, which pass any other dtype on as it is. */
#include "compute/graph/builder/float16.h"

#include "compute/graph/builder/internal.h"

#include <string.h>

/* These look at the float16 form itself, choose their result's dtype, or hold a subgraph. */
#define NEED_FLOAT16                                                                               \
    "BitCast|IsInf|QuantizeLinear|OneHot|EyeLike|Bernoulli|RandomNormalLike|RandomUniformLike|"    \
    "Scan|com.microsoft.QuantizeLinear"

/* These read a part of a table or a cache, and widen that themselves. */
#define WIDEN_THEMSELVES                                                                           \
    "com.microsoft.EmbedLayerNormalization|com.microsoft.GroupQueryAttention|"                     \
    "com.microsoft.MRotaryEmbedding|com.microsoft.RotaryEmbedding"

/* These only move elements. They gain nothing from widening a table or a cache first. */
#define MOVE_ELEMENTS                                                                              \
    "Compress|Concat|Expand|Flatten|Gather|GatherElements|GatherND|Pad|Reshape|Shape|Size|Slice|"  \
    "Split|Squeeze|StopGradient|TensorScatter|Tile|Transpose|Unsqueeze"

/* These read the float16 scales of their weights as they are stored. */
#define HAVE_SCALES "com.microsoft.MatMulNBits"

/* These keep their float16 operands if the op that they expand into has a kernel that prefers
 * them, as one on tensor cores does. */
static const struct {
    const char *ops, *expand_into;
} matrix_ops[] = {
    {"Einsum|Gemm|GroupedMatMul|MatMul|MultiDot", "Product"},
    {"Conv", "Convolve"},
    {"ConvTranspose", "ConvolveTransposed"},
};

enum { AN_ATTRIBUTE = -1 };

/* A float output has the dtype of the op's `dtype_slot`, unless it takes that of another input,
 * which is present, or of an attribute or the op's definition. */
static const struct {
    const char *op;
    size_t output;
    int input;
} other_dtypes[] = {
    {"Attention", 2, 2},
    {"BatchNormalization", 1, 3},
    {"BatchNormalization", 2, 4},
    {"BatchNormalization", 3, 5},
    {"LayerNormalization", 1, AN_ATTRIBUTE},
    {"LayerNormalization", 2, AN_ATTRIBUTE},
    {"LinearAttention", 1, 3},
    {"LinearAttention", 2, 3},
    {"RMSNormalization", 0, 1},
    {"SimplifiedLayerNormalization", 0, 1},
    {"SimplifiedLayerNormalization", 1, AN_ATTRIBUTE},
    {"com.microsoft.SkipLayerNormalization", 1, AN_ATTRIBUTE},
    {"com.microsoft.SkipLayerNormalization", 2, AN_ATTRIBUTE},
    {"com.microsoft.SkipSimplifiedLayerNormalization", 1, AN_ATTRIBUTE},
    {"com.microsoft.SkipSimplifiedLayerNormalization", 2, AN_ATTRIBUTE},
};

/* For an unsized value this means that it is float16 if it is a float at all. */
static bool is_float16(const td_value *value) {
    return value && (value->unrounded || (value->sized && value->dtype == TD_FLOAT16));
}

/* Whether ops have computed it in float32, so that its float16 form has lost something. */
static bool is_computed(const td_value *value) {
    return value && value->unrounded && !value->is_cast;
}

static td_value *widened(td_builder *builder, td_value *value) {
    if (value->unrounded)
        return value->unrounded;
    if (value->sized && value->dtype != TD_FLOAT16)
        return value;
    const char *fusion = builder->fusion;
    builder->fusion = TD_WIDENING;
    td_value *wide =
        value->sized ? td_cast(builder, value, TD_FLOAT32) : TD_OP(builder, "WidenFloat16", value);
    builder->fusion = fusion;
    return wide;
}

static td_value *rounded(td_builder *builder, td_value *wide) {
    if (wide->sized && wide->dtype != TD_FLOAT32)
        return wide;
    td_value *value =
        wide->sized ? td_cast(builder, wide, TD_FLOAT16) : TD_OP(builder, "RoundToFloat16", wide);
    value->unrounded = wide;
    return value;
}

/* Whether the operand at `position` must have the dtype that the op works in. */
static bool has_op_dtype(const td_node *node, size_t position) {
    const td_slot *slot = td_input_slot(node, position);
    return slot == &node->op->inputs[node->op->dtype_slot] || (slot->flags & TD_SAME_DTYPE);
}

/* False for operands that the op will refuse, so that the error speaks of them as they are. */
static bool works_in_float16(const td_node *node, td_value *const *operands) {
    td_set allowed = node->op->inputs[node->op->dtype_slot].dtypes;
    if (allowed && !td_dtype_in(TD_FLOAT16, allowed))
        return false;
    bool found = false;
    for (size_t i = 0; i < node->input_count; i++) {
        if (!operands[i] || !has_op_dtype(node, i))
            continue;
        if (operands[i]->sized && operands[i]->dtype != TD_FLOAT16)
            return false;
        found |= is_float16(operands[i]);
    }
    return found;
}

static bool should_widen(const td_builder *builder, const td_node *node,
                         td_value *const *operands) {
    const td_op *op = node->op;
    if (td_is_one_of(op->name, NEED_FLOAT16 "|" WIDEN_THEMSELVES))
        return false;
    for (size_t i = 0; i < TD_COUNT_OF(matrix_ops); i++)
        if (td_is_one_of(op->name, matrix_ops[i].ops) &&
            td_target_has_trait(&builder->target, matrix_ops[i].expand_into, TD_FLOAT16,
                                TD_PREFERS_FLOAT16))
            return false;
    bool any_computed = false;
    for (size_t i = 0; i < node->input_count; i++) {
        /* Adding a few rows to a table must not convert all of it. */
        if (td_produced_by(operands[i], "FromRows"))
            return false;
        any_computed |= has_op_dtype(node, i) && is_computed(operands[i]);
    }
    return any_computed || !td_is_one_of(op->name, MOVE_ELEMENTS);
}

static bool gives_float16(const td_node *node, td_value *const *operands, size_t output) {
    for (size_t i = 0; i < TD_COUNT_OF(other_dtypes); i++) {
        if (other_dtypes[i].output != output || !td_node_is(node, other_dtypes[i].op))
            continue;
        int input = other_dtypes[i].input;
        return input != AN_ATTRIBUTE && (!operands[input] || is_float16(operands[input]));
    }
    return true;
}

static td_value **copy_operands(td_builder *builder, const td_node *node,
                                td_value *const *operands) {
    size_t count = td_node_operand_count(node);
    td_value **copy = td_build_alloc(builder, count, sizeof(td_value *));
    memcpy((void *)copy, (const void *)operands, count * sizeof(td_value *));
    return copy;
}

static void emit_widened(td_builder *builder, const td_node *node, td_value *const *operands,
                         td_value **outputs) {
    td_value **wide = copy_operands(builder, node, operands);
    const bool widens_all = !td_is_one_of(node->op->name, HAVE_SCALES);
    for (size_t i = 0; i < node->input_count; i++)
        if (operands[i] && (has_op_dtype(node, i) || (widens_all && is_float16(operands[i]))))
            wide[i] = widened(builder, operands[i]);
    td_emit_again_as(builder, node, wide, operands, outputs);
    for (size_t i = 0; i < node->output_count; i++)
        if (outputs[i] && gives_float16(node, operands, i))
            outputs[i] = rounded(builder, outputs[i]);
}

/* Emits the node as it is. Its readers must still be able to tell that an unsized result is
 * float16. */
static void emit_narrow(td_builder *builder, const td_node *node, td_value *const *operands,
                        td_value **outputs) {
    td_emit_again(builder, node, operands, outputs);
    if (td_is_one_of(node->op->name, NEED_FLOAT16))
        return;
    for (size_t i = 0; i < node->output_count; i++)
        if (outputs[i] && !outputs[i]->sized && !outputs[i]->unrounded) {
            outputs[i]->unrounded = widened(builder, outputs[i]);
            outputs[i]->is_cast = true;
        }
}

/* As in ONNX Runtime, a cast to float16 rounds what a second cast reads, which is how a model asks
 * for rounding. An op that computes on it reads what was cast. */
static void emit_cast(td_builder *builder, const td_node *node, td_value *const *operands,
                      td_value **outputs) {
    bool to_float16 = td_node_is(node, "Cast")
                          ? td_dtype_from_onnx(td_attr_int(node->attrs, "to")) == TD_FLOAT16
                          : operands[1]->sized && operands[1]->dtype == TD_FLOAT16;
    td_value *x = operands[0];
    if (to_float16 && x->sized && x->dtype == TD_FLOAT16) {
        outputs[0] = x;
        return;
    }
    td_value **sources = copy_operands(builder, node, operands);
    sources[0] = is_computed(x) ? x->unrounded : x;
    td_emit_again_as(builder, node, sources, operands, outputs);
    if (to_float16) {
        outputs[0]->unrounded = td_cast(builder, sources[0], TD_FLOAT32);
        outputs[0]->is_cast = true;
    }
}

void td_emit_unrounded(td_builder *builder, const td_node *node, td_value *const *operands,
                       td_value **outputs) {
    const td_op *op = node->op;
    const td_node *origin = builder->origin;
    builder->origin = node; /* of the casts around it */
    bool computes = !op->run && !(op->flags & (TD_OP_FORWARDS | TD_OP_EFFECT | TD_OP_INTERNAL));
    bool casts = td_node_is(node, "Cast") || td_node_is(node, "CastLike");
    if (casts && operands[0] && operands[node->input_count - 1])
        emit_cast(builder, node, operands, outputs);
    else if (!computes || !works_in_float16(node, operands))
        td_emit_again(builder, node, operands, outputs);
    else if (should_widen(builder, node, operands))
        emit_widened(builder, node, operands, outputs);
    else
        emit_narrow(builder, node, operands, outputs);
    builder->origin = origin;
}

static void expand_widen(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    outputs[0] = x->dtype == TD_FLOAT16 ? td_cast(builder, x, TD_FLOAT32) : x;
}

static void expand_round(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    outputs[0] = x->dtype == TD_FLOAT32 ? td_cast(builder, x, TD_FLOAT16) : x;
}

static const td_op ops[] = {
    {"WidenFloat16", .inputs = {{"input", .flags = TD_KEEPS_ROWS}}, .outputs = {{"output"}},
     .flags = TD_OP_INTERNAL, .expand = expand_widen},
    {"RoundToFloat16", .inputs = {{"input", .flags = TD_KEEPS_ROWS}}, .outputs = {{"output"}},
     .flags = TD_OP_INTERNAL, .expand = expand_round},
};
TD_REGISTER_OPS(ops);
