/* Copies a loaded graph into the exporter's, node by node.
 *
 * Calls are inlined, since an ONNX function can hold no weights, and fewer runtimes read functions.
 * A subgraph stays one, and reads the values of the graphs around it directly. A variable that the
 * graph updates becomes an input whose default is its present value, and its update an output. */
#include "compute/export/exporter.h"
#include "protocol/onnx/onnx.h"

#include <string.h>

/* Large enough for the kernels and strides of an image model. */
#define EXAMPLE_SIZE 224

typedef td_export_value value;

static void translate_nodes(td_exporter *x, const td_loaded_graph *source, value **values);

static value **new_list(td_exporter *x, size_t count) {
    return td_build_alloc(&x->builder, count, sizeof(value *));
}

static value *stand_in_for(td_exporter *x, const value *other) {
    value *made = td_export_new_value(x, td_export_dtype(other), other->example->shape);
    made->is_array = other->is_array;
    return made;
}

static td_export_graph *new_graph(td_exporter *x, size_t most_inputs, size_t most_outputs) {
    td_builder *builder = &x->builder;
    td_export_graph *graph = td_build_alloc(builder, 1, sizeof *graph);
    TAILQ_INIT(&graph->nodes);
    graph->inputs = new_list(x, most_inputs);
    graph->outputs = new_list(x, most_outputs);
    graph->input_ports = td_build_alloc(builder, most_inputs, sizeof(td_port));
    graph->output_ports = td_build_alloc(builder, most_outputs, sizeof(td_port));
    return graph;
}

static void add_input(td_export_graph *graph, value *input, td_port port) {
    port.dtype = td_export_dtype(input);
    port.is_array = input->is_array;
    graph->input_ports[graph->input_count] = port;
    graph->inputs[graph->input_count++] = input;
}

static void add_output(td_export_graph *graph, value *output, td_port port) {
    graph->output_ports[graph->output_count] = port;
    graph->outputs[graph->output_count++] = output;
}

/* ---- Functions and subgraphs ---- */

/* Returns what each value of `source` became, by id. `captures` are those of the node that holds a
 * subgraph, and NULL for a function. */
static value **translate_nested(td_exporter *x, const td_loaded_graph *source, value *const *inputs,
                                size_t input_count, value *const *captures) {
    if (input_count > source->ir.input_count)
        td_export_refuse(x, x->origin, "its graph takes %zu inputs, not %zu",
                         source->ir.input_count, input_count);
    if (++x->depth > TD_MAX_GRAPH_DEPTH)
        td_build_fail(&x->builder, TD_RESOURCE_EXHAUSTED, "graphs nest past the limit of %d",
                      TD_MAX_GRAPH_DEPTH);
    value **values = new_list(x, source->ir.value_count);
    for (size_t i = 0; i < input_count; i++)
        values[source->ir.inputs[i]->id] = inputs[i];
    for (size_t i = 0; captures && i < source->capture_count; i++)
        values[source->captures[i]->id] = captures[source->first_capture + i];
    const td_node *origin = x->origin;
    translate_nodes(x, source, values);
    x->origin = origin;
    x->depth--;
    return values;
}

static value *output_of(td_exporter *x, const td_loaded_graph *source, value *const *values,
                        size_t index) {
    value *output = index < source->ir.output_count ? values[source->ir.outputs[index]->id] : NULL;
    if (!output)
        td_export_refuse(x, x->origin, "its graph gives no output %zu", index);
    return output;
}

static void inline_call(td_exporter *x, const td_export_node *call, value **outputs) {
    const td_loaded_graph *function = td_attr_graph(call->attrs, "function");
    value **values = translate_nested(x, function, call->inputs, call->input_count, NULL);
    for (size_t i = 0; i < call->output_count; i++)
        if (call->outputs[i])
            outputs[i] = output_of(x, function, values, i);
}

/* The value with the axis that is item `index` of a Scan's list taken out, or with one put in. */
static value *change_axis(td_exporter *x, const value *other, td_ints axes, size_t index,
                          bool adds_one) {
    const td_shape *old = &other->example->shape;
    int outer_rank = old->rank + adds_one;
    int64_t axis = index < axes.count ? axes.items[index] : 0;
    axis += axis < 0 ? outer_rank : 0;
    td_shape shape = {0};
    for (int outer = 0, inner = 0; outer < TD_MIN(outer_rank, TD_MAX_RANK); outer++) {
        if (adds_one)
            shape.sizes[shape.rank++] =
                outer == axis || inner == old->rank ? 1 : old->sizes[inner++];
        else if (outer != axis)
            shape.sizes[shape.rank++] = old->sizes[outer];
    }
    return td_export_new_value(x, td_export_dtype(other), shape);
}

