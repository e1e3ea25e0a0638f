/* Removes the nodes that no output needs. What is left has `needed_in` set to the new round. */
#include "compute/export/exporter.h"

static bool is_needed(const td_exporter *x, const td_export_node *node) {
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i] && node->outputs[i]->needed_in == x->pruning_round)
            return true;
    return false;
}

static void mark_needed(const td_exporter *x, td_export_value *const *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (values[i])
            values[i]->needed_in = x->pruning_round;
}

static void prune_graph(td_exporter *x, td_export_graph *graph) {
    mark_needed(x, graph->inputs, graph->input_count);
    mark_needed(x, graph->outputs, graph->output_count);
    td_export_node *previous = NULL;
    for (td_export_node *node = TAILQ_LAST(&graph->nodes, td_export_nodes); node; node = previous) {
        previous = TAILQ_PREV(node, td_export_nodes, link);
        if (!is_needed(x, node)) {
            TAILQ_REMOVE(&graph->nodes, node, link);
            continue;
        }
        mark_needed(x, node->inputs, node->input_count);
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                prune_graph(x, attr->loaded);
    }
}

void td_export_prune(td_exporter *x, td_export_graph *graph) {
    x->pruning_round++;
    prune_graph(x, graph);
}
