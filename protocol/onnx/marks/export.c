/* First each call is repaired, in the order of the file. Then come the checks that need the whole
 * graph: constants that were folded from parameters, tied weights, and calls that the optimizer
 * erased together with all their nodes. Last, each variable and tensor gets its mark. */
#include "protocol/onnx/marks/export.h"

#include "protocol/base/text.h"

#include <string.h>

#define LOST_PARAMETER TD_OPTIMIZER_DAMAGE("merged, folded or deleted it")

static td_fx_call *call_at(const td_torch_export *export, size_t index) {
    return ((td_fx_call **)export->calls.items)[index];
}

static td_status gather_calls(td_torch_export *export) {
    td_onnx_importer *importer = export->importer;
    for (size_t i = 0; i < export->editor->node_count; i++) {
        td_node_desc *node = &export->editor->nodes[i];
        td_fx_call *call = td_export_call_of(export, node);
        if (!call && td_fx_is_among(node->op, "DequantizeLinear MatMulInteger ConvInteger "
                                              "QLinearMatMul QLinearConv"))
            export->is_quantized = true;
        /* A Constant that others share stays when the rest of its call is erased. */
        if (!call || td_desc_is(node, "Constant"))
            continue;
        if (call->nodes.count == 0)
            TD_TRY(td_onnx_append(importer, &export->calls, (const void *)&call, sizeof(void *)));
        if (call->nodes.count == 0 && call->name)
            TD_TRY(td_map_put(&export->calls_by_name, call->name, call, importer->error));
        TD_TRY(td_onnx_append(importer, &call->nodes, (const void *)&node, sizeof(void *)));
    }
    return TD_OK;
}

/* Lists the call's operands under the names that they would have in the file. */
static td_status index_operands(td_torch_export *export, const td_fx_call *call) {
    td_map_clear(&export->operands);
    for (size_t i = 0; i < call->operands.count; i++) {
        const char *name = call->operands.items[i];
        td_torch_tensor *tensor = td_map_get(&export->by_placeholder, name);
        const char *input = td_map_get(&export->arguments, name);
        if (tensor) {
            tensor->is_used = true;
            name = tensor->name;
        }
        TD_TRY(
            td_map_put(&export->operands, input ? input : name, export, export->importer->error));
    }
    return TD_OK;
}

/* Whether the call may read a variable other than through its own nodes' inputs: in a subgraph, or
 * through a node that it shares with an earlier call, as two calls of a layer share a Transpose. */
static bool reads_indirectly(const td_torch_export *export, const td_fx_call *call) {
    for (size_t i = 0; i < call->nodes.count; i++) {
        const td_node_desc *node = td_call_node_at(call, i);
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                return true;
        for (size_t k = 0; k < node->inputs.count; k++) {
            const td_node_desc *producer =
                td_editor_producer(export->editor, node->inputs.names[k]);
            const td_fx_call *other = producer ? td_export_call_of(export, producer) : NULL;
            if (other && other != call && strcmp(other->op, call->op) == 0 &&
                td_starts_with(node->inputs.names[k], "val_"))
                return true;
        }
    }
    return false;
}

/* Whoever quantizes a file means its layers' weights and static biases to stay as they are. */
static bool was_quantized(const td_torch_export *export, const td_fx_call *call,
                          const td_torch_tensor *tensor) {
    return export->is_quantized && !tensor->variable &&
           (td_fx_is_among(call->op, "linear addmm matmul mm embedding") ||
            td_starts_with(call->op, "conv"));
}

/* Marks each parameter that the call names and its nodes do not read. */
static td_status check_parameters(td_torch_export *export, const td_fx_call *call) {
    if (td_fx_is_among(call->op, "zeros_like ones_like full_like empty_like rand_like randn_like "
                                 "new_zeros new_ones new_full new_empty type_as sym_size"))
        return TD_OK;
    bool is_indirect = reads_indirectly(export, call);
    for (size_t i = 0; i < call->operands.count; i++) {
        const char *name = call->operands.items[i];
        const td_torch_tensor *tensor = td_map_get(&export->by_placeholder, name);
        if (!tensor && td_starts_with(name, "p_") && td_export_is_erased(export, name))
            TD_TRY(td_export_mark_lost(export, call, name, LOST_PARAMETER));
        if (tensor && tensor->kind == TD_MARK_PARAMETER && tensor->last_reader != call &&
            !(is_indirect && tensor->variable) && !was_quantized(export, call, tensor))
            TD_TRY(td_export_mark_lost(export, call, tensor->name, LOST_PARAMETER));
    }
    return TD_OK;
}