static size_t state_count(const td_export_node *scan) {
    return scan->input_count - (size_t)td_attr_int(scan->attrs, "num_scan_inputs");
}

enum { ITERATION, CONDITION, FIRST_CARRIED }; /* the inputs of a Loop's body */

/* The body of a Loop, a Scan or a SequenceMap has an input for each of the node's. */
static void add_body_input(td_exporter *x, const td_export_node *node, const td_port *declared,
                           td_export_graph *body) {
    size_t position = body->input_count;
    const value *outer = node->inputs[position];
    td_port port = {0};
    value *input = NULL;
    if (td_export_is(node, "Loop") && position < FIRST_CARRIED) {
        port.has_shape = true;
        port.shape = declared->shape.rank == 1 ? TD_SHAPE(1) : (td_shape){0};
        input = td_export_new_value(x, position == ITERATION ? TD_INT64 : TD_BOOL, port.shape);
    } else if (!outer) {
        td_export_refuse(x, x->origin, "input %zu is absent", position);
    } else if (td_export_is(node, "Scan") && position >= state_count(node)) {
        input = change_axis(x, outer, td_attr_ints(node->attrs, "scan_input_axes"),
                            position - state_count(node), false);
    } else {
        input = stand_in_for(x, outer);
        input->is_array &= !td_export_is(node, "SequenceMap");
    }
    input->name = declared->name;
    add_input(body, input, port);
}

/* Each output of a subgraph needs a node of its own there. */
static void add_subgraph_output(td_exporter *x, value *output, const td_port *declared) {
    td_export_graph *graph = x->graph;
    value *copy = TD_EXPORT(x, "Identity", output);
    copy->name = declared->name;
    td_port port = *declared;
    port.is_array = output->is_array;
    if (port.has_shape && port.dtype == TD_NO_DTYPE)
        port.dtype = td_export_dtype(output);
    add_output(graph, copy, port);
}

static td_export_graph *translate_subgraph(td_exporter *x, const td_export_node *node,
                                           const td_loaded_graph *source, value *const *captures) {
    td_export_graph *outer = x->graph;
    td_export_graph *graph = new_graph(x, source->ir.input_count, source->ir.output_count);
    x->graph = graph;
    for (size_t i = 0; i < source->ir.input_count; i++)
        add_body_input(x, node, &source->desc->inputs[i], graph);
    value **values = translate_nested(x, source, graph->inputs, graph->input_count, captures);
    for (size_t i = 0; i < source->ir.output_count; i++) {
        /* A Loop without a condition ignores its body's, but ONNX Runtime does not. */
        bool is_ignored = i == 0 && td_export_is(node, "Loop") && !node->inputs[CONDITION];
        value *output = is_ignored ? graph->inputs[CONDITION] : output_of(x, source, values, i);
        add_subgraph_output(x, output, &source->desc->outputs[i]);
    }
    x->graph = outer;
    return graph;
}

/* What a node makes of an output of its graph. */
static value *outer_output(td_exporter *x, const td_export_node *node, const value *inner,
                           size_t position) {
    if (td_export_is(node, "Loop") && position >= node->input_count - FIRST_CARRIED)
        return change_axis(x, inner, (td_ints){0}, 0, true);
    if (td_export_is(node, "Scan") && position >= state_count(node))
        return change_axis(x, inner, td_attr_ints(node->attrs, "scan_output_axes"),
                           position - state_count(node), true);
    value *output = stand_in_for(x, inner);
    output->is_array |= td_export_is(node, "SequenceMap");
    return output;
}

static bool holds_graph(const td_node *node) {
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (attr->type == TD_ATTR_GRAPH)
            return true;
    return false;
}

/* In ONNX the node has all the outputs that its graph gives, and not only the first few. */
static void translate_control(td_exporter *x, td_export_node *node, value *const *captures,
                              value **outputs) {
    size_t attr_count = 0, named_count = node->output_count;
    while (node->attrs[attr_count].name)
        attr_count++;
    td_attr *attrs = td_build_alloc(&x->builder, attr_count + 1, sizeof *attrs);
    memcpy(attrs, node->attrs, (attr_count + 1) * sizeof *attrs);
    const td_export_graph *graph = NULL;
    for (td_attr *attr = attrs; attr->name; attr++)
        if (attr->type == TD_ATTR_GRAPH)
            graph = attr->loaded = translate_subgraph(x, node, td_graph_of(attr), captures);
    node->attrs = attrs;

    size_t first = td_export_is(node, "Loop") ? 1 : 0; /* after the condition */
    node->output_count = graph ? graph->output_count - first : 0;
    node->outputs = new_list(x, node->output_count);
    for (size_t i = 0; i < node->output_count; i++) {
        node->outputs[i] = outer_output(x, node, graph->outputs[first + i], i);
        if (i < named_count)
            outputs[i] = node->outputs[i];
    }
    td_export_append(x, node);
}

