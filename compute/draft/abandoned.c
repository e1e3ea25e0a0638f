#include "compute/draft/abandoned.h"

#include <string.h>

static bool is_read(const td_value *value);

/* Whether the node, as edited, still reads the operand that it was loaded with. */
static bool is_still_used(td_use use) {
    const td_node *node = use.node;
    if (td_draft_has_removed(node))
        return false;
    if (use.position < node->input_count)
        return strcmp(td_draft_input(node, use.position), node->inputs[use.position]->name) == 0;
    const size_t capture = use.position - node->input_count;
    for (const td_attr *attr = node->attrs; attr->name; attr++) {
        const td_loaded_graph *body = td_graph_of(attr);
        if (body && capture >= body->first_capture &&
            capture - body->first_capture < body->capture_count)
            return is_read(body->captures[capture - body->first_capture]);
    }
    return true;
}

static bool is_read(const td_value *value) {
    for (size_t i = 0; i < value->use_count; i++)
        if (is_still_used(value->uses[i]))
            return true;
    return value->is_output;
}

/* What nothing read in the first place stays, since a run may fetch it. */
static bool is_abandoned(const td_value *value) {
    return value->use_count > 0 && !is_read(value);
}

static td_status remove_in_graph(td_draft *draft, const td_loaded_graph *graph) {
    for (size_t i = graph->ir.node_count; i-- > 0;) {
        const td_node *node = graph->ir.nodes[i];
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                TD_TRY(remove_in_graph(draft, td_graph_of(attr)));
        if ((td_node_is(node, "Identity") || td_node_is(node, "Transpose")) &&
            is_abandoned(node->outputs[0]))
            TD_TRY(td_draft_remove(draft, td_draft_graph_of(draft, graph), node->outputs[0]));
    }
    return TD_OK;
}

td_status td_draft_remove_abandoned(td_draft *draft) {
    const td_loaded_graph *graph = &draft->root.graph;
    TD_TRY(remove_in_graph(draft, graph));
    for (size_t i = 0; i < graph->variable_count; i++)
        if (is_abandoned(graph->variables[i]))
            TD_TRY(td_draft_remove(draft, STAILQ_FIRST(&draft->graphs), graph->variables[i]));
    return TD_OK;
}
