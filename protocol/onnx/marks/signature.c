#include "protocol/onnx/marks/export.h"

#include <string.h>

#define SIGNATURE "pkg.torch.export.ExportedProgram.graph_signature"
#define KIND "pkg.torch.export.graph_signature.InputSpec.kind"
#define PLACEHOLDER "pkg.torch.onnx.original_node_name"
#define FOLDED_FROM "pkg.onnxscript.optimizer.folded_from"

td_torch_tensor *td_export_tensor_at(const td_torch_export *export, size_t index) {
    return ((td_torch_tensor **)export->tensors.items)[index];
}

td_torch_tensor *td_export_argument(const td_torch_export *export, const char *argument) {
    const char *name = td_fx_operand(argument);
    return name ? td_map_get(&export->by_placeholder, name) : NULL;
}

void td_export_bind(td_torch_tensor *tensor, td_onnx_variable *variable) {
    tensor->variable = variable;
    if (variable)
        variable->tensor = tensor;
}

bool td_export_is_erased(const td_torch_export *export, const char *name) {
    return !td_map_get(&export->by_placeholder, name) && !td_map_get(&export->arguments, name) &&
           !td_map_get(&export->calls_by_name, name) && !td_editor_defines(export->editor, name);
}

td_node_desc *td_call_node_at(const td_fx_call *call, size_t index) {
    return ((td_node_desc **)call->nodes.items)[index];
}

td_fx_call *td_export_call_of(const td_torch_export *export, const td_node_desc *node) {
    return ((td_fx_call **)export->importer->node_calls.items)[node - export->editor->nodes];
}

td_status td_export_lose(td_torch_export *export, const td_fx_call *call, const char *name,
                         const char *cause) {
    /* Which output is read is not known if there are several. */
    const td_node_desc *last = td_call_node_at(call, call->nodes.count - 1);
    const char *value = last->outputs.count == 1 ? last->outputs.names[0] : NULL;
    return td_editor_add_mark(export->editor, (td_mark){name, TD_MARK_LOST, value, cause});
}

/* A buffer that is not persistent is in no state_dict, and so is a constant to a checkpoint. */
static td_status add_tensor(td_torch_export *export, td_fx_spec spec) {
    td_onnx_importer *importer = export->importer;
    if (!spec.target || !td_editor_fits_name(spec.target) ||
        !td_fx_is_among(spec.kind, "PARAMETER BUFFER CONSTANT_TENSOR") ||
        td_map_get(&export->by_placeholder, spec.name) || td_map_get(&export->by_name, spec.target))
        return TD_OK;
    td_torch_tensor *tensor = td_arena_alloc(importer->arena, 1, sizeof *tensor, importer->error);
    if (!tensor)
        return TD_RESOURCE_EXHAUSTED;
    tensor->name = spec.target;
    tensor->kind = TD_MARK_CONSTANT;
    if (strcmp(spec.kind, "PARAMETER") == 0)
        tensor->kind = TD_MARK_PARAMETER;
    else if (strcmp(spec.kind, "BUFFER") == 0 && spec.is_persistent)
        tensor->kind = TD_MARK_BUFFER;
    td_export_bind(tensor, td_editor_variable(export->editor, tensor->name));
    TD_TRY(td_onnx_append(importer, &export->tensors, (const void *)&tensor, sizeof(void *)));
    TD_TRY(td_map_put(&export->by_name, tensor->name, tensor, importer->error));
    return td_map_put(&export->by_placeholder, spec.name, tensor, importer->error);
}

static td_status read_spec(td_torch_export *export, char *line) {
    td_onnx_importer *importer = export->importer;
    td_fx_spec spec;
    if (!td_fx_parse_spec(line, &spec))
        return TD_OK;
    if (strcmp(spec.kind, "USER_INPUT") == 0)
        return td_map_put(&export->arguments, spec.name, (void *)spec.name, importer->error);
    if (strcmp(spec.kind, "USER_OUTPUT") == 0)
        return td_onnx_append(importer, &export->results, (const void *)&spec.name, sizeof(char *));
    td_torch_tensor *tensor = spec.target ? td_map_get(&export->by_name, spec.target) : NULL;
    if (tensor && td_fx_is_among(spec.kind, "BUFFER_MUTATION PARAMETER_MUTATION"))
        tensor->new_value = spec.name;
    return add_tensor(export, spec);
}

/* Each value that is still there says its kind too, which serves if the signature is gone. */
static td_status read_kind(td_torch_export *export, const Td__Onnx__Port *port, const char *name) {
    td_fx_spec spec = {.target = name, .is_persistent = true};
    TD_TRY(td_onnx_text(export->importer, td_onnx_metadata(port->metadata, port->n_metadata, KIND),
                        &spec.kind));
    TD_TRY(td_onnx_text(export->importer,
                        td_onnx_metadata(port->metadata, port->n_metadata, PLACEHOLDER),
                        &spec.name));
    if (strcmp(spec.kind, "USER_INPUT") == 0)
        return td_map_put(&export->arguments, spec.name, (void *)name, export->importer->error);
    td_torch_tensor *tensor = td_map_get(&export->by_placeholder, spec.name);
    td_onnx_variable *variable = td_editor_variable(export->editor, name);
    if (tensor && !tensor->variable && variable && !variable->tensor) /* It was renamed. */
        td_export_bind(tensor, variable);
    return add_tensor(export, spec);
}