/* ---- Nodes ---- */

/* A call may have left out an argument, and loading does not look at every node's operands. */
static void check_required_inputs(td_exporter *x, const td_export_node *node) {
    const td_slot *slots = node->op->inputs;
    for (int slot = 0; slot < td_slot_count(slots); slot++) {
        td_span span = td_slot_span(slots, node->input_count, slot);
        bool is_complete = span.count > 0;
        for (size_t i = span.first; i < span.first + span.count; i++)
            is_complete &= node->inputs[i] != NULL;
        if (!is_complete && !(slots[slot].flags & TD_OPTIONAL))
            td_export_refuse(x, node->origin, "input %s is required", slots[slot].name);
    }
}

static td_export_node *copy_node(td_exporter *x, const td_node *source, value *const *operands) {
    td_export_node *node =
        td_export_new_node(x, source->op, source->input_count, source->output_count);
    node->name = source->name;
    node->attrs = source->attrs;
    node->given = source->desc->attrs;
    for (size_t i = 0; i < source->input_count; i++)
        node->inputs[i] = operands[i];
    check_required_inputs(x, node);
    for (size_t i = 0; i < source->output_count; i++)
        if (source->outputs[i])
            node->outputs[i] = td_build_alloc(&x->builder, 1, sizeof(value));
    return node;
}

static void translate_node(td_exporter *x, const td_node *source, value *const *operands,
                           value **outputs) {
    td_export_node *node = copy_node(x, source, operands);
    const td_tensor *held =
        td_node_is(source, "Constant") ? td_attr_tensor(node->attrs, "value") : NULL;
    if (held) {
        outputs[0] = td_export_constant(x, (td_tensor *)held);
    } else if (td_node_is(source, "Call")) {
        inline_call(x, node, outputs);
    } else if (holds_graph(source)) {
        translate_control(x, node, operands + source->input_count, outputs);
    } else {
        td_export_find_examples(x, node);
        td_export_lower(x, node, outputs);
    }
}

/* The names of the outermost graph are unique already, and come before all others. */
static void suggest_name(const td_exporter *x, value *named, const char *name) {
    if (named->is_name_kept || (named->name && x->depth > 0))
        return;
    named->name = name;
    named->is_name_kept = x->depth == 0;
}

static void translate_nodes(td_exporter *x, const td_loaded_graph *source, value **values) {
    for (size_t n = 0; n < source->ir.node_count; n++) {
        const td_node *node = source->ir.nodes[n];
        value **operands = new_list(x, td_node_operand_count(node));
        value **outputs = new_list(x, TD_MAX(node->output_count, TD_MAX_SLOTS));
        for (size_t i = 0; i < td_node_operand_count(node); i++)
            operands[i] = node->inputs[i] ? values[node->inputs[i]->id] : NULL;
        x->origin = node;
        translate_node(x, node, operands, outputs);
        for (size_t i = 0; i < node->output_count; i++) {
            if (!node->outputs[i] || !outputs[i])
                continue;
            values[node->outputs[i]->id] = outputs[i];
            const char *name = node->outputs[i]->name;
            if (name && !td_onnx_is_invented_name(name))
                suggest_name(x, outputs[i], name);
        }
    }
    x->origin = NULL;
}

/* ---- The outermost graph ---- */

static value *translate_input(td_exporter *x, const td_port *port) {
    if (port->lod_level > 0)
        td_export_refuse(x, NULL, "input '%s' is ragged, and ONNX has no such values", port->name);
    if (port->dtype == TD_NO_DTYPE)
        td_export_refuse(x, NULL, "input '%s' declares no dtype, and ONNX needs one", port->name);
    td_shape shape = port->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.sizes[axis] == TD_FREE_SIZE)
            shape.sizes[axis] = EXAMPLE_SIZE;
    if (td_shape_check(&shape, x->builder.error) != TD_OK)
        for (int axis = 0; axis < shape.rank; axis++)
            shape.sizes[axis] = 1;
    value *input = td_export_new_value(x, port->dtype, shape);
    input->is_array = port->is_array;
    add_input(x->graph, input, *port);
    return input;
}

