#include "compute/exec/models/loading/packing.h"

#include "compute/graph/builder/driver.h"
#include "compute/plan/constants.h"

static td_format format_for_all(td_builder *builder, const td_value *value) {
    td_format format = td_wanted_format(builder, value->uses[0]);
    for (size_t i = 1; i < value->use_count && format != TD_PLAIN; i++)
        if (td_wanted_format(builder, value->uses[i]) != format)
            return TD_PLAIN;
    return value->is_output ? TD_PLAIN : format;
}

typedef struct {
    const td_model *model;
    td_format *formats;
} choice;

/* A weight is a constant with a variable's name and tensor. It is looked at by its first reader. */
static void choose(td_builder *builder, void *context) {
    const choice *wanted = context;
    const td_loaded_graph *source = &wanted->model->loaded.graph;
    for (size_t i = 0; i < builder->graph.node_count; i++) {
        const td_node *node = builder->graph.nodes[i];
        for (size_t k = 0; k < node->input_count; k++) {
            const td_value *input = node->inputs[k];
            if (!input || !input->constant || !input->name || input->uses[0].node != node)
                continue;
            const td_variable *variable = td_scope_find(wanted->model->variables, input->name);
            const td_value *declared = td_map_get(&source->names, input->name);
            if (variable && variable->value == input->constant)
                wanted->formats[declared->id] = format_for_all(builder, input);
        }
    }
}

td_status td_choose_weight_formats(td_probe *probe, td_arena *arena, const td_format **formats) {
    size_t count = probe->model->loaded.graph.ir.value_count;
    choice wanted = {probe->model,
                     td_arena_alloc(arena, count, sizeof(td_format), probe->builder.error)};
    if (!wanted.formats)
        return TD_RESOURCE_EXHAUSTED;
    *formats = wanted.formats;
    return td_build(&probe->builder, choose, &wanted);
}

td_status td_pack_weights(td_job *job, td_model *model, const td_target *target,
                          const td_format *formats) {
    const td_loaded_graph *graph = &model->loaded.graph;
    for (size_t i = 0; i < graph->variable_count; i++) {
        td_variable *variable = td_scope_find(model->variables, graph->variables[i]->name);
        td_format format = formats[graph->variables[i]->id];
        td_placement placement = variable->value->placement;
        if (td_target_placement(target) == TD_ON_DEVICE)
            placement = td_resting_placement(job, variable->value);
        if (format == TD_PLAIN && placement == TD_ON_HOST)
            continue;
        td_tensor *packed = NULL;
        TD_TRY(td_tensor_convert(job, variable->value, format, placement, &packed));
        td_variable_set(variable, packed);
        td_tensor_release(packed);
    }
    return TD_OK;
}
