#include "compute/exec/models/spec.h"

#include "compute/exec/remainder.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/cache/cache.h"

static size_t id_of_zero(const td_plan_spec *spec, size_t index) {
    const td_value *value = td_map_get(&spec->model->loaded.graph.names, spec->zeros[index].name);
    return value->id;
}

/* Marks the nodes and, by id, the values that the spec depends on, besides those `given`. */
static void find_needed(const td_plan_spec *spec, td_value *const *given, bool *nodes,
                        bool *values) {
    const td_loaded_graph *graph = &spec->model->loaded.graph;
    for (size_t i = 0; i < spec->fetch_count; i++)
        values[spec->fetches[i]->id] = true;
    for (size_t i = 0; i < graph->ir.update_count; i++) {
        values[graph->ir.updates[i].value->id] = true;
        values[graph->ir.updates[i].target->id] = true;
    }
    for (size_t i = graph->ir.node_count; i-- > 0;) {
        const td_node *node = graph->ir.nodes[i];
        nodes[i] = td_node_has_effects(node) && !(node->op->flags & TD_OP_LATE);
        for (size_t k = 0; k < node->output_count; k++)
            nodes[i] |=
                node->outputs[k] && values[node->outputs[k]->id] && !given[node->outputs[k]->id];
        for (size_t k = 0; nodes[i] && k < td_node_operand_count(node); k++)
            if (node->inputs[k])
                values[node->inputs[k]->id] = true;
    }
}

/* An input or a variable. */
static td_value *emit_source(td_builder *builder, const td_plan_spec *spec, size_t index,
                             bool is_needed) {
    const td_loaded_graph *graph = &spec->model->loaded.graph;
    bool is_input = index < graph->ir.input_count;
    const td_value *declared =
        is_input ? graph->ir.inputs[index] : graph->variables[index - graph->ir.input_count];
    const char *name = declared->name;
    td_value *value = td_argument_emit(builder, spec->arguments[index]);
    if (!value && is_needed && is_input) {
        if (!spec->unsized_if_absent)
            td_build_fail(builder, TD_INVALID_ARGUMENT, "input '%s' is not fed", name);
        value = td_parameter(builder, NULL);
    } else if (!value && is_needed) {
        const td_variable *variable = td_scope_find(spec->model->variables, name);
        if (!variable)
            td_build_fail(builder, TD_NOT_FOUND, "the graph's variable '%s' was dropped", name);
        value = td_constant(builder, variable->value);
    }
    if (value)
        value->name = name;
    return value;
}

static td_fault_sizes first_difference(const td_shape *a, const td_shape *b) {
    for (int axis = 0; axis < a->rank && a->rank == b->rank; axis++)
        if (a->sizes[axis] != b->sizes[axis])
            return TD_SIZES(a->sizes[axis], b->sizes[axis]);
    return TD_SIZES(a->rank, b->rank);
}

td_status td_check_update(const char *name, const td_tensor *before, const td_tensor *after,
                          td_error *error) {
    td_shape old_shape = td_dense_shape(before), new_shape = td_dense_shape(after);
    bool same_type = (before->kind == TD_ARRAY) == (after->kind == TD_ARRAY) &&
                     (before->dtype == after->dtype || before->dtype == TD_NO_DTYPE);
    if (same_type && td_shape_equal(&old_shape, &new_shape))
        return TD_OK;
    td_error_set(error, "'%s' is %s%s, and cannot be updated to %s%s", name,
                 td_dtype_name(before->dtype), td_shape_text(&old_shape).text,
                 td_dtype_name(after->dtype), td_shape_text(&new_shape).text);
    if (!same_type)
        return TD_INVALID_TYPE;
    error->sizes = first_difference(&old_shape, &new_shape);
    return TD_INVALID_ARGUMENT;
}