static td_port port_like(const td_tensor *tensor) {
    return (td_port){.dtype = tensor->dtype, .has_shape = true, .shape = tensor->shape};
}

static value *translate_variable(td_exporter *x, const td_binding *variable, bool is_updated) {
    td_tensor *tensor = variable->value;
    if (tensor->kind == TD_RAGGED)
        td_export_refuse(x, NULL, "variable '%s' is ragged, and ONNX has no such values",
                         variable->name);
    if (is_updated && tensor->kind != TD_DENSE)
        td_export_refuse(x, NULL,
                         "variable '%s' is updated, and ONNX can default only a dense input",
                         variable->name);
    value *made = td_export_initializer(x, tensor);
    if (is_updated) {
        made->example = stand_in_for(x, made)->example;
        made->elements = NULL;
        made->is_fixed = false;
        add_input(x->graph, made, port_like(tensor));
    }
    return made;
}

static bool has_ranks(const td_graph_desc *desc) {
    for (size_t i = 0; i < desc->input_count; i++)
        if (!desc->inputs[i].has_shape)
            return false;
    return true;
}

/* What the port leaves open comes from the example. Its rank is known only if the inputs' are. */
static void add_named_output(td_exporter *x, value *output, td_port port, bool knows_ranks) {
    if (!output->is_name_kept || strcmp(output->name, port.name) != 0) {
        output = TD_EXPORT(x, "Identity", output);
        suggest_name(x, output, port.name);
    }
    if (port.dtype == TD_NO_DTYPE)
        port.dtype = td_export_dtype(output);
    port.is_array = output->is_array;
    if (!port.has_shape && knows_ranks && !port.is_array) {
        port =
            (td_port){.dtype = port.dtype, .has_shape = true, .shape.rank = td_export_rank(output)};
        for (int axis = 0; axis < port.shape.rank; axis++)
            port.shape.sizes[axis] = TD_FREE_SIZE;
    }
    add_output(x->graph, output, port);
}

static void add_update(td_exporter *x, const td_loaded_graph *source, const td_update *update,
                       value *const *values, bool knows_ranks) {
    td_builder *builder = &x->builder;
    td_port port = {
        .name = td_arena_printf(&builder->arena, builder->error, "%s@NEXT", update->variable)};
    if (!port.name)
        td_build_abort(builder, TD_RESOURCE_EXHAUSTED);
    if (td_map_get(&source->names, port.name))
        td_export_refuse(x, NULL, "the update of '%s' needs the name '%s', which the graph has",
                         update->variable, port.name);
    td_build_check(builder, td_map_put(&x->names, port.name, x, builder->error));
    add_named_output(x, values[update->value->id], port, knows_ranks);
}

td_export_graph *td_export_translate(td_exporter *x, const td_loaded_graph *source,
                                     const td_binding *variables, const td_map *merges) {
    const td_graph *ir = &source->ir;
    x->graph =
        new_graph(x, ir->input_count + ir->update_count, ir->output_count + ir->update_count);
    /* From a constant state, random numbers would fold, and could decide a shape. */
    x->builder.random = td_export_new_value(x, TD_INT64, TD_SHAPE(2))->example;
    value **values = new_list(x, ir->value_count);
    bool *is_updated = td_build_alloc(&x->builder, ir->value_count, sizeof(bool));
    for (size_t i = 0; i < ir->update_count; i++)
        is_updated[ir->updates[i].target->id] = true;
    for (size_t i = 0; i < ir->input_count; i++) {
        values[i] = translate_input(x, &source->desc->inputs[i]);
        suggest_name(x, values[i], source->desc->inputs[i].name);
    }
    for (size_t i = 0; i < source->variable_count; i++) {
        size_t id = source->variables[i]->id;
        const td_merge *merge = td_map_get(merges, variables[i].name);
        values[id] = merge ? td_export_merged_weight(x, merge)
                           : translate_variable(x, &variables[i], is_updated[id]);
        suggest_name(x, values[id], variables[i].name);
    }
    translate_nodes(x, source, values);

    const bool knows_ranks = has_ranks(source->desc);
    bool *is_listed = td_build_alloc(&x->builder, ir->value_count, sizeof(bool));
    for (size_t i = 0; i < ir->output_count; i++) {
        if (!is_listed[ir->outputs[i]->id])
            add_named_output(x, output_of(x, source, values, i), source->desc->outputs[i],
                             knows_ranks);
        is_listed[ir->outputs[i]->id] = true;
    }
    for (size_t i = 0; i < ir->update_count; i++)
        add_update(x, source, &ir->updates[i], values, knows_ranks);
    return x->graph;
}
