/* Reads the module's tensors from a file's metadata. The graph's signature has a line for each,
 * such as "p_out_weight: PARAMETER target='out.weight'", which gives its placeholder (the name that
 * calls use), its kind, and its name in the state_dict. The metadata of each value adds what the
 * optimizer computed it from, and tensord's own clients add keys that start with "tensord.". */
#include "protocol/onnx/marks/export.h"

#include <string.h>

#define SIGNATURE "pkg.torch.export.ExportedProgram.graph_signature"
#define KIND "pkg.torch.export.graph_signature.InputSpec.kind"
#define PLACEHOLDER "pkg.torch.onnx.original_node_name"
#define FOLDED_FROM "pkg.onnxscript.optimizer.folded_from"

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

/* A value's own metadata gives its kind too, which serves if a tool has dropped the signature. */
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
        tensor->kind = TD_MARK_FROZEN;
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
