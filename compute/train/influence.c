#include "compute/train/influence.h"

#include "compute/autograd/differentiate.h"

/* The most influence that can pass from a node's outputs back to one of its operands. */
static td_influence most_through(const td_node *node, size_t position) {
    if (position < node->input_count && (td_input_slot(node, position)->flags & TD_SHAPE_ONLY))
        return TD_PRECEDES_LOSS;
    if (td_gradient_enters(node, position) && !(node->op->flags & TD_OP_ZERO_GRADIENT))
        return TD_GETS_GRADIENT;
    return TD_CHANGES_LOSS;
}

td_status td_trace_influences(const td_loaded_graph *graph, const td_value *loss, td_arena *arena,
                              td_influence **influences, td_error *error) {
    td_influence *found = td_arena_alloc(arena, graph->ir.value_count, sizeof *found, error);
    if (!found)
        return TD_RESOURCE_EXHAUSTED;
    found[loss->id] = TD_GETS_GRADIENT;
    for (size_t i = graph->ir.node_count; i-- > 0;) {
        const td_node *node = graph->ir.nodes[i];
        td_influence of_outputs = TD_NO_INFLUENCE;
        for (size_t k = 0; k < node->output_count; k++)
            if (node->outputs[k])
                of_outputs = TD_MAX(of_outputs, found[node->outputs[k]->id]);
        for (size_t k = 0; k < td_node_operand_count(node); k++) {
            if (!node->inputs[k])
                continue;
            td_influence most = most_through(node, k);
            td_influence passed = TD_MIN(of_outputs, most);
            found[node->inputs[k]->id] = TD_MAX(found[node->inputs[k]->id], passed);
        }
    }
    *influences = found;
    return TD_OK;
}