static td_status restore_call(td_torch_export *export, const td_fx_call *call) {
    if (!call->name) {
        const td_node_desc *node = td_call_node_at(call, 0);
        return td_export_mark_lost(export, call, td_desc_output(node, 0),
                                   "the marks that PyTorch left on its node cannot be understood");
    }
    TD_TRY(index_operands(export, call));
    TD_TRY(td_export_restore_operands(export, call));
    TD_TRY(td_export_restore_edge_cases(export, call));
    TD_TRY(td_export_restore_erased(export, call));
    return check_parameters(export, call);
}

/* The optimizer computes nothing from a large tensor but its transpose. So whatever else is folded
 * from one has only taken its shape or its dtype. */
static bool depends_on_elements(const td_onnx_variable *folded, const td_torch_tensor *tensor) {
    if (!tensor->variable)
        return tensor->rearranged || !td_fx_is_named_after(folded->name, "detach");
    int64_t count = td_shape_count(&tensor->variable->value.shape);
    return count <= TD_LARGEST_FOLDED || count == td_shape_count(&folded->value.shape);
}

/* A variable that was computed from parameters would not follow them as they are trained. */
static td_status check_folded(td_torch_export *export, const td_onnx_variable *variable) {
    if (!variable->is_folded_parameter || variable->readers <= variable->rearranged_readers)
        return TD_OK;
    for (size_t i = 0; i < variable->folded_from.count; i++) {
        const td_torch_tensor *tensor =
            td_map_get(&export->by_name, variable->folded_from.items[i]);
        if (tensor && tensor->kind == TD_MARK_PARAMETER && depends_on_elements(variable, tensor))
            TD_TRY(td_editor_add_mark(export->editor, (td_mark){tensor->name, TD_MARK_LOST,
                                                                variable->name, LOST_PARAMETER}));
    }
    return TD_OK;
}

/* A tied weight is in the file under one name. The other is that of the module that was called. */
static td_status find_aliases(td_torch_export *export, const td_fx_call *call) {
    td_onnx_importer *importer = export->importer;
    td_strings scopes = {0}; /* from the outermost module down to the op */
    for (size_t i = 0; i < call->arguments.count; i++) {
        const td_torch_tensor *tensor = td_export_argument(export, call->arguments.items[i]);
        if (tensor && !scopes.items)
            TD_TRY(td_fx_parse_names(importer, call->scopes, &scopes));
        if (!tensor || scopes.count < 2)
            continue;
        const char *name =
            td_arena_printf(importer->arena, importer->error, "%s.%.100s",
                            scopes.items[scopes.count - 2], td_fx_last_part(tensor->name));
        if (!name)
            return TD_RESOURCE_EXHAUSTED;
        td_torch_tensor *other = td_map_get(&export->by_name, name);
        if (other && !other->is_used && !other->variable && !other->alias_of)
            other->alias_of = tensor->name;
    }
    return TD_OK;
}

static const char *const layer_ops[] = {"linear",   "addmm",      "conv1d",       "conv2d",
                                        "conv3d",   "embedding",  "prelu",        "layer_norm",
                                        "rms_norm", "group_norm", "instance_norm"};

/* The bit of the op in `layer_ops` that a call is named after, or 0. */
static unsigned layer_bit(const char *name) {
    for (size_t i = 0; i < TD_COUNT_OF(layer_ops); i++)
        if (td_fx_is_named_after(name, layer_ops[i]))
            return 1U << i;
    return 0;
}

