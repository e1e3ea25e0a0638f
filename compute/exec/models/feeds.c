#include "compute/exec/models/feeds.h"

#include <inttypes.h>

static td_status refuse_shape(const td_port *port, const td_shape *shape, td_error *error) {
    td_error_set(error, "input '%s' has shape %s, and must have [", port->name,
                 td_shape_text(shape).text);
    for (int axis = 0; axis < port->shape.rank; axis++) {
        const char *symbol = port->symbols[axis];
        if (port->shape.sizes[axis] == TD_FREE_SIZE)
            td_error_append(error, "%s%s", axis ? "," : "", symbol && symbol[0] ? symbol : "?");
        else
            td_error_append(error, "%s%" PRId64, axis ? "," : "", port->shape.sizes[axis]);
    }
    td_error_append(error, "]");
    return TD_INVALID_ARGUMENT;
}

td_status td_check_feed(const td_port *port, const td_tensor *tensor, td_error *error) {
    bool is_typed = port->dtype != TD_NO_DTYPE;
    if ((is_typed || port->is_array) && port->is_array != (tensor->kind == TD_ARRAY))
        return TD_FAIL(error, TD_INVALID_TYPE, "input '%s' must %s an array", port->name,
                       port->is_array ? "be" : "not be");
    if (is_typed && tensor->dtype != port->dtype && tensor->dtype != TD_NO_DTYPE)
        return TD_FAIL(error, TD_INVALID_TYPE, "input '%s' is %s, and must be %s", port->name,
                       td_dtype_name(tensor->dtype), td_dtype_name(port->dtype));
    if (port->lod_level > 0 && tensor->levels != port->lod_level)
        return TD_FAIL(error, TD_INVALID_TYPE, "input '%s' has %d ragged levels, and must have %d",
                       port->name, tensor->levels, port->lod_level);
    bool takes_any_shape = !port->has_shape || (port->loose && port->shape.rank == 0);
    if (takes_any_shape || tensor->kind == TD_ARRAY)
        return TD_OK;
    td_shape shape = td_dense_shape(tensor);
    bool fits = shape.rank == port->shape.rank;
    for (int axis = 0; fits && axis < shape.rank; axis++)
        fits =
            port->shape.sizes[axis] == TD_FREE_SIZE || port->shape.sizes[axis] == shape.sizes[axis];
    return fits ? TD_OK : refuse_shape(port, &shape, error);
}

/* Sizes that share a symbol must be equal. */
static td_status check_symbols(const td_model *model, const td_argument *arguments, size_t input,
                               td_error *error) {
    const td_port *ports = model->loaded.graph.desc->inputs;
    const td_tensor *tensor = arguments[input].tensor;
    for (int axis = 0; ports[input].has_shape && axis < tensor->shape.rank; axis++) {
        size_t first = model->first_of_symbol[(input * TD_MAX_RANK) + (size_t)axis];
        const td_tensor *other = arguments[first / TD_MAX_RANK].tensor;
        if (!other || other->kind == TD_ARRAY)
            continue;
        int64_t here = td_dense_shape(tensor).sizes[axis];
        int64_t there = td_dense_shape(other).sizes[first % TD_MAX_RANK];
        if (here != there)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "size '%s' is %" PRId64 " in input '%s', but %" PRId64 " in input '%s'",
                           ports[input].symbols[axis], there, ports[first / TD_MAX_RANK].name, here,
                           ports[input].name);
    }
    return TD_OK;
}

static td_status refuse_feed(const td_loaded_graph *graph, const char *name, td_error *error) {
    td_error_set(error, "the graph has no input '%s'; its inputs are: %s", name,
                 graph->ir.input_count ? "" : "none");
    for (size_t i = 0; i < TD_MIN(graph->ir.input_count, 100); i++)
        td_error_append(error, "%s%s", i ? ", " : "", graph->ir.inputs[i]->name);
    return TD_INVALID_ARGUMENT;
}

static td_status bind_feeds(const td_loaded_graph *graph, const td_run *run, td_argument *arguments,
                            td_variable **targets, td_error *error) {
    for (size_t i = 0; i < run->feed_count; i++) {
        const td_feed *feed = &run->feeds[i];
        const td_value *value = td_map_get(&graph->names, feed->name);
        if (!value || value->producer)
            return refuse_feed(graph, feed->name, error);
        if (arguments[value->id].tensor)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "'%s' is fed twice", feed->name);
        arguments[value->id].tensor = feed->variable ? feed->variable->value : feed->value;
        targets[value->id] = feed->variable;
    }
    return TD_OK;
}

td_variable *td_model_look_up(const td_model *model, const td_run *run, const char *input) {
    td_scope nested = td_scope_within(model->variables, run->session);
    return td_scope_find(&nested, input);
}

static bool is_readable_flag(const td_tensor *tensor) {
    return tensor->kind == TD_DENSE && tensor->dtype == TD_BOOL && tensor->data &&
           td_host_can_read(tensor) && tensor->shape.rank <= 1 && td_tensor_count(tensor) == 1;
}

static td_status bind_input(const td_model *model, const td_run *run, size_t input,
                            td_argument *arguments, td_variable **targets, td_error *error) {
    const td_port *port = &model->loaded.graph.desc->inputs[input];
    if (!arguments[input].tensor) {
        targets[input] = td_model_look_up(model, run, port->name);
        arguments[input].tensor = targets[input] ? targets[input]->value : NULL;
    }
    const td_tensor *tensor = arguments[input].tensor;
    if (!tensor)
        return TD_OK;
    TD_TRY(td_check_feed(port, tensor, error));
    bool is_updated = model->is_updated[input];
    if (is_updated && !targets[input])
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "the graph updates input '%s', so it must be fed from a variable",
                       port->name);
    /* A flag picks a branch, which can then be planned like the rest of the graph. */
    arguments[input].as_constant = !is_updated && is_readable_flag(tensor);
    return port->loose ? TD_OK : check_symbols(model, arguments, input, error);
}

td_status td_bind_arguments(const td_model *model, const td_run *run, td_argument *arguments,
                            td_variable **targets, td_error *error) {
    const td_loaded_graph *graph = &model->loaded.graph;
    TD_TRY(bind_feeds(graph, run, arguments, targets, error));
    for (size_t i = 0; i < graph->ir.input_count; i++)
        TD_TRY(bind_input(model, run, i, arguments, targets, error));
    for (size_t i = 0; i < graph->ir.update_count; i++) {
        size_t id = graph->ir.updates[i].target->id;
        if (id < graph->ir.input_count)
            continue;
        targets[id] = td_scope_find_local(model->variables, graph->ir.updates[i].variable);
        if (!targets[id])
            return TD_FAIL(error, TD_NOT_FOUND, "the graph's variable '%s' was dropped",
                           graph->ir.updates[i].variable);
        if (!arguments[id].tensor)
            arguments[id].tensor = targets[id]->value;
    }
    for (size_t i = 0; model->has_ragged && i < graph->variable_count; i++) {
        const td_variable *variable = td_scope_find(model->variables, graph->variables[i]->name);
        td_argument *argument = &arguments[graph->variables[i]->id];
        if (!argument->tensor && variable && variable->value->kind == TD_RAGGED)
            argument->tensor = variable->value;
    }
    arguments[td_argument_count(graph) - 1].tensor = graph->draws_random ? run->random : NULL;
    return TD_OK;
}
