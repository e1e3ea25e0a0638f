#include "compute/exec/models/loading/probe.h"

#include "compute/exec/remainder.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/cache/cache.h"
#include "compute/plan/compile.h"

#include <string.h>

#define DISTINCT_SIZES 200

/* These suit graphs that the small and the large sizes do not. */
const td_sizing td_odd_sizes[TD_ODD_SIZING_COUNT] = {
    {.first = 1},                                /* for broadcasts and squeezes */
    {.first = 2, .stride = 1},                   /* for sizes that must differ: rising, */
    {.first = DISTINCT_SIZES + 1, .stride = -1}, /* and falling */
    {.first = 1680},                             /* for long slices, and many divisors */
};

td_status td_made_up_offsets(td_job *job, int levels, int64_t segments, td_tensor **lod) {
    td_tensor *offsets[TD_MAX_LEVELS];
    TD_TRY(td_tensor_create(job, TD_INT64, &TD_SHAPE(segments + 1), &offsets[0]));
    memset(offsets[0]->data, 0, td_tensor_bytes(offsets[0]));
    for (int level = 1; level < levels; level++)
        offsets[level] = offsets[0];
    td_status status = td_tensor_array(job, TD_INT64, offsets, (size_t)levels, lod);
    td_tensor_release(offsets[0]);
    return status;
}

static int64_t free_size(const td_probe *probe, size_t input, int axis) {
    size_t symbol = probe->model->first_of_symbol[(input * TD_MAX_RANK) + (size_t)axis];
    if (probe->fitted && probe->fitted[symbol])
        return probe->fitted[symbol];
    return probe->sizes.first + (probe->sizes.stride * (int64_t)(symbol % DISTINCT_SIZES));
}

/* NULL for an input whose type is not declared well enough to be sized. */
static td_tensor *made_up_input(td_builder *builder, const td_probe *probe, size_t input) {
    const td_port *port = &probe->model->loaded.graph.desc->inputs[input];
    if (port->dtype == TD_NO_DTYPE || !port->has_shape || port->is_array)
        return NULL;
    if (probe->doubts_scalars && td_is_loose_scalar(port))
        return NULL;
    int most_levels = port->shape.rank ? TD_MAX_LEVELS : 0;
    if (port->lod_level < 0 || port->lod_level > most_levels)
        td_build_fail(builder, TD_INVALID_ARGUMENT, "input '%s' cannot have %d ragged levels",
                      port->name, port->lod_level);
    td_tensor *type = td_build_alloc(builder, 1, sizeof *type);
    *type = (td_tensor){.dtype = port->dtype, .shape = port->shape, .levels = port->lod_level};
    for (int axis = 0; axis < type->shape.rank; axis++)
        if (type->shape.sizes[axis] == TD_FREE_SIZE)
            type->shape.sizes[axis] = free_size(probe, input, axis);
    td_build_check(builder, td_shape_check(&type->shape, builder->error));
    if (type->levels) {
        type->kind = TD_RAGGED;
        td_build_check(builder, td_made_up_offsets(builder->job, type->levels, probe->sizes.first,
                                                   &type->lod));
        td_builder_hold(builder, type->lod);
    }
    return type;
}

/* For clients' patterns, which may ask for a dtype. */
static void note_dtypes(const td_loaded_graph *graph, td_value *const *values) {
    td_value *value = NULL;
    for (size_t at = 0; (value = td_map_next(&graph->names, &at));)
        if (values[value->id])
            value->dtype = values[value->id]->dtype;
}

static void build(td_builder *builder, void *context) {
    td_probe *probe = context;
    const td_loaded_graph *graph = &probe->model->loaded.graph;
    td_plan_spec *spec = &probe->spec;
    *spec = (td_plan_spec){
        .model = probe->model,
        .arguments = td_build_alloc(builder, td_argument_count(graph), sizeof(td_argument)),
        .unsized_if_absent = true,
        .fetches = (const td_value **)graph->ir.outputs,
        .fetch_count = graph->ir.output_count,
    };
    for (size_t i = 0; i < graph->ir.input_count; i++)
        spec->arguments[i].tensor = made_up_input(builder, probe, i);
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_value *variable = graph->variables[i];
        td_tensor *value = td_scope_find(probe->model->variables, variable->name)->value;
        if (probe->model->is_updated[variable->id] || value->kind == TD_RAGGED)
            spec->arguments[variable->id].tensor = value;
    }
    td_tensor random_state = {.dtype = TD_INT64, .shape = TD_SHAPE(2)};
    spec->arguments[td_argument_count(graph) - 1].tensor = &random_state;
    td_spec_emit(builder, spec);
    probe->is_emitted = true;
    if (!probe->rewrites)
        return;
    if (!probe->model->graph_owner) /* A shared graph has them, and others are reading it. */
        note_dtypes(graph, spec->values);
    probe->has_remainder = td_has_remainder(builder);
    if (probe->guesses)
        td_guess_remainder(builder, probe->sizes.first);
    td_compile_rewrite(builder, td_plan_cache_optimizes(probe->model->loaded.plans));
}

void td_probe_run(td_job *job, td_probe *probe) {
    td_builder_init(&probe->builder, job);
    probe->builder.target = probe->target;
    probe->status = td_build(&probe->builder, build, probe);
    if (probe->status != TD_OK)
        probe->error = job->error;
}

void td_probe_clear(td_probe *probe) {
    td_builder_clear(&probe->builder);
}

size_t td_probe_progress(const td_probe *probe) {
    const td_graph *graph = &probe->model->loaded.graph.ir;
    if (probe->is_emitted)
        return graph->node_count + 1;
    for (size_t end = graph->node_count; probe->spec.values && end > 0; end--) {
        const td_node *node = graph->nodes[end - 1];
        for (size_t i = 0; i < node->output_count; i++)
            if (node->outputs[i] && probe->spec.values[node->outputs[i]->id])
                return end;
    }
    return 0;
}

bool td_has_free_sizes(const td_graph_desc *desc) {
    for (size_t i = 0; i < desc->input_count; i++) {
        if (desc->inputs[i].lod_level)
            return true;
        for (int axis = 0; axis < desc->inputs[i].shape.rank; axis++)
            if (desc->inputs[i].shape.sizes[axis] == TD_FREE_SIZE)
                return true;
    }
    return false;
}
