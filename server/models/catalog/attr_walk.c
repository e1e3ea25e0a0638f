#include "server/models/catalog/attr_walk.h"

td_status td_walk_tensor_attrs(const td_graph_desc *graph, td_attr_walk *walk) {
    for (size_t i = 0; i < graph->node_count; i++)
        for (const td_attr *attr = graph->nodes[i].attrs; attr && attr->name; attr++) {
            if (attr->type == TD_ATTR_GRAPH) {
                walk->has_subgraph = true;
                TD_TRY(td_walk_tensor_attrs(attr->graph, walk));
            } else if (attr->type == TD_ATTR_TENSOR) {
                if (walk->visit)
                    TD_TRY(walk->visit(walk->context, (td_attr *)attr, walk->count));
                walk->count++;
            }
        }
    for (size_t i = 0; i < graph->function_count; i++)
        TD_TRY(td_walk_tensor_attrs(graph->functions[i].graph, walk));
    return TD_OK;
}