static void emit_updates(td_builder *builder, const td_loaded_graph *graph,
                         td_value *const *values) {
    builder->graph.updates = td_build_alloc(builder, graph->ir.update_count, sizeof(td_update));
    builder->graph.update_count = graph->ir.update_count;
    for (size_t i = 0; i < graph->ir.update_count; i++) {
        const td_update *update = &graph->ir.updates[i];
        td_value *target = values[update->target->id], *value = values[update->value->id];
        builder->graph.updates[i] = (td_update){update->variable, target, value};
        td_tensor before = td_value_type(target), after = td_value_type(value);
        if (target->sized && value->sized)
            td_build_check(builder,
                           td_check_update(update->variable, &before, &after, builder->error));
    }
}

void td_spec_emit(td_builder *builder, void *context) {
    td_plan_spec *spec = context;
    const td_loaded_graph *graph = &spec->model->loaded.graph;
    bool *needed_nodes = td_build_alloc(builder, graph->ir.node_count, sizeof(bool));
    bool *needed_values = td_build_alloc(builder, graph->ir.value_count, sizeof(bool));
    td_value **values = td_build_alloc(builder, graph->ir.value_count, sizeof(td_value *));
    spec->values = values;
    for (size_t i = 0; i < spec->zero_count; i++)
        values[id_of_zero(spec, i)] = td_scalar(builder, spec->zeros[i].dtype, 0);
    find_needed(spec, values, needed_nodes, needed_values);

    size_t source_count = td_argument_count(graph) - 1;
    for (size_t id = 0; id < source_count; id++)
        values[id] = emit_source(builder, spec, id, needed_values[id]);
    builder->random = td_argument_emit(builder, spec->arguments[source_count]);
    spec->needed_nodes = needed_nodes;
    td_inline_into(builder, graph, values, needed_nodes);

    emit_updates(builder, graph, values);
    td_value **fetched = td_build_alloc(builder, spec->fetch_count, sizeof(td_value *));
    for (size_t i = 0; i < spec->fetch_count; i++)
        fetched[i] = values[spec->fetches[i]->id];
    td_set_outputs(builder, fetched, spec->fetch_count);
}

static void emit_for_plan(td_builder *builder, void *context) {
    td_plan_spec *spec = context;
    builder->recompute_level = spec->recompute_level;
    td_spec_emit(builder, spec);
    if (td_plan_cache_optimizes(spec->model->loaded.plans))
        td_cut_remainder(builder, &spec->model->loaded.graph);
}

static td_status key_of(td_job *job, const td_plan_spec *spec, td_key_writer *writer,
                        td_arena *arena, td_cache_key *key) {
    const td_loaded_graph *graph = &spec->model->loaded.graph;
    td_plan_key_begin(writer, job, graph, arena);
    td_key_add(writer, (uint64_t)spec->recompute_level);
    td_key_add(writer, spec->fetch_count);
    for (size_t i = 0; i < spec->fetch_count; i++)
        td_key_add(writer, spec->fetches[i]->id);
    td_key_add(writer, spec->zero_count);
    for (size_t i = 0; i < spec->zero_count; i++) {
        td_key_add(writer, id_of_zero(spec, i));
        td_key_add(writer, spec->zeros[i].dtype);
    }
    /* Most of the arguments are weights, which are absent, so only those present are listed. */
    for (size_t i = 0; i < td_argument_count(graph); i++)
        if (spec->arguments[i].tensor) {
            td_key_add(writer, i);
            td_key_add_argument(writer, spec->arguments[i]);
        }
    return td_key_finish(writer, key);
}

td_status td_spec_plan(td_job *job, td_plan_spec *spec, td_plan **plan) {
    td_arena arena = {.account = job->account};
    td_key_writer writer;
    td_cache_key key = {0};
    td_status status = key_of(job, spec, &writer, &arena, &key);
    if (status == TD_OK)
        status = td_plan_cache_get(job, spec->model->loaded.plans, &key, emit_for_plan, spec, plan);
    td_arena_clear(&arena);
    return status;
}
