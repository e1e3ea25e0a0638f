/* Element-wise ops, casts and epilogues. Each is a chain of formulas, as on the CPU, and one
 * launch. */
#include "compute/ops/common/elementwise.h"
#include "compute/cuda/kernels/kernel.h"
#include "compute/cuda/kernels/operand_range.h"

#include <assert.h>
#include <string.h>

_Static_assert(TD_LINK_INPUTS == TD_CHAIN_INPUTS && TD_LINKS == TD_CHAIN_LENGTH, "a chain fits");

/* Turns instructions into links. A result that only the next link reads is handed straight on, and
 * only the others are kept in registers. */
static void link_chain(const td_chain *chain, td_chain_work *work) {
    int writers[TD_CHAIN_REGISTERS] = {0}; /* the last link to write each register */
    for (int i = 0; i < chain->length; i++) {
        const td_instruction *instruction = &chain->code[i];
        td_link *link = &work->links[i];
        *link = (td_link){.alpha = instruction->alpha,
                          .beta = instruction->beta,
                          .formula = instruction->formula,
                          .kept_in = -1};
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

/* Fills in all of a zeroed `work` but its operands. */
static void prepare_chain(const td_call *call, const td_chain *chain, td_dtype domain,
                          td_chain_work *work) {
    td_broadcast_walk walk;
    td_broadcast_walk_of(call, &walk);
    work->domain = domain;
    work->rank = walk.rank;
    link_chain(chain, work);
    size_t bytes = (size_t)walk.rank * sizeof(int64_t);
    memcpy(work->sizes, walk.sizes, bytes);
    for (size_t i = 0; i < call->input_count; i++)
        memcpy(work->strides[i], walk.strides[i], bytes);
    td_dtype dtype = td_output(call, 0)->dtype;
    if (td_dtype_in(dtype, TD_SIGNED))
        work->lowest = INT64_MIN >> (64 - (8 * td_dtype_size(dtype)));
}

/* Applies a formula to the result so far, or to the first input, and to input `operand` if any. */
static void append(td_chain *chain, td_formula formula, int operand, double alpha) {
    int so_far = chain->length ? TD_CHAIN_INPUTS : 0;
    chain->code[chain->length++] =
        (td_instruction){.formula = formula,
                         .result = TD_CHAIN_INPUTS,
                         .operands = {so_far, operand ? operand : so_far, so_far},
                         .alpha = alpha};
}

/* ---- The ops ---- */

enum { DIVISOR = 1 }; /* or a power's exponent */

typedef struct {
    td_chain_work work;
    bool checks_divisor;
    td_integer_range divisor;
} elementwise_state;

static td_status prepare_elementwise(td_call *call, void *memory) {
    elementwise_state *state = memory;
    td_chain chain;
    td_chain_of(call, &chain);
    prepare_chain(call, &chain, td_chain_dtype(call), &state->work);
    state->checks_divisor =
        td_dtype_in(state->work.domain, TD_INTEGERS) && td_formula_divides(chain.code[0].formula);
    if (state->checks_divisor)
        state->divisor = td_range_from_producer(call, DIVISOR);
    return TD_OK;
}

static td_status prepare_cast(td_call *call, void *memory) {
    elementwise_state *state = memory;
    td_chain chain = {0};
    append(&chain, TD_FORMULA_COPY, 0, 0);
    prepare_chain(call, &chain, td_chain_dtype(call), &state->work);
    return TD_OK;
}

/* A negative power of 0 divides by zero, and dividing by -1 can overflow. */
static bool is_safe_divisor(td_formula formula, td_integer_range range) {
    if (formula == TD_FORMULA_POW)
        return td_range_is_within(range, 0, INT64_MAX);
    return td_range_is_within(range, 1, INT64_MAX) || td_range_is_within(range, INT64_MIN, -2);
}

static td_status run_elementwise(td_call *call) {
    const elementwise_state *state = call->state;
    td_chain_work work = state->work;
    work.output = td_elements_of(td_output(call, 0));
    for (size_t i = 0; i < call->input_count; i++)
        work.inputs[i] = td_elements_of(td_input(call, i));
    if (state->checks_divisor) {
        td_integer_range divisor = td_range_of_input(call, DIVISOR, state->divisor);
        work.errors = td_error_sink_unless(call, is_safe_divisor(work.links[0].formula, divisor));
    }
    TD_LAUNCH(call, td_launch_chain, &work);
    return TD_OK;
}

/* ---- Epilogues ---- */

/* The inputs of an epilogue's chain. */
enum { SUMS, SCALE, SHIFT, RESIDUAL, EPILOGUE_INPUTS };

void td_cuda_prepare_epilogue(const td_call *call, td_epilogue_operands given,
                              td_activation activation, td_chain_work *epilogue) {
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
    td_tensor *inputs[EPILOGUE_INPUTS] = {td_output(call, 0), (td_tensor *)given.scale,
                                          (td_tensor *)given.shift, (td_tensor *)given.residual};
    assert(inputs[SUMS]);
    td_chain chain = {0};
    for (int i = SCALE; i <= RESIDUAL; i++)
        if (inputs[i])
            append(&chain, i == SCALE ? TD_FORMULA_MUL : TD_FORMULA_ADD, i, 0);
    if (activation.kind != TD_ACTIVATE_NOTHING) {
        append(&chain, formulas[activation.kind], 0,
               activation.kind == TD_ACTIVATE_SILU ? 1 : activation.low);
        chain.code[chain.length - 1].beta = activation.high;
    }
    td_call as_elementwise = *call;
    as_elementwise.inputs = inputs;
    as_elementwise.input_count = EPILOGUE_INPUTS;
    td_dtype domain = inputs[SUMS]->dtype == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32;
    prepare_chain(&as_elementwise, &chain, domain, epilogue);
}

td_status td_cuda_run_epilogue(td_call *call, td_epilogue_operands given,
                               const td_chain_work *epilogue) {
    if (epilogue->length == 0)
        return TD_OK;
    td_chain_work work = *epilogue;
    work.output = work.inputs[SUMS] = td_elements_of(td_output(call, 0));
    work.inputs[SCALE] = td_elements_of(given.scale);
    work.inputs[SHIFT] = td_elements_of(given.shift);
    work.inputs[RESIDUAL] = td_elements_of(given.residual);
    TD_LAUNCH(call, td_launch_chain, &work);
    return TD_OK;
}

/* The CPU's kernels say which dtypes each op takes, and are asked first. */
#define CHAIN(op)                                                                                  \
    TD_CUDA_KERNEL(#op, TD_ALL_DTYPES, run_elementwise,                                            \
                   TD_PREPARE(prepare_elementwise, elementwise_state))
#define CAST(op, dtypes)                                                                           \
    TD_CUDA_KERNEL(#op, dtypes, run_elementwise, TD_PREPARE(prepare_cast, elementwise_state))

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
    CHAIN(RoundThrough), CHAIN(Quantize), CHAIN(Dequantize),
    CAST(Cast, TD_ALL_DTYPES),
    CAST(CastThrough, TD_FLOATS),
};
// clang-format on
TD_REGISTER_CUDA_KERNELS(kernels);
