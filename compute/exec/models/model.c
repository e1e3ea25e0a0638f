/* A model's lifetime, and the graph that it emits for a plan. */
#include "compute/exec/models/model_state.h"
#include "compute/graph/builder/driver.h"

static td_status load(td_job *job, const td_graph_desc *desc, const td_model_options *options,
                      td_model *model) {
    const char **names =
        td_alloc_zeroed(job->account, options->variable_count, sizeof(char *), &job->error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < options->variable_count; i++)
        names[i] = options->variables[i].name;
    td_load_options load_options = {options->trusted, {names, options->variable_count}};
    td_status status = td_graph_load(job, desc, &load_options, &model->loaded);
    td_free(names);
    return status;
}

static td_status share_variable(td_job *job, const td_model_options *options,
                                const td_binding *given, td_scope *scope) {
    td_placement placement = options->for_any_device ? TD_ON_HOST : given->value->placement;
    td_tensor *value = NULL;
    TD_TRY(td_tensor_convert(job, given->value, given->value->format, placement, &value));
    td_status status = td_scope_put(scope, given->name, value, &job->error);
    td_tensor_release(value);
    return status;
}

static td_status fill_variables(td_job *job, const td_graph_desc *desc,
                                const td_model_options *options, td_model *model) {
    TD_TRY(td_scope_create(NULL, job->account, &model->variables, &job->error));
    for (size_t i = 0; i < desc->variable_count; i++) {
        td_tensor *value = NULL;
        td_status status = td_tensor_from_literal(job, &desc->variables[i].value, &value);
        if (status == TD_OK)
            status = td_scope_put(model->variables, desc->variables[i].name, value, &job->error);
        td_tensor_release(value);
        if (status != TD_OK) {
            td_error_prepend(&job->error, "variable '%s': ", desc->variables[i].name);
            return status;
        }
    }
    for (size_t i = 0; i < options->variable_count; i++)
        TD_TRY(share_variable(job, options, &options->variables[i], model->variables));
    return TD_OK;
}

static td_status link_symbols(td_job *job, td_model *model) {
    const td_graph_desc *desc = model->loaded.graph.desc;
    td_map seen = {.account = job->account};
    td_status status = TD_OK;
    for (size_t at = 0; at < desc->input_count * TD_MAX_RANK && status == TD_OK; at++) {
        const char *symbol = desc->inputs[at / TD_MAX_RANK].symbols[at % TD_MAX_RANK];
        bool is_named = symbol && symbol[0];
        const size_t *first = is_named ? td_map_get(&seen, symbol) : NULL;
        model->first_of_symbol[at] = first ? *first : at;
        if (is_named && !first)
            status = td_map_put(&seen, symbol, &model->first_of_symbol[at], &job->error);
    }
    td_map_clear(&seen);
    return status;
}

static td_status index_graph(td_job *job, td_model *model) {
    const td_loaded_graph *graph = &model->loaded.graph;
    td_arena *arena = &model->loaded.arena;
    size_t trend_bytes = sizeof(td_trend) + (graph->ir.input_count * sizeof(td_shape));
    if (!(model->trend = td_arena_alloc(arena, 1, trend_bytes, &job->error)) ||
        !(model->outputs = td_arena_copy(arena, graph->desc->outputs, graph->ir.output_count,
                                         sizeof(td_port), &job->error)) ||
        !(model->is_updated =
              td_arena_alloc(arena, graph->ir.value_count, sizeof(bool), &job->error)) ||
        !(model->first_of_symbol = td_arena_alloc(arena, graph->ir.input_count * TD_MAX_RANK,
                                                  sizeof(size_t), &job->error)))
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < graph->ir.update_count; i++)
        model->is_updated[graph->ir.updates[i].target->id] = true;
    return link_symbols(job, model);
}

static td_status set_up(td_job *job, const td_graph_desc *desc, const td_model_options *options,
                        td_model *model) {
    TD_TRY(load(job, desc, options, model));
    TD_TRY(fill_variables(job, desc, options, model));
    TD_TRY(index_graph(job, model));
    TD_TRY(td_plan_cache_create(job, options->optimize, &model->loaded.plans));
    td_model_forget_plans(model);
    struct td_stream *stream = job->stream;
    job->stream = options->for_any_device ? NULL : stream;
    td_status status = td_model_probe(job, model);
    job->stream = stream;
    return status;
}

