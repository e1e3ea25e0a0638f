#include "compute/ops/common/elementwise.h"

#include <assert.h>
#include <inttypes.h>

/* `Elementwise` stores each instruction as five integers in its attribute `code` (the formula, the
 * result's register and three operands' registers) and two floats in `parameters`. */
enum { WORDS = 5, PARAMETERS = 2 };

bool td_op_is_elementwise(const td_op *op) {
    return op->shape == td_shape_elementwise;
}

static td_status broadcast_inputs(td_call *call, td_dtype dtype) {
    td_shape shape = td_input(call, 0)->shape;
    for (size_t i = 1; i < call->input_count; i++)
        if (!td_shape_equal(&shape, &td_input(call, i)->shape))
            TD_TRY(td_shape_broadcast(&shape, &td_input(call, i)->shape, &shape, call->error));
    td_set_output(call, 0, dtype, &shape);
    return TD_OK;
}

td_status td_shape_elementwise(td_call *call) {
    const td_elementwise *details = call->op->details;
    if (details->shape)
        return details->shape(call);
    td_dtype operands = td_input(call, (size_t)call->op->dtype_slot)->dtype;
    return broadcast_inputs(call, details->gives_bool ? TD_BOOL : operands);
}

td_status td_attr_dtype(const td_attr *attrs, const char *name, td_set allowed, td_dtype *dtype,
                        td_error *error) {
    int64_t number = td_attr_int(attrs, name);
    *dtype = td_dtype_from_onnx(number);
    if (*dtype == TD_NO_DTYPE)
        return TD_FAIL(error, number > 0 && number < 64 ? TD_UNSUPPORTED : TD_INVALID_ARGUMENT,
                       "`%s` is %" PRId64 ", which is not the ONNX number of a supported dtype",
                       name, number);
    if (!td_dtype_in(*dtype, allowed))
        return TD_FAIL(error, TD_INVALID_TYPE, "`%s` cannot be %s", name, td_dtype_name(*dtype));
    return TD_OK;
}

static void set_instruction(td_instruction *instruction, const td_op *op, const td_attr *attrs,
                            unsigned present) {
    const td_elementwise *details = op->details;
    *instruction = (td_instruction){
        .formula = details->formula,
        .result = TD_CHAIN_INPUTS,
        .operands = {0, present & 2 ? 1 : 0, present & 4 ? 2 : 0},
        .alpha = details->alpha ? td_attr_float(attrs, details->alpha) : 0,
        .beta = details->beta ? td_attr_float(attrs, details->beta) : 0,
    };
    if (details->refine)
        details->refine(instruction, attrs, present);
}

td_instruction td_instruction_of(const td_node *node) {
    unsigned present = 0;
    for (size_t i = 0; i < node->input_count; i++)
        present |= node->inputs[i] ? 1U << i : 0;
    td_instruction instruction;
    set_instruction(&instruction, node->op, node->attrs, present);
    return instruction;
}

static td_status shape_of_chain(td_call *call) {
    return broadcast_inputs(call, td_dtype_from_onnx(td_attr_int(call->attrs, "to")));
}

static const td_op fused_op[] = {{
    "Elementwise",
    /* Two slots, since the one that picks the kernel cannot mix dtypes. */
    .inputs = {{"first"}, {"others", 0, TD_VARIADIC | TD_OPTIONAL}},
    .outputs = {{"output"}},
    .attrs = {{TD_REQUIRED_ATTR("code", TD_ATTR_INTS)},
              {TD_REQUIRED_ATTR("parameters", TD_ATTR_FLOATS)},
              {TD_REQUIRED_ATTR("to", TD_ATTR_INT)}},
    .flags = TD_OP_INTERNAL,
    TD_FORMULA(COPY, .shape = shape_of_chain),
}};
TD_REGISTER_OPS(fused_op);