/* The kinds of call that the optimizer erased whole, leaving nothing that names their operands. */
typedef struct {
    bool arithmetic; /* such as a product with a scalar of 1 */
    unsigned layers; /* that had the same input and equal parameters as another */
} erased_calls;

static void note_erased(const td_torch_export *export, const char *name, erased_calls *found) {
    if (!td_export_is_erased(export, name) || td_map_get(&export->folded, name))
        return;
    found->arithmetic |= td_fx_is_named_after(name, "add sub mul div matmul mm");
    found->layers |= layer_bit(name);
}

static erased_calls find_erased_calls(const td_torch_export *export) {
    erased_calls erased = {0};
    for (size_t i = 0; i < export->calls.count; i++) {
        const td_fx_call *call = call_at(export, i);
        for (size_t k = 0; k < call->operands.count; k++)
            if (!(call->is_rewritten && td_fx_is_batch_norm(call)))
                note_erased(export, call->operands.items[k], &erased);
    }
    for (size_t i = 0; i < export->results.count; i++)
        note_erased(export, ((const char **)export->results.items)[i], &erased);
    return erased;
}

/* The optimizer merges layers that have the same input and equal parameters. So if a layer was
 * erased, any whose parameters were all merged with others may be standing for it too. */
static td_status check_merged_layer(td_torch_export *export, const td_fx_call *call) {
    const td_torch_tensor *first = NULL;
    for (size_t i = 0; i < call->operands.count; i++) {
        const td_torch_tensor *tensor =
            td_map_get(&export->by_placeholder, call->operands.items[i]);
        if (!tensor || tensor->kind != TD_MARK_PARAMETER)
            continue;
        if (!tensor->is_merged)
            return TD_OK;
        if (!first)
            first = tensor;
    }
    if (!first)
        return TD_OK;
    return td_export_mark_lost(export, call, first->name,
                               TD_OPTIMIZER_DAMAGE("may have merged its layer with an equal one"));
}

/* False for the names that PyTorch's layers use, such as "weight", "bias_ih" or "in_proj_bias". */
static bool may_be_scalar(const char *name) {
    const char *part = td_fx_last_part(name);
    bool is_of_layer =
        td_starts_with(part, "weight") || td_starts_with(part, "bias") || strstr(part, "_proj_");
    return part == name || !is_of_layer;
}

/* A parameter that nothing names is unused, unless a call that could have read it was erased. */
static td_status check_unreferenced(td_torch_export *export, erased_calls erased) {
    bool is_stripped = export->calls.count == 0 && !export->is_quantized;
    const char *cause = is_stripped ? "the file lacks it, and its nodes' marks have been removed"
                                    : TD_OPTIMIZER_DAMAGE("may have deleted it");
    for (size_t i = 0; i < export->tensors.count; i++) {
        const td_torch_tensor *tensor = td_export_tensor_at(export, i);
        /* A merged variable whose readers all turned out to mean other tensors does not count. */
        bool is_there = tensor->variable && (tensor->variable->readers > 0 || !tensor->is_merged);
        if (tensor->kind != TD_MARK_PARAMETER || is_there || tensor->is_used || tensor->alias_of)
            continue;
        if (is_stripped || erased.layers || (erased.arithmetic && may_be_scalar(tensor->name)))
            TD_TRY(td_editor_add_mark(export->editor,
                                      (td_mark){tensor->name, TD_MARK_LOST, .cause = cause}));
    }
    return TD_OK;
}

static td_status check_nested(td_torch_export *export, td_onnx_erasable nodes, const char *name) {
    if (!nodes.is_expected || nodes.is_found)
        return TD_OK;
    return td_editor_add_mark(
        export->editor,
        (td_mark){name, TD_MARK_LOST, .cause = TD_OPTIMIZER_DAMAGE("erased it from a branch")});
}