td_status td_model_create(td_job *job, const td_graph_desc *desc, const td_model_options *options,
                          td_model **model) {
    td_model *made = td_alloc_zeroed(job->account, 1, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    made->references = 1;
    td_status status = set_up(job, desc, options, made);
    if (status == TD_OK)
        *model = made;
    else
        td_model_release(made);
    return status;
}

td_model *td_model_retain(td_model *model) {
    if (model)
        atomic_fetch_add_explicit(&model->references, 1, memory_order_relaxed);
    return model;
}

void td_model_release(td_model *model) {
    if (!model || atomic_fetch_sub(&model->references, 1) != 1)
        return;
    td_plan_cache_destroy(model->loaded.plans);
    td_scope_destroy(model->variables);
    td_loaded_root_clear(&model->loaded);
    td_free(model);
}

const td_loaded_graph *td_model_graph(const td_model *model) {
    return &model->loaded.graph;
}

bool td_model_is_optimized(const td_model *model) {
    return td_plan_cache_optimizes(model->loaded.plans);
}

const td_port *td_model_outputs(const td_model *model) {
    return model->outputs;
}

void td_model_forget_shapes(td_model *model) {
    const td_graph_desc *desc = model->loaded.graph.desc;
    for (size_t i = 0; i < desc->output_count; i++) {
        model->outputs[i].has_shape = desc->outputs[i].has_shape;
        model->outputs[i].shape = desc->outputs[i].shape;
    }
}

td_scope *td_model_variables(const td_model *model) {
    return model->variables;
}

void td_model_forget_plans(td_model *model) {
    const td_loaded_graph *graph = &model->loaded.graph;
    td_plan_cache_clear(graph->root->plans);
    model->has_ragged = false;
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_variable *variable = td_scope_find(model->variables, graph->variables[i]->name);
        model->has_ragged |= variable && variable->value->kind == TD_RAGGED;
    }
}

td_status td_model_bindings(const td_model *model, td_arena *arena, td_binding **bindings,
                            size_t *count, td_error *error) {
    const td_loaded_graph *graph = &model->loaded.graph;
    if (!(*bindings = td_arena_alloc(arena, graph->variable_count, sizeof **bindings, error)))
        return TD_RESOURCE_EXHAUSTED;
    *count = 0;
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_variable *variable = td_scope_find(model->variables, graph->variables[i]->name);
        if (variable)
            (*bindings)[(*count)++] = (td_binding){variable->name, variable->value};
    }
    return TD_OK;
}

static size_t id_of_zero(const td_plan_order *order, size_t index) {
    const td_value *value = td_map_get(&order->model->loaded.graph.names, order->zeros[index].name);
    return value->id;
}

uint64_t td_plan_key(const td_plan_order *order) {
    uint64_t key =
        td_hash(order->fetches, order->fetch_count * sizeof(td_value *), order->skip_updates);
    for (size_t i = 0; i < td_argument_count(&order->model->loaded.graph); i++)
        if (order->arguments[i].tensor)
            key = td_argument_hash(order->arguments[i], key + i);
    for (size_t i = 0; i < order->zero_count; i++)
        key = td_hash(&order->zeros[i].dtype, sizeof(td_dtype), key + id_of_zero(order, i));
    return key;
}

/* Marks the nodes and, by id, the values that the order depends on, besides those `given`. */
static void find_needed(const td_plan_order *order, td_value *const *given, bool *nodes,
                        bool *values) {
    const td_loaded_graph *graph = &order->model->loaded.graph;
    for (size_t i = 0; i < order->fetch_count; i++)
        values[order->fetches[i]->id] = true;
    for (size_t i = 0; i < graph->ir.update_count && !order->skip_updates; i++)
        values[graph->ir.updates[i].value->id] = values[graph->ir.updates[i].target->id] = true;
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

static td_value *emit_source(td_builder *builder, const td_plan_order *order, size_t index,
                             bool is_needed) {
    const td_loaded_graph *graph = &order->model->loaded.graph;
    bool is_input = index < graph->ir.input_count;
    const char *name =
        (is_input ? graph->ir.inputs[index] : graph->variables[index - graph->ir.input_count])
            ->name;
    td_value *value = td_argument_emit(builder, order->arguments[index]);
    if (!value && is_needed && is_input) {
        if (!order->unsized_if_absent)
            td_build_fail(builder, TD_INVALID_ARGUMENT, "input '%s' is not fed", name);
        value = td_parameter(builder, NULL);
    } else if (!value && is_needed) {
        const td_variable *variable = td_scope_find(order->model->variables, name);
        if (!variable)
            td_build_fail(builder, TD_NOT_FOUND, "the graph's variable '%s' was dropped", name);
        value = td_constant(builder, variable->value);
    }
    if (value)
        value->name = name;
    return value;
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

void td_model_emit(td_builder *builder, void *context) {
    td_plan_order *order = context;
    const td_loaded_graph *graph = &order->model->loaded.graph;
    bool *needed_nodes = td_build_alloc(builder, graph->ir.node_count, sizeof(bool));
    bool *needed_values = td_build_alloc(builder, graph->ir.value_count, sizeof(bool));
    td_value **values = order->values =
        td_build_alloc(builder, graph->ir.value_count, sizeof(td_value *));
    for (size_t i = 0; i < order->zero_count; i++)
        values[id_of_zero(order, i)] = td_scalar(builder, order->zeros[i].dtype, 0);
    find_needed(order, values, needed_nodes, needed_values);

    /* Inputs and variables were numbered first, in the order of the arguments. */
    size_t source_count = td_argument_count(graph) - 1;
    for (size_t id = 0; id < source_count; id++)
        values[id] = emit_source(builder, order, id, needed_values[id]);
    builder->random = td_argument_emit(builder, order->arguments[source_count]);
    td_inline_into(builder, graph, values, needed_nodes);

    if (!order->skip_updates)
        emit_updates(builder, graph, values);
    td_value **fetched = td_build_alloc(builder, order->fetch_count, sizeof(td_value *));
    for (size_t i = 0; i < order->fetch_count; i++)
        fetched[i] = values[order->fetches[i]->id];
    td_set_outputs(builder, fetched, order->fetch_count);
}
