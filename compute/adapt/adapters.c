#include "compute/adapt/adapters.h"

#include "protocol/base/text.h"

bool td_is_adapter_name(const char *variable) {
    return td_ends_with(variable, TD_ADAPTER_A) || td_ends_with(variable, TD_ADAPTER_B);
}

bool td_has_adapters(const td_loaded_graph *graph) {
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        if (td_node_is(node, "Lora"))
            return true;
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH && td_has_adapters(td_graph_of(attr)))
                return true;
    }
    return false;
}

static td_status describe(const td_layer *layer, td_arena *arena, td_adapter *adapter,
                          td_error *error) {
    const char *a = layer->adapter->inputs[TD_LORA_A]->name;
    size_t length = strlen(a) - (td_ends_with(a, TD_ADAPTER_A) ? strlen(TD_ADAPTER_A) : 0);
    *adapter = (td_adapter){.module = td_arena_string(arena, a, length, error),
                            .a = a,
                            .b = layer->adapter->inputs[TD_LORA_B]->name,
                            .scale = td_attr_float(layer->adapter->attrs, "scale"),
                            .weight = layer->is_plain ? layer->weight->name : NULL,
                            .is_transposed = layer->is_transposed};
    return adapter->module ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

td_status td_list_adapters(td_job *job, const td_model *model, td_arena *arena,
                           td_adapter **adapters, size_t *count) {
    td_binding *variables = NULL;
    size_t variable_count = 0;
    td_layers layers;
    TD_TRY(td_model_bindings(model, arena, &variables, &variable_count, &job->error));
    TD_TRY(td_find_layers(job, td_model_graph(model), variables, variable_count, arena, &layers));
    *adapters = td_arena_alloc(arena, layers.count, sizeof **adapters, &job->error);
    *count = 0;
    td_map listed = {.account = job->account};
    td_status status = *adapters ? TD_OK : TD_RESOURCE_EXHAUSTED;
    for (const td_layer *layer = layers.items;
         status == TD_OK && layer < layers.items + layers.count; layer++) {
        const char *a = layer->adapter ? layer->adapter->inputs[TD_LORA_A]->name : NULL;
        if (!a || td_map_get(&listed, a))
            continue;
        status = describe(layer, arena, &(*adapters)[(*count)++], &job->error);
        if (status == TD_OK)
            status = td_map_put(&listed, a, &listed, &job->error);
    }
    td_map_clear(&listed);
    return status;
}
