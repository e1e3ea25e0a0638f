/* Makes each node read the tensors that its call names.
 *
 * A table says which argument each input of the common layers stands for. If the node reads
 * another variable there, the optimizer merged the two because they were equal, and the tensor is
 * a copy of that variable. If it transposed or reshaped a weight ahead of time, the result is
 * trained in the weight's place, which is equivalent as updates go element by element. */
#include "protocol/onnx/marks/export.h"

#include <string.h>

typedef enum { UNKNOWN, AS_IS, TRANSPOSED, RESHAPED } arrangement;

typedef struct {
    arrangement how;
    size_t argument;
} operand;

enum { MOST_INPUTS = 5, WEIGHT = 1, BIAS = 2 };

#define CONVOLUTIONS                                                                               \
    "conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d"
#define BATCH_NORMS                                                                                \
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "   \
    "_native_batch_norm_legit_no_training"
// clang-format off
#define ARG(position) {AS_IS, position}

static const struct {
    const char *calls, *nodes;
    operand inputs[MOST_INPUTS];
} layers[] = {
    {"linear", "Gemm", {ARG(0), ARG(1), ARG(2)}},
    {"linear", "MatMul", {ARG(0), {TRANSPOSED, 1}}},
    {"linear", "Add", {{UNKNOWN}, ARG(2)}},
    {"addmm", "Gemm", {ARG(1), ARG(2), ARG(0)}},
    {CONVOLUTIONS, "Conv ConvTranspose", {ARG(0), ARG(1), ARG(2)}},
    {BATCH_NORMS, "BatchNormalization", {ARG(0), ARG(1), ARG(2), ARG(3), ARG(4)}},
    {"instance_norm", "InstanceNormalization", {ARG(0), ARG(1), ARG(2)}},
    {"layer_norm native_layer_norm", "LayerNormalization", {ARG(0), ARG(2), ARG(3)}},
    {"rms_norm", "RMSNormalization", {ARG(0), ARG(2)}},
    {"group_norm", "GroupNormalization", {ARG(0), ARG(2), ARG(3)}},
    {"group_norm", "Mul", {{UNKNOWN}, {RESHAPED, 2}}},
    {"group_norm", "Add", {{UNKNOWN}, {RESHAPED, 3}}},
    {"prelu", "PRelu", {ARG(0), {RESHAPED, 1}}},
    {"embedding", "Gather", {ARG(0), ARG(1)}},
    {"add", "Add", {ARG(0), ARG(1)}},
    {"sub", "Sub", {ARG(0), ARG(1)}},
    {"mul", "Mul", {ARG(0), ARG(1)}},
    {"div", "Div", {ARG(0), ARG(1)}},
    {"pow", "Pow", {ARG(0), ARG(1)}},
    {"matmul mm bmm", "MatMul", {ARG(0), ARG(1)}},
};
// clang-format on

static operand operand_of(const td_fx_call *call, const td_node_desc *node, size_t position) {
    if (position >= MOST_INPUTS)
        return (operand){UNKNOWN};
    bool is_scaled = strcmp(td_fx_argument(call, TD_FX_MAX_ARGUMENTS, "alpha"), "None") != 0 &&
                     td_fx_is_among(call->op, "add sub");
    for (size_t i = 0; !is_scaled && i < TD_COUNT_OF(layers); i++)
        if (td_fx_is_among(node->op, layers[i].nodes) && td_fx_is_among(call->op, layers[i].calls))
            return layers[i].inputs[position];
    return (operand){UNKNOWN};
}

const char *td_argument_of_input(const td_fx_call *call, const td_node_desc *node,
                                 size_t position) {
    operand found = operand_of(call, node, position);
    return found.how == AS_IS ? td_fx_argument(call, found.argument, NULL) : NULL;
}

/* One input of one node, which is a variable. */
typedef struct {
    td_torch_export *export;
    const td_fx_call *call;
    td_node_desc *node;
    size_t position;
    td_onnx_variable *variable;

    /* Whether any of the call's operands may hide a tensor, and whether any is an erased detach. */
    bool may_hide_any, detaches_any;
} node_input;

static bool has_at_most(const td_onnx_variable *variable, int64_t elements) {
    return td_shape_count(&variable->value.shape) <= elements;
}

static bool could_be_merged(const td_onnx_variable *a, const td_onnx_variable *b) {
    return a == b || (has_at_most(a, TD_LARGEST_MERGED) && td_literal_equals(&a->value, &b->value));
}

static td_status read_instead(const node_input *input, td_torch_tensor *tensor,
                              td_onnx_variable *variable) {
    tensor->last_reader = input->call;
    if (variable == tensor->rearranged)
        variable->rearranged_readers++;
    if (variable == input->variable)
        return TD_OK;
    input->variable->is_replaced = !input->variable->tensor;
    return td_editor_set_input(input->export->editor, input->node, input->position, variable->name);
}