td_value *td_emit_chain(td_builder *builder, const td_chain *chain, td_dtype dtype,
                        td_value *const *inputs, size_t input_count) {
    assert(input_count <= TD_CHAIN_INPUTS);
    int64_t code[TD_CHAIN_LENGTH * WORDS];
    double parameters[TD_CHAIN_LENGTH * PARAMETERS];
    size_t word_count = 0, parameter_count = 0;
    for (int i = 0; i < chain->length; i++) {
        const td_instruction *instruction = &chain->code[i];
        code[word_count++] = instruction->formula;
        code[word_count++] = instruction->result;
        for (size_t k = 0; k < TD_COUNT_OF(instruction->operands); k++)
            code[word_count++] = instruction->operands[k];
        parameters[parameter_count++] = instruction->alpha;
        parameters[parameter_count++] = instruction->beta;
    }
    return td_emit(builder, fused_op->name,
                   TD_ATTRS(TD_INTS("code", code, word_count),
                            TD_REALS("parameters", parameters, parameter_count),
                            TD_INT("to", td_dtype_to_onnx(dtype))),
                   inputs, input_count);
}

void td_chain_of(const td_call *call, td_chain *chain) {
    if (call->op != fused_op) {
        unsigned present = 0;
        for (size_t i = 0; i < call->input_count; i++)
            present |= call->inputs[i] ? 1U << i : 0;
        chain->length = 1;
        set_instruction(chain->code, call->op, call->attrs, present);
        return;
    }
    td_ints code = td_attr_ints(call->attrs, "code");
    const double *parameter = td_attr_floats(call->attrs, "parameters").items;
    chain->length = 0;
    for (const int64_t *word = code.items; word < code.items + code.count; word += WORDS) {
        chain->code[chain->length++] = (td_instruction){
            .formula = (td_formula)word[0],
            .result = (int)word[1],
            .operands = {(int)word[2], (int)word[3], (int)word[4]},
            .alpha = parameter[0],
            .beta = parameter[1],
        };
        parameter += PARAMETERS;
    }
}

td_dtype td_chain_dtype(const td_call *call) {
    if (call->op == fused_op)
        return TD_FLOAT32;
    td_dtype dtype = call->inputs[call->op->dtype_slot]->dtype;
    if (!td_dtype_in(dtype, TD_INTEGERS))
        return dtype == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32;
    /* Only Pow may mix an integer with a float, which is its last input. */
    const td_tensor *exponent = call->inputs[call->input_count - 1];
    if (exponent && td_dtype_in(exponent->dtype, TD_FLOATS))
        return TD_FLOAT64;
    return dtype == TD_UINT64 ? TD_UINT64 : TD_INT64;
}

/* An input's size along an axis of the output. */
static int64_t size_along(const td_tensor *input, int axis, int rank) {
    int own = input ? axis - (rank - input->shape.rank) : -1;
    return own < 0 ? 1 : input->shape.sizes[own];
}

void td_broadcast_walk_of(const td_call *call, td_broadcast_walk *walk) {
    const td_shape *shape = &call->outputs[0]->shape;
    unsigned moving[TD_MAX_RANK]; /* along each merged axis, a bit for each input that has it */
    int rank = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->sizes[axis] == 1)
            continue;
        unsigned inputs = 0;
        for (size_t i = 0; i < call->input_count; i++)
            inputs |= size_along(call->inputs[i], axis, shape->rank) == 1 ? 0 : 1U << i;
        if (rank == 0 || moving[rank - 1] != inputs) {
            moving[rank] = inputs;
            walk->sizes[rank++] = 1;
        }
        walk->sizes[rank - 1] *= shape->sizes[axis];
    }
    if (rank == 0) {
        moving[rank] = 0;
        walk->sizes[rank++] = 1;
    }
    walk->rank = rank;
    for (size_t i = 0; i < call->input_count; i++) {
        int64_t stride = 1;
        for (int axis = rank - 1; axis >= 0; axis--) {
            bool moves = moving[axis] >> i & 1;
            walk->strides[i][axis] = moves ? stride : 0;
            stride *= moves ? walk->sizes[axis] : 1;
        }
    }
}
