/* What element-wise ops share, on every back end. Such an op has no kernel of its own: it is a
 * chain of instructions, each of which applies a formula (formulas.h) to registers, and one kernel
 * for each back end interprets all chains. An ordinary op is a chain of one instruction. The fused
 * op `Elementwise` keeps a longer chain in its attributes. Inputs are broadcast to the output. */
#pragma once

#include "compute/core/call.h"
#include "compute/graph/builder/builder.h"
#include "compute/ops/common/formulas.h"

#define TD_CHAIN_INPUTS 12
#define TD_CHAIN_LENGTH 24
#define TD_CHAIN_REGISTERS (TD_CHAIN_INPUTS + TD_CHAIN_LENGTH)

/* Register i holds input i, and those from TD_CHAIN_INPUTS on hold results. An instruction may
 * overwrite one of its operands. If its formula has fewer than three, the rest repeat the first. */
typedef struct {
    td_formula formula;
    int result, operands[3];
    double alpha, beta;
} td_instruction;

/* The last instruction's result is the output. */
typedef struct {
    int length;
    td_instruction code[TD_CHAIN_LENGTH];
} td_chain;

/* Whether each element of the op's one output depends only on the matching elements of its
 * broadcast inputs, and on attributes that name no axis. */
bool td_op_is_elementwise(const td_op *op);

/* The instruction of a node of such an op, other than `Elementwise`. */
td_instruction td_instruction_of(const td_node *node);

/* The chain of a call to any such op. */
void td_chain_of(const td_call *call, td_chain *chain);

/* Emits an `Elementwise` node, which computes in float32. */
td_value *td_emit_chain(td_builder *builder, const td_chain *chain, td_dtype dtype,
                        td_value *const *inputs, size_t input_count);

/* The dtype that the call's formulas work in: TD_FLOAT32, TD_FLOAT64, TD_INT64 or TD_UINT64. */
td_dtype td_chain_dtype(const td_call *call);

/* How the inputs are read, with neighbouring axes merged wherever all inputs allow. The output is
 * rows of `sizes[rank - 1]` elements, along which each input's stride is 0 or 1. */
typedef struct {
    int rank; /* at least 1 */
    int64_t sizes[TD_MAX_RANK];
    int64_t strides[TD_CHAIN_INPUTS][TD_MAX_RANK];
} td_broadcast_walk;

void td_broadcast_walk_of(const td_call *call, td_broadcast_walk *walk);

/* Where an input's part of a row starts, in elements. */
TD_PORTABLE int64_t td_broadcast_row(const td_broadcast_walk *walk, size_t input, int64_t row) {
    int64_t offset = 0;
    for (int axis = walk->rank - 2; axis > 0; axis--) {
        offset += row % walk->sizes[axis] * walk->strides[input][axis];
        row /= walk->sizes[axis];
    }
    return offset + (row * walk->strides[input][0]);
}

/* ---- For the files that define ops ---- */

/* An op's `details`. */
typedef struct {
    td_formula formula;
    bool gives_bool;
    const char *alpha, *beta; /* the attributes that hold the formula's parameters */
    /* Adjusts the instruction to the attributes. Bit i of `present` is set if input i is given. */
    void (*refine)(td_instruction *instruction, const td_attr *attrs, unsigned present);
    /* Replaces broadcasting and the choice of the output's dtype. */
    td_shape_rule *shape;
} td_elementwise;

td_status td_shape_elementwise(td_call *call);

/* Within an op's braces: `TD_FORMULA(ELU, .alpha = "alpha")`. */
#define TD_FORMULA(...)                                                                            \
    .shape = td_shape_elementwise, .details = &(const td_elementwise) {                            \
        TD_FORMULA_##__VA_ARGS__                                                                   \
    }

/* Within an op's braces, after its name: the slots of an op with one or two operands. */
#define TD_UNARY(input, output, dtypes)                                                            \
    .inputs = {{input, dtypes, TD_KEEPS_ROWS}}, .outputs = {{output}}
#define TD_BINARY(first, second, output, dtypes)                                                   \
    .inputs = {{first, dtypes, TD_KEEPS_ROWS}, {second, dtypes, TD_SAME_DTYPE | TD_KEEPS_ROWS}},   \
    .outputs = {{output}}

/* The dtype that an attribute names by its ONNX number, or why it is not one of `allowed`. */
TD_MUST_USE td_status td_attr_dtype(const td_attr *attrs, const char *name, td_set allowed,
                                    td_dtype *dtype, td_error *error);

/* A scalar of the dtype of `like`. */
static inline td_value *td_number(td_builder *builder, const td_value *like, double value) {
    return td_scalar(builder, like->dtype, value);
}

static inline td_value *td_times(td_builder *builder, td_value *x, double factor) {
    return factor == 1 ? x : TD_OP(builder, "Mul", x, td_number(builder, x, factor));
}

static inline td_value *td_plus(td_builder *builder, td_value *x, double term) {
    return TD_OP(builder, "Add", x, td_number(builder, x, term));
}

/* `x` where the condition holds, and 0 elsewhere. */
static inline td_value *td_masked(td_builder *builder, td_value *condition, td_value *x) {
    return TD_OP(builder, "Where", condition, x, td_number(builder, x, 0));
}

/* `gradient`, but 0 where `dy` is 0 because a Where or a Max did not select the op's result. It is
 * for an op whose derivative may be infinite or NaN there, as in Where(x > 0, Log(x), 0). */
static inline td_value *td_zero_if_unselected(td_builder *builder, td_value *dy,
                                              td_value *gradient) {
    if (!td_produced_by(dy, "Where"))
        return gradient;
    td_value *zero = td_number(builder, dy, 0);
    return TD_OP(builder, "Where", TD_OP(builder, "Equal", dy, zero), zero, gradient);
}

/* A half as float32, so that an expansion rounds only once; any other value as it is. */
static inline td_value *td_widen_half(td_builder *builder, td_value *x) {
    return td_dtype_in(x->dtype, TD_HALVES) ? td_cast(builder, x, TD_FLOAT32) : x;
}

/* Casts a float to an integer with a straight-through gradient. Any other cast is as usual. */
static inline td_value *td_cast_through(td_builder *builder, td_value *x, td_dtype dtype) {
    if (!td_dtype_in(x->dtype, TD_FLOATS) || td_dtype_in(dtype, TD_FLOATS))
        return td_cast(builder, x, dtype);
    return TD_OP_WITH(builder, "CastThrough", TD_ATTRS(TD_INT("to", td_dtype_to_onnx(dtype))), x);
}

/* Defines a gradient rule for an op's first input from one expression. That may use the builder
 * `b`, the `node`, the input `x`, the output `y` and its gradient `dy`:
 *
 *     TD_UNARY_GRADIENT(exp_gradient, TD_OP(b, "Mul", dy, y)) */
#define TD_UNARY_GRADIENT(name, ...)                                                               \
    static void name(td_builder *b, const td_node *node, td_value *const *output_gradients,        \
                     td_value **input_gradients) {                                                 \
        td_value *x = node->inputs[0], *y = node->outputs[0], *dy = output_gradients[0];           \
        (void)b, (void)x, (void)y;                                                                 \
        input_gradients[0] = (__VA_ARGS__);                                                        \
    }
