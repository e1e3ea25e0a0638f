/* A model's local functions. An ONNX function takes attributes, which its nodes refer to by name,
 * and a function of a description takes none. So a call that gives attributes gets an instance of
 * its own: the body is read again, with the references filled in. The other calls share one. */
#include "protocol/onnx/importer.h"

/* Stops a small file whose functions each call the next many times. */
#define MAX_INSTANCES 50000

typedef struct {
    const Td__Onnx__Function *message;
    const char *shared_instance; /* its name, once it is made */
    bool in_progress;
} definition;

td_status td_onnx_define_function(td_onnx_importer *importer, td_onnx_bytes bytes) {
    Td__Onnx__Function *message;
    const char *name;
    TD_TRY(td_onnx_unpack(importer, &td__onnx__function__descriptor, bytes, &message));
    TD_TRY(
        td_onnx_qualified_name(importer, message->domain, message->name, message->overload, &name));
    if (td_map_get(&importer->definitions, name))
        return TD_FAIL(importer->error, TD_INVALID_ARGUMENT, "function '%s' is defined twice",
                       name);
    definition *function = td_arena_copy(importer->arena, &(definition){message}, 1,
                                         sizeof *function, importer->error);
    if (!function)
        return TD_RESOURCE_EXHAUSTED;
    return td_map_put(&importer->definitions, name, function, importer->error);
}

static td_status bind_arguments(td_onnx_importer *importer, const Td__Onnx__Function *message,
                                int64_t opset, const td_onnx_mutable_node *call,
                                td_map *arguments) {
    td_attr *defaults =
        td_arena_alloc(importer->arena, message->n_defaults, sizeof *defaults, importer->error);
    if (!defaults)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < message->n_defaults; i++) {
        TD_TRY(td_onnx_attribute(importer, &(td_onnx_scope){opset}, message->defaults[i],
                                 &defaults[i]));
        TD_TRY(td_map_put(arguments, defaults[i].name, &defaults[i], importer->error));
    }
    for (td_attr *attr = call->attrs; attr->name; attr++) {
        /* The graph's captured names would be looked up in the function, and not in the caller. */
        if (attr->type == TD_ATTR_GRAPH)
            return TD_FAIL(importer->error, TD_UNSUPPORTED,
                           "passing a graph to a function, as '%s' to '%s', is not supported",
                           attr->name, call->op);
        TD_TRY(td_map_put(arguments, attr->name, attr, importer->error));
    }
    return TD_OK;
}

static td_status name_ports(td_onnx_importer *importer, const td_onnx_bytes *names, size_t count,
                            const td_port **result) {
    td_port *ports = td_arena_alloc(importer->arena, count, sizeof *ports, importer->error);
    if (!ports)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        TD_TRY(td_onnx_text(importer, names[i], &ports[i].name));
    *result = ports;
    return TD_OK;
}

static td_status read_body(td_onnx_importer *importer, const Td__Onnx__Function *message,
                           const td_onnx_mutable_node *call, td_map *arguments,
                           td_graph_desc *graph) {
    td_onnx_scope scope = {importer->model_opset, arguments};
    TD_TRY(td_onnx_opset(importer, message->opsets, message->n_opsets, &scope.opset));
    TD_TRY(bind_arguments(importer, message, scope.opset, call, arguments));
    TD_TRY(name_ports(importer, message->inputs, message->n_inputs, &graph->inputs));
    TD_TRY(name_ports(importer, message->outputs, message->n_outputs, &graph->outputs));
    graph->input_count = message->n_inputs;
    graph->output_count = message->n_outputs;
    return td_onnx_nodes(importer, &scope, message->nodes, message->n_nodes, graph);
}

static td_status instantiate(td_onnx_importer *importer, definition *function,
                             const td_onnx_mutable_node *call, const char **name) {
    if (function->in_progress)
        return TD_FAIL(importer->error, TD_INVALID_ARGUMENT, "function '%s' calls itself",
                       call->op);
    if (importer->functions.count >= MAX_INSTANCES)
        return TD_FAIL(importer->error, TD_RESOURCE_EXHAUSTED,
                       "the model's functions need more than the limit of %d instances",
                       MAX_INSTANCES);
    td_graph_desc *graph = td_arena_alloc(importer->arena, 1, sizeof *graph, importer->error);
    *name = call->attr_count == 0 ? call->op
                                  : td_arena_printf(importer->arena, importer->error, "%s#%zu",
                                                    call->op, importer->names_made++);
    if (!graph || !*name)
        return TD_RESOURCE_EXHAUSTED;

    td_map arguments = {.account = importer->arena->account};
    function->in_progress = true;
    td_status status = read_body(importer, function->message, call, &arguments, graph);
    function->in_progress = false;
    td_map_clear(&arguments);
    TD_TRY(status);
    td_function_desc instance = {*name, graph};
    return td_onnx_append(importer, &importer->functions, &instance, sizeof instance);
}

td_status td_onnx_call_function(td_onnx_importer *importer, td_onnx_mutable_node *node) {
    definition *function = td_map_get(&importer->definitions, node->op);
    const char *instance = function->shared_instance;
    if (node->attr_count > 0 || !instance)
        TD_TRY(instantiate(importer, function, node, &instance));
    if (node->attr_count == 0)
        function->shared_instance = instance;
    node->op = "Call";
    node->attrs[0] = (td_attr)TD_STRING("function", instance);
    node->attrs[1] = (td_attr){0};
    node->attr_count = 1;
    return TD_OK;
}
