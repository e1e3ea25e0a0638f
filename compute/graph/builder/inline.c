/* Emits whole graphs, and the nodes whose expansion was put off. */
#include "compute/core/random_key.h"
#include "compute/graph/builder/branches.h"
#include "compute/graph/builder/float16.h"
#include "compute/graph/builder/internal.h"

/* `operands` is scratch memory, with room for the node's operands and outputs. */
static void inline_node(td_builder *builder, const td_node *node, td_value **values,
                        td_value **operands) {
    td_value **outputs = operands + td_node_operand_count(node);
    for (size_t i = 0; i < td_node_operand_count(node); i++) {
        const td_value *input = node->inputs[i];
        operands[i] = input ? values[input->id] : NULL;
    }
    td_emit_unrounded(builder, node, operands, outputs);
    if (td_node_is(node, "If") && !td_value_current(operands[0])->constant) /* It was appended. */
        td_size_by_branches(builder, builder->graph.nodes[builder->graph.node_count - 1]);
    for (size_t i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        values[node->outputs[i]->id] = outputs[i];
        if (outputs[i] && !outputs[i]->name)
            outputs[i]->name = node->outputs[i]->name;
    }
}

void td_inline_into(td_builder *builder, const td_loaded_graph *graph, td_value **values,
                    const bool *needed) {
    if (++builder->depth > TD_MAX_GRAPH_DEPTH)
        td_build_fail(builder, TD_RESOURCE_EXHAUSTED, "graphs nest past the limit of %d",
                      TD_MAX_GRAPH_DEPTH);
    size_t most_operands = 0;
    for (size_t i = 0; i < graph->ir.node_count; i++)
        most_operands = TD_MAX(most_operands, td_node_operand_count(graph->ir.nodes[i]) +
                                                  graph->ir.nodes[i]->output_count);
    td_value **operands = td_build_alloc(builder, most_operands, sizeof(td_value *));

    /* A node's random keys depend on where it is, and not on which other nodes are needed. */
    uint64_t outer_path = builder->key_path, keys_drawn = builder->keys_drawn + 1;
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        if (needed && !needed[i])
            continue;
        builder->key_path = td_mix(td_mix(outer_path, keys_drawn), i);
        builder->keys_drawn = 0;
        inline_node(builder, graph->ir.nodes[i], values, operands);
    }
    builder->key_path = outer_path;
    builder->keys_drawn = keys_drawn;
    builder->depth--;
}

void td_inline(td_builder *builder, const td_loaded_graph *graph, td_value *const *inputs,
               size_t input_count, td_value *const *captures, td_value **outputs,
               size_t output_count) {
    if (input_count > graph->ir.input_count)
        td_build_fail(builder, TD_INVALID_ARGUMENT, "its graph takes %zu inputs, not %zu",
                      graph->ir.input_count, input_count);
    if (output_count > graph->ir.output_count)
        td_build_fail(builder, TD_INVALID_ARGUMENT, "its graph gives %zu outputs, not %zu",
                      graph->ir.output_count, output_count);
    td_value **values = td_build_alloc(builder, graph->ir.value_count, sizeof(td_value *));
    for (size_t i = 0; i < input_count; i++)
        values[graph->ir.inputs[i]->id] = inputs[i];
    for (size_t i = 0; i < graph->capture_count; i++)
        values[graph->captures[i]->id] = captures[i];
    td_inline_into(builder, graph, values, NULL);
    for (size_t i = 0; i < output_count; i++)
        outputs[i] = values[graph->ir.outputs[i]->id];
}

bool td_expand_late(td_builder *builder) {
    bool found = false;
    for (size_t i = 0, count = builder->graph.node_count; i < count; i++) {
        td_node *node = builder->graph.nodes[i];
        if (!(node->op->flags & TD_OP_LATE) || node->expanded)
            continue;
        for (size_t k = 0; k < td_node_operand_count(node); k++)
            node->inputs[k] = td_value_current(node->inputs[k]);
        td_value **outputs = td_build_alloc(builder, node->output_count, sizeof(td_value *));
        td_builder_emit_for(builder, node, NULL);
        builder->phase = TD_BACKWARD;
        td_expand(builder, node, outputs);
        for (size_t k = 0; k < node->output_count; k++)
            if (node->outputs[k])
                td_value_replace(node->outputs[k], outputs[k]);
        node->expanded = true;
        found = true;
    }
    td_builder_emit_for(builder, NULL, NULL);
    return found;
}