static td_status restore_merged(const node_input *input, td_torch_tensor *tensor) {
    if (!tensor->variable && !tensor->rearranged &&
        has_at_most(input->variable, TD_LARGEST_MERGED) && !input->variable->is_folded_parameter) {
        td_onnx_variable *copy;
        TD_TRY(td_editor_add_copy(input->export->editor, tensor->name, input->variable, &copy));
        td_export_bind(tensor, copy);
        tensor->is_merged = true;
        if (input->variable->tensor)
            input->variable->tensor->is_merged = true;
    }
    return tensor->variable && could_be_merged(input->variable, tensor->variable)
               ? read_instead(input, tensor, tensor->variable)
               : TD_OK;
}

/* The file holds both the weight and its transpose, as happens with a tied weight. */
static td_status restore_transpose(const node_input *input, td_torch_tensor *tensor) {
    if (!has_at_most(input->variable, TD_LARGEST_FOLDED) ||
        !td_literal_equals_transposed(&input->variable->value, &tensor->variable->value))
        return TD_OK;
    tensor->last_reader = input->call;
    return td_editor_insert_transpose(input->export->editor, input->node, input->position,
                                      tensor->variable);
}

/* Whether the tensor is the only one that the variable was computed from. */
static bool is_folded_from(const node_input *input, const td_torch_tensor *tensor) {
    enum { MOST_SOURCES = 8 }; /* the others are a reshape's sizes */
    td_strings sources = input->variable->folded_from;
    bool found = false;
    for (size_t i = 0; i < sources.count && sources.count <= MOST_SOURCES; i++) {
        const td_torch_tensor *source = td_map_get(&input->export->by_name, sources.items[i]);
        if (source && source != tensor)
            return false;
        found |= source == tensor;
    }
    return found;
}

static td_status find_rearranged(const node_input *input, td_torch_tensor *tensor) {
    tensor->arranged_by = input->call->op;
    if (is_folded_from(input, tensor)) {
        tensor->rearranged = input->variable;
        return TD_OK;
    }
    if (!has_at_most(input->variable, TD_LARGEST_MERGED))
        return TD_OK;
    tensor->is_merged = true;
    td_onnx_importer *importer = input->export->importer;
    const char *name = td_arena_printf(importer->arena, importer->error, "%s#folded", tensor->name);
    if (!name)
        return TD_RESOURCE_EXHAUSTED;
    return td_editor_add_copy(input->export->editor, name, input->variable, &tensor->rearranged);
}

static td_status restore_rearranged(const node_input *input, td_torch_tensor *tensor,
                                    arrangement how) {
    if (tensor->variable && how == TRANSPOSED)
        return restore_transpose(input, tensor);
    if (tensor->variable)
        return could_be_merged(input->variable, tensor->variable)
                   ? read_instead(input, tensor, tensor->variable)
                   : TD_OK;
    if (!tensor->rearranged)
        TD_TRY(find_rearranged(input, tensor));
    return tensor->rearranged && strcmp(tensor->arranged_by, input->call->op) == 0 &&
                   could_be_merged(input->variable, tensor->rearranged)
               ? read_instead(input, tensor, tensor->rearranged)
               : TD_OK;
}

/* An LSTM's or GRU's weights are PyTorch's with the gates in another order, and joined. */
static bool is_recurrent_weight(const node_input *input) {
    return td_fx_is_among(input->node->op, "LSTM GRU") &&
           td_fx_is_among(input->call->op, "lstm gru") && input->position >= 1 &&
           input->position <= 3 && input->variable->is_folded_parameter;
}

static void adopt_recurrent_weight(const node_input *input) {
    enum { MOST_SOURCES = 256 }; /* nearly all are the bounds of slices */
    td_strings sources = input->variable->folded_from;
    bool is_sole_copy = sources.count <= MOST_SOURCES;
    for (size_t i = 0; is_sole_copy && i < sources.count; i++) {
        td_torch_tensor *tensor = td_map_get(&input->export->by_name, sources.items[i]);
        if (!tensor)
            continue;
        is_sole_copy = tensor->kind == TD_MARK_PARAMETER && !tensor->variable &&
                       (!tensor->rearranged || tensor->rearranged == input->variable);
        if (is_sole_copy) {
            tensor->rearranged = input->variable;
            tensor->arranged_by = input->call->op;
            tensor->last_reader = input->call;
        }
    }
    input->variable->rearranged_readers += is_sole_copy;
}

static bool changes_in_training(const td_onnx_variable *variable) {
    const td_torch_tensor *tensor = variable->tensor;
    return tensor ? tensor->kind == TD_MARK_PARAMETER || tensor->new_value
                  : variable->is_folded_parameter;
}

/* Whether an operand of that name may have been a tensor of the module, seen through erased nodes.
 */
static bool may_hide_tensor(const td_torch_export *export, const char *name) {
    return td_export_is_erased(export, name) &&
           !td_fx_is_named_after(name, "scalar_tensor_default scalar_tensor zeros ones full "
                                       "zeros_like ones_like full_like detach");
}

/* The node reads a variable that its call does not name. Either the call had a constant, which the
 * optimizer merged with this equal variable, or it reads the variable through erased nodes. If it
 * is certainly a constant, the node gets a copy that does not train. If it may be either, the
 * variable is marked as lost. */