static td_status read_ports(td_torch_export *export, Td__Onnx__Port *const *ports, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const Td__Onnx__Port *port = ports[i];
        const char *name;
        TD_TRY(td_onnx_text(export->importer, port->name, &name));
        TD_TRY(td_map_put(&export->ports, name, ports[i], export->importer->error));
        if (port->n_metadata == 0 || !td_editor_fits_name(name))
            continue;
        TD_TRY(read_kind(export, port, name));
        td_onnx_variable *variable = td_editor_variable(export->editor, name);
        if (variable)
            TD_TRY(td_fx_parse_names(
                export->importer, td_onnx_metadata(port->metadata, port->n_metadata, FOLDED_FROM),
                &variable->folded_from));
    }
    return TD_OK;
}

/* The keys that tensord's own clients add, for what only the module knows. */

static td_status read_frozen(td_torch_export *export, char *name) {
    td_torch_tensor *tensor = td_map_get(&export->by_name, name);
    if (tensor && tensor->kind == TD_MARK_PARAMETER)
        tensor->kind = TD_MARK_BUFFER;
    return TD_OK;
}

static td_status read_alias(td_torch_export *export, char *line) {
    const char *name = strsep(&line, "=");
    if (!line)
        return TD_OK;
    td_torch_tensor *tensor = td_map_get(&export->by_name, name);
    if (!tensor)
        return td_editor_add_mark(export->editor, (td_mark){name, TD_MARK_ALIAS, line});
    tensor->alias_of = line;
    return TD_OK;
}

static td_status read_lost(td_torch_export *export, char *line) {
    const char *value = strsep(&line, "=");
    return td_editor_add_mark(export->editor, (td_mark){value, TD_MARK_LOST, value, line});
}

static td_status read_lines(td_torch_export *export, const Td__Onnx__Graph *message,
                            const char *key, td_status (*read_line)(td_torch_export *, char *)) {
    td_onnx_list lines = {0};
    TD_TRY(td_fx_split_lines(
        export->importer, td_onnx_metadata(message->metadata, message->n_metadata, key), &lines));
    for (size_t i = 0; i < lines.count; i++)
        TD_TRY(read_line(export, ((char **)lines.items)[i]));
    return TD_OK;
}

/* Such as `zeros_like(w)`, which holds nothing of `w` but its shape. */
static bool is_only_shaped_like(const td_onnx_variable *variable) {
    return !td_dtype_in(variable->value.dtype, TD_FLOATS) ||
           td_fx_is_named_after(variable->name, "zeros_like ones_like full_like empty_like "
                                                "new_zeros new_ones new_full new_empty");
}

static td_status index_folded(td_torch_export *export, td_onnx_variable *variable) {
    for (size_t i = 0; i < variable->folded_from.count; i++) {
        const char *name = variable->folded_from.items[i];
        TD_TRY(td_map_put(&export->folded, name, variable, export->importer->error));
        td_torch_tensor *tensor = td_map_get(&export->by_name, name);
        if (!tensor)
            continue;
        tensor->is_used = true;
        if (tensor->kind == TD_MARK_PARAMETER && !is_only_shaped_like(variable))
            variable->is_folded_parameter = true;
    }
    return TD_OK;
}

td_status td_export_read_signature(td_torch_export *export, const Td__Onnx__Graph *message) {
    TD_TRY(read_lines(export, message, SIGNATURE, read_spec));
    TD_TRY(read_ports(export, message->inputs, message->n_inputs));
    TD_TRY(read_ports(export, message->values, message->n_values));
    TD_TRY(read_ports(export, message->outputs, message->n_outputs));
    TD_TRY(read_lines(export, message, "tensord.frozen", read_frozen));
    TD_TRY(read_lines(export, message, "tensord.aliases", read_alias));
    TD_TRY(read_lines(export, message, "tensord.lost", read_lost));
    for (size_t i = 0; i < export->editor->variables.count; i++)
        TD_TRY(index_folded(export, td_editor_variable_at(export->editor, i)));
    return TD_OK;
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
    if (variable->stand_in_readers > 0)
        return TD_MARK_PARAMETER;
    /* A checkpoint of the parameters alone would leave it stale, and so is not complete. */
    return variable->is_folded_parameter ? TD_MARK_BUFFER : TD_MARK_CONSTANT;
}

td_status td_export_write_marks(td_torch_export *export) {
    td_onnx_editor *editor = export->editor;
    for (size_t i = 0; i < editor->variables.count; i++) {
        td_onnx_variable *variable = td_editor_variable_at(editor, i);
        if (!variable->mark.name)
            td_editor_set_kind(variable, kind_of(variable));
    }
    for (size_t i = 0; i < export->tensors.count; i++) {
        const td_torch_tensor *tensor = td_export_tensor_at(export, i);
        TD_TRY(mark_mutation(export, tensor));
        if (tensor->variable || tensor->is_used)
            continue;
        td_mark_kind kind = tensor->alias_of ? TD_MARK_ALIAS : TD_MARK_UNUSED;
        TD_TRY(td_editor_add_mark(editor, (td_mark){tensor->name, kind, tensor->alias_of}));
    }
    return TD_OK;
}
