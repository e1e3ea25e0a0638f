/* Common subexpression elimination: merges equal small constants, and nodes that apply the same op
 * with the same attributes to the same values.
 *
 * It visits the nodes in order, and looks each up in a hash table with linear probing. A node's
 * inputs have been merged by then, so they are compared by address, and one visit is enough. */
#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"
#include "compute/passes/passes.h"

#include <string.h>

/* In bytes. Large weights are hardly ever equal, but what each layer folds for itself often is,
 * such as the positions from which it makes a mask. That has no name. */
#define LARGEST_COMPARED 128
#define LARGEST_UNNAMED 32768

typedef struct {
    td_node **nodes;
    td_value **constants;
    size_t mask; /* of both tables, which are at most half full */
    bool changed;
} tables;

static bool is_comparable(const td_value *value) {
    return value && value->constant && !value->traced && value->constant->kind == TD_DENSE &&
           td_is_readable_constant(value) &&
           td_tensor_bytes(value->constant) <= (value->name ? LARGEST_COMPARED : LARGEST_UNNAMED);
}

static td_value *first_equal_constant(tables *seen, td_value *value) {
    const td_tensor *tensor = value->constant;
    size_t bytes = td_tensor_bytes(tensor);
    for (size_t at = td_hash(tensor->data, bytes, tensor->dtype);; at++) {
        td_value **entry = &seen->constants[at & seen->mask];
        if (!*entry)
            *entry = value;
        if (*entry == value ||
            ((*entry)->dtype == value->dtype && td_shape_equal(&(*entry)->shape, &value->shape) &&
             memcmp((*entry)->constant->data, tensor->data, bytes) == 0))
            return *entry;
    }
}

/* Whether `earlier` computes all that `node` does. */
static bool can_stand_for(const td_node *earlier, const td_node *node) {
    size_t count = td_node_operand_count(node);
    if (earlier->op != node->op || td_node_operand_count(earlier) != count ||
        earlier->output_count != node->output_count ||
        memcmp(earlier->inputs, node->inputs, count * sizeof(td_value *)) != 0)
        return false;
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i] && !earlier->outputs[i])
            return false;
    return td_attrs_equal(earlier->attrs, node->attrs);
}

static void merge_node(tables *seen, td_node *node) {
    size_t count = td_node_operand_count(node);
    for (size_t i = 0; i < count; i++) {
        td_value *input = td_value_current(node->inputs[i]);
        if (is_comparable(input))
            input = first_equal_constant(seen, input);
        seen->changed |= input != node->inputs[i];
        node->inputs[i] = input;
    }
    if (td_node_has_effects(node) || (node->op->flags & TD_OP_LATE))
        return;
    size_t at = td_hash(node->inputs, count * sizeof(td_value *),
                        td_attrs_hash(node->attrs, node->op_index));
    while (seen->nodes[at & seen->mask] && !can_stand_for(seen->nodes[at & seen->mask], node))
        at++;
    td_node **entry = &seen->nodes[at & seen->mask];
    if (!*entry) {
        *entry = node;
        return;
    }
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            td_value_replace(node->outputs[i], (*entry)->outputs[i]);
    seen->changed = true;
}

bool td_merge_duplicates(td_builder *builder) {
    const td_graph *graph = &builder->graph;
    size_t most = graph->node_count, size = 8;
    for (size_t i = 0; i < graph->node_count; i++)
        most += td_node_operand_count(graph->nodes[i]);
    while (size < 2 * most)
        size *= 2;
    tables seen = {.mask = size - 1};
    seen.nodes = td_alloc_zeroed(builder->job->account, 2 * size, sizeof(void *), builder->error);
    if (!seen.nodes)
        td_build_fail(builder, TD_RESOURCE_EXHAUSTED, "%s", builder->error->message);
    seen.constants = (td_value **)(seen.nodes + size);
    for (size_t i = 0; i < graph->node_count; i++)
        merge_node(&seen, graph->nodes[i]);
    td_free(seen.nodes);
    if (seen.changed)
        td_builder_tidy(builder);
    return seen.changed;
}