static td_status restore_constant(const node_input *input, const char *argument) {
    td_torch_export *export = input->export;
    const char *name = argument ? td_fx_operand(argument) : NULL;
    bool is_literal = argument && !name;
    if (!changes_in_training(input->variable) || !has_at_most(input->variable, TD_LARGEST_MERGED))
        return TD_OK;
    if (!is_literal && !input->variable->tensor) /* export.c checks what was folded */
        return TD_OK;
    /* If it is not known which argument this input stands for, any of the call's may be it. */
    bool may_be_detached = !argument && input->detaches_any;
    bool may_be_hidden = !argument && input->may_hide_any;
    if (name) {
        may_be_detached = td_fx_is_named_after(name, "detach");
        may_be_hidden = may_hide_tensor(export, name);
    }
    if (may_be_detached || (!argument && input->call->is_rewritten))
        return TD_OK;
    if (may_be_hidden)
        return td_export_mark_lost(export, input->call, input->variable->name,
                                   TD_OPTIMIZER_DAMAGE("may have merged it with an equal tensor"));
    input->variable->is_replaced = !input->variable->tensor;
    return td_editor_insert_copy(export->editor, input->node, input->position);
}

static td_status restore_input(const node_input *input) {
    if (is_recurrent_weight(input)) {
        adopt_recurrent_weight(input);
        return TD_OK;
    }
    operand expected = operand_of(input->call, input->node, input->position);
    const char *argument =
        expected.how != UNKNOWN ? td_fx_argument(input->call, expected.argument, NULL) : NULL;
    td_torch_tensor *tensor = argument ? td_export_argument(input->export, argument) : NULL;
    if (tensor && expected.how == AS_IS)
        return restore_merged(input, tensor);
    if (tensor && tensor->kind == TD_MARK_PARAMETER)
        return restore_rearranged(input, tensor, expected.how);
    if (tensor) /* A rearranged buffer is treated as a literal. */
        argument = "None";

    tensor = input->variable->tensor;
    if (!argument && tensor && td_map_get(&input->export->operands, tensor->name)) {
        tensor->last_reader = input->call;
        return TD_OK;
    }
    return restore_constant(input, argument);
}

/* 0 if the weight does not tell. */
static int64_t count_output_channels(const td_node_desc *node, const td_shape *weight) {
    if (weight->rank < 2 || td_shape_count(weight) == 0)
        return 0;
    if (td_desc_is(node, "Gemm"))
        return weight->sizes[td_desc_int(node, "transB", 0) ? 0 : 1];
    if (td_desc_is(node, "Conv"))
        return weight->sizes[0];
    int64_t groups = td_desc_int(node, "group", 1);
    return groups > 0 && groups <= weight->sizes[0] ? weight->sizes[1] * groups : 0;
}

/* The optimizer removes a bias that is all zeros. */
static td_status restore_bias(td_torch_export *export, const td_fx_call *call, td_node_desc *node) {
    if (!call->is_rewritten || !td_fx_is_among(node->op, "Gemm Conv ConvTranspose") ||
        *td_desc_input(node, BIAS))
        return TD_OK;
    const char *argument = td_argument_of_input(call, node, BIAS);
    td_torch_tensor *bias = argument ? td_export_argument(export, argument) : NULL;
    const td_onnx_variable *weight =
        td_editor_variable(export->editor, td_desc_input(node, WEIGHT));
    if (!bias || bias->variable || bias->rearranged || !weight ||
        !td_dtype_in(weight->value.dtype, TD_ALL_DTYPES))
        return TD_OK;
    td_onnx_variable *zeros;
    TD_TRY(td_editor_add_vector(export->editor, bias->name, weight->value.dtype,
                                count_output_channels(node, &weight->value.shape), 0, &zeros));
    if (!zeros)
        return TD_OK;
    td_export_bind(bias, zeros);
    bias->last_reader = call;
    TD_TRY(td_editor_add_mark(export->editor, (td_mark){zeros->name, TD_MARK_ADDED}));
    return td_editor_set_input(export->editor, node, BIAS, zeros->name);
}

td_status td_export_restore_operands(td_torch_export *export, const td_fx_call *call) {
    node_input input = {export, call};
    for (size_t i = 0; i < call->operands.count; i++) {
        const char *name = call->operands.items[i];
        input.may_hide_any |= may_hide_tensor(export, name);
        input.detaches_any |=
            td_fx_is_named_after(name, "detach") && td_export_is_erased(export, name);
    }
    for (size_t i = 0; i < call->nodes.count; i++) {
        input.node = td_call_node_at(call, i);
        for (input.position = 0; input.position < input.node->inputs.count; input.position++) {
            input.variable =
                td_editor_variable(export->editor, input.node->inputs.names[input.position]);
            if (input.variable)
                TD_TRY(restore_input(&input));
        }
        TD_TRY(restore_bias(export, call, input.node));
    }
    return TD_OK;
}
