#include "protocol/onnx/marks/export.h"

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

td_status td_export_mark_lost(td_torch_export *export, const td_fx_call *call, const char *name,
                              const char *cause) {
    /* Which output is read is not known if there are several. */
    const td_node_desc *last = td_call_node_at(call, call->nodes.count - 1);
    const char *value = last->outputs.count == 1 ? last->outputs.names[0] : NULL;
    return td_editor_add_mark(export->editor, (td_mark){name, TD_MARK_LOST, value, cause});
}