/* The exporter computes a buffer's new value only if the outputs need it too. */
static td_status mark_mutation(td_torch_export *export, const td_torch_tensor *tensor) {
    if (!tensor->new_value || !tensor->is_used || tensor->is_statistic)
        return TD_OK;
    td_onnx_variable *variable = tensor->variable;
    if (variable && tensor->kind != TD_MARK_PARAMETER &&
        td_dtype_in(variable->value.dtype, TD_FLOATS) &&
        td_editor_producer(export->editor, tensor->new_value)) {
        variable->mark = (td_mark){variable->name, TD_MARK_BUFFER, tensor->new_value};
        return TD_OK;
    }
    const char *cause =
        variable ? "the module's forward pass changes it, and the exporter left that out"
                 : TD_OPTIMIZER_DAMAGE("took it for a constant, but the forward pass changes it");
    return td_editor_add_mark(export->editor,
                              (td_mark){tensor->name, TD_MARK_LOST, tensor->name, cause});
}

static td_mark_kind kind_of(const td_onnx_variable *variable) {
    if (variable->tensor)
        return variable->tensor->kind;
    if (variable->rearranged_readers > 0)
        return TD_MARK_PARAMETER;
    /* A checkpoint of the parameters alone would leave it stale, and so is not complete. */
    return variable->is_folded_parameter ? TD_MARK_FROZEN : TD_MARK_CONSTANT;
}

static td_status write_marks(td_torch_export *export) {
    td_onnx_editor *editor = export->editor;
    for (size_t i = 0; i < editor->variables.count; i++) {
        td_onnx_variable *variable = td_editor_variable_at(editor, i);
        if (!variable->mark.name)
            td_editor_set_kind(variable, kind_of(variable));
    }
    for (size_t i = 0; i < export->tensors.count; i++) {
        const td_torch_tensor *tensor = td_export_tensor_at(export, i);
        TD_TRY(mark_mutation(export, tensor));
        if (tensor->rearranged)
            TD_TRY(td_editor_add_mark(
                editor, (td_mark){tensor->rearranged->name, TD_MARK_ORIGIN, tensor->name}));
        if (tensor->variable || tensor->is_used)
            continue;
        td_mark_kind kind = tensor->alias_of ? TD_MARK_ALIAS : TD_MARK_UNUSED;
        TD_TRY(td_editor_add_mark(editor, (td_mark){tensor->name, kind, tensor->alias_of}));
    }
    return TD_OK;
}

static td_status repair_and_mark(td_torch_export *export, const Td__Onnx__Graph *message) {
    TD_TRY(td_export_read_signature(export, message));
    if (export->tensors.count == 0)
        return TD_OK;
    TD_TRY(gather_calls(export));
    for (size_t i = 0; i < export->calls.count; i++)
        TD_TRY(restore_call(export, call_at(export, i)));
    for (size_t i = 0; i < export->editor->variables.count; i++)
        TD_TRY(check_folded(export, td_editor_variable_at(export->editor, i)));
    for (size_t i = 0; i < export->calls.count; i++)
        TD_TRY(find_aliases(export, call_at(export, i)));
    erased_calls erased = find_erased_calls(export);
    TD_TRY(check_unreferenced(export, erased));
    for (size_t i = 0; erased.layers && i < export->calls.count; i++)
        if (erased.layers & layer_bit(call_at(export, i)->op))
            TD_TRY(check_merged_layer(export, call_at(export, i)));
    TD_TRY(check_nested(export, export->importer->nested_detach, "detach"));
    TD_TRY(check_nested(export, export->importer->nested_dropout, "attention's dropout"));
    return write_marks(export);
}

td_status td_mark_export(td_onnx_editor *editor, const Td__Onnx__Graph *message, bool *is_export) {
    td_torch_export export = {editor, editor->importer};
    td_map *maps[] = {&export.by_placeholder, &export.by_name, &export.calls_by_name,
                      &export.arguments,      &export.folded,  &export.ports,
                      &export.operands};
    for (size_t i = 0; i < TD_COUNT_OF(maps); i++)
        maps[i]->account = editor->importer->arena->account;
    td_status status = repair_and_mark(&export, message);
    for (size_t i = 0; i < TD_COUNT_OF(maps); i++)
        td_map_clear(maps[i]);
    *is_export = export.tensors.count > 0;
    return status;
}
