/* Every element-wise op is a chain, as on the CPU. */
#include "compute/ops/common/elementwise.h"
#include "compute/cuda/kernels/kernel.h"

#include <string.h>

_Static_assert(TD_LINK_INPUTS == TD_CHAIN_INPUTS && TD_LINKS == TD_CHAIN_LENGTH, "a chain fits");

static void link_up(const td_chain *chain, td_chain_work *work) {
    int writers[TD_CHAIN_REGISTERS] = {0};
    for (int i = 0; i < chain->length; i++) {
        const td_instruction *instruction = &chain->code[i];
        td_link *link = &work->links[i];
        *link =
            (td_link){instruction->alpha, instruction->beta, instruction->formula, .kept_in = -1};
        for (size_t k = 0; k < TD_COUNT_OF(link->operands); k++) {
            int from = instruction->operands[k], writer = writers[from];
            if (from >= TD_CHAIN_INPUTS && writer == i - 1) {
                from = TD_FROM_PREVIOUS;
            } else if (from >= TD_CHAIN_INPUTS) {
                work->links[writer].kept_in = (int8_t)(from - TD_CHAIN_INPUTS);
                from = TD_FROM_REGISTER + work->links[writer].kept_in;
            }
            link->operands[k] = (int8_t)from;
        }
        writers[instruction->result] = i;
    }
    work->length = chain->length;
}

static td_status run_chain(td_call *call, const td_chain *chain, td_dtype domain) {
    td_broadcast_walk walk;
    td_broadcast_walk_of(call, &walk);
    td_chain_work work = {domain, .rank = walk.rank, .output = td_elements_of(td_output(call, 0))};
    link_up(chain, &work);
    size_t bytes = (size_t)walk.rank * sizeof(int64_t);
    memcpy(work.sizes, walk.sizes, bytes);
    for (size_t i = 0; i < call->input_count; i++) {
        work.inputs[i] = td_elements_of(td_input(call, i));
        memcpy(work.strides[i], walk.strides[i], bytes);
    }
    if (td_dtype_in(domain, TD_INTEGERS) && td_formula_divides(work.links[0].formula))
        work.alarm = td_alarm_for(call);
    if (td_dtype_in(work.output.dtype, TD_SIGNED))
        work.lowest = INT64_MIN >> (64 - (8 * td_dtype_size(work.output.dtype)));
    TD_LAUNCH(call, td_launch_chain, &work);
    return TD_OK;
}

static td_status run_elementwise(td_call *call) {
    td_chain chain;
    td_chain_of(call, &chain);
    return run_chain(call, &chain, td_chain_dtype(call));
}

/* Applies a formula to the result so far, or to the first input, and to input `operand` if any. */
static void append(td_chain *chain, td_formula formula, int operand, double alpha) {
    int so_far = chain->length ? TD_CHAIN_INPUTS : 0;
    chain->code[chain->length++] = (td_instruction){
        formula, TD_CHAIN_INPUTS, {so_far, operand ? operand : so_far, so_far}, alpha};
}

static td_status run_cast(td_call *call) {
    td_chain chain = {0};
    append(&chain, TD_FORMULA_COPY, 0, 0);
    return run_chain(call, &chain, td_chain_dtype(call));
}

td_status td_cuda_finish(td_call *call, td_tensor *y, const td_tensor *scale,
                         const td_tensor *shift, const td_tensor *residual,
                         td_activation activation) {
    static const td_formula formulas[] = {
        [TD_ACTIVATE_CLIP] = TD_FORMULA_CLAMP,
        [TD_ACTIVATE_GELU] = TD_FORMULA_GELU,
        [TD_ACTIVATE_GELU_TANH] = TD_FORMULA_GELU_TANH,
        [TD_ACTIVATE_SIGMOID] = TD_FORMULA_SIGMOID,
        [TD_ACTIVATE_TANH] = TD_FORMULA_TANH,
        [TD_ACTIVATE_SILU] = TD_FORMULA_SWISH,
        [TD_ACTIVATE_HARD_SWISH] = TD_FORMULA_HARD_SWISH,
        [TD_ACTIVATE_LEAKY_RELU] = TD_FORMULA_LEAKY_RELU,
    };
    enum { SCALE = 1, SHIFT, RESIDUAL };
    td_tensor *inputs[] = {y, (td_tensor *)scale, (td_tensor *)shift, (td_tensor *)residual};
    td_chain chain = {0};
    for (int i = SCALE; i <= RESIDUAL; i++)
        if (inputs[i])
            append(&chain, i == SCALE ? TD_FORMULA_MUL : TD_FORMULA_ADD, i, 0);
    if (activation.kind != TD_ACTIVATE_NOTHING) {
        append(&chain, formulas[activation.kind], 0,
               activation.kind == TD_ACTIVATE_SILU ? 1 : activation.low);
        chain.code[chain.length - 1].beta = activation.high;
    }
    td_call finishing = *call;
    finishing.inputs = inputs;
    finishing.input_count = TD_COUNT_OF(inputs);
    finishing.outputs = &y;
    td_dtype domain = y->dtype == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32;
    return chain.length ? run_chain(&finishing, &chain, domain) : TD_OK;
}

/* The CPU's kernels say which dtypes each op takes, and are asked first. */
#define CHAIN(op) TD_CUDA_KERNEL(#op, TD_ALL_DTYPES, run_elementwise)

// clang-format off
static const td_kernel kernels[] = {
    CHAIN(Abs), CHAIN(Acos), CHAIN(Acosh), CHAIN(Add), CHAIN(And), CHAIN(Asin), CHAIN(Asinh),
    CHAIN(Atan), CHAIN(Atanh), CHAIN(BitShift), CHAIN(BitwiseAnd), CHAIN(BitwiseNot),
    CHAIN(BitwiseOr), CHAIN(BitwiseXor), CHAIN(Ceil), CHAIN(Celu), CHAIN(Clip), CHAIN(Cos),
    CHAIN(Cosh), CHAIN(Div), CHAIN(Elementwise), CHAIN(Elu), CHAIN(Equal), CHAIN(Erf), CHAIN(Exp),
    CHAIN(Expm1), CHAIN(Floor), CHAIN(Gelu), CHAIN(GeluGradient), CHAIN(Greater),
    CHAIN(GreaterOrEqual), CHAIN(HardSigmoid), CHAIN(HardSwish), CHAIN(IsInf), CHAIN(IsNaN),
    CHAIN(LeakyRelu), CHAIN(Less), CHAIN(LessOrEqual), CHAIN(Log), CHAIN(Log1p), CHAIN(Maximum),
    CHAIN(Minimum), CHAIN(Mod), CHAIN(Mul), CHAIN(Neg), CHAIN(Not), CHAIN(Or), CHAIN(PRelu),
    CHAIN(Pow), CHAIN(Reciprocal), CHAIN(Relu), CHAIN(ReluGradient), CHAIN(Round), CHAIN(Sigmoid),
    CHAIN(SigmoidGradient), CHAIN(Sign), CHAIN(Sin), CHAIN(Sinh), CHAIN(Softplus), CHAIN(Sqrt),
    CHAIN(Sub), CHAIN(Swish), CHAIN(Tan), CHAIN(Tanh), CHAIN(TanhGradient), CHAIN(Where), CHAIN(Xor),
    CHAIN(RoundThrough),
    TD_CUDA_KERNEL("Cast", TD_ALL_DTYPES, run_cast),
    TD_CUDA_KERNEL("CastThrough", TD_FLOATS, run_cast),
};
// clang-format on
TD_REGISTER_CUDA_KERNELS(kernels);
