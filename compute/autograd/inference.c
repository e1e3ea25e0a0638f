#include "compute/autograd/inference.h"

#include "compute/core/op.h"

#include <string.h>

enum { DROPOUT_TRAINING_MODE = 2 };
enum { FIRST_STATISTIC_INPUT = 3, FIRST_STATISTIC_OUTPUT = 1, STATISTICS = 2 };

/* Rewrites operands as a name for each slot, in schema order, and gives that list to be edited. */
static const char **by_slot(td_operand_names *operands, const td_slot *slots, td_arena *arena,
                            td_error *error) {
    size_t count = (size_t)td_slot_count(slots);
    const char **names = td_arena_alloc(arena, count, sizeof *names, error);
    if (!names)
        return NULL;
    for (size_t slot = 0; slot < count; slot++) {
        names[slot] = "";
        for (size_t i = 0; i < operands->count; i++)
            if (operands->slots ? strcmp(operands->slots[i], slots[slot].name) == 0 : i == slot)
                names[slot] = operands->names[i];
    }
    *operands = (td_operand_names){.names = names, .count = count};
    return names;
}

static bool gathers_statistics(const td_node_desc *node) {
    return strcmp(node->op, "BatchNormalization") == 0 &&
           td_attr_int(node->attrs, "training_mode") != 0;
}

td_status td_node_keep_statistics(td_node_desc *node, size_t number, td_arena *arena,
                                  td_update_desc *updates, td_error *error) {
    if (!gathers_statistics(node))
        return TD_OK;
    const td_op *op = td_op_find(node->op);
    const char **inputs = by_slot(&node->inputs, op->inputs, arena, error);
    const char **outputs = by_slot(&node->outputs, op->outputs, arena, error);
    if (!inputs || !outputs)
        return TD_RESOURCE_EXHAUSTED;
    for (int i = 0; i < STATISTICS; i++) {
        const char **updated = &outputs[FIRST_STATISTIC_OUTPUT + i];
        if (!**updated && !(*updated = td_arena_printf(arena, error, "@running.%zu.%d", number, i)))
            return TD_RESOURCE_EXHAUSTED;
        updates[i] = (td_update_desc){inputs[FIRST_STATISTIC_INPUT + i], *updated};
    }
    return TD_OK;
}

/* Whatever read the new statistics gets the old ones, from nodes that are added to `nodes`. */
static td_status freeze_statistics(td_node_desc *node, td_node_desc *nodes, size_t *count,
                                   td_arena *arena, td_error *error) {
    const td_op *op = td_op_find(node->op);
    const char **inputs = by_slot(&node->inputs, op->inputs, arena, error);
    const char **outputs = by_slot(&node->outputs, op->outputs, arena, error);
    if (!inputs || !outputs)
        return TD_RESOURCE_EXHAUSTED;
    node->outputs.count = FIRST_STATISTIC_OUTPUT;
    for (int i = 0; i < STATISTICS; i++)
        if (*outputs[FIRST_STATISTIC_OUTPUT + i])
            nodes[(*count)++] =
                (td_node_desc){.op = "Identity",
                               .inputs = {&inputs[FIRST_STATISTIC_INPUT + i], .count = 1},
                               .outputs = {&outputs[FIRST_STATISTIC_OUTPUT + i], .count = 1}};
    return TD_OK;
}

static td_status nested_for_inference(const td_graph_desc **graph, td_arena *arena,
                                      td_error *error) {
    td_graph_desc *copy = td_arena_copy(arena, *graph, 1, sizeof *copy, error);
    *graph = copy;
    return copy ? td_desc_for_inference(copy, arena, error) : TD_RESOURCE_EXHAUSTED;
}

static td_status attrs_for_inference(td_node_desc *node, td_arena *arena, td_error *error) {
    if (!node->attrs)
        return TD_OK;
    size_t count = 0;
    while (node->attrs[count].name)
        count++;
    td_attr *attrs = td_arena_copy(arena, node->attrs, count + 1, sizeof *attrs, error);
    if (!attrs)
        return TD_RESOURCE_EXHAUSTED;
    node->attrs = attrs;
    for (td_attr *attr = attrs; attr->name; attr++) {
        if (attr->type == TD_ATTR_GRAPH) {
            attr->loaded = NULL;
            TD_TRY(nested_for_inference(&attr->graph, arena, error));
        } else if (attr->type == TD_ATTR_INT && strcmp(attr->name, "training_mode") == 0) {
            attr->integer = 0;
        }
    }
    return TD_OK;
}

td_status td_desc_for_inference(td_graph_desc *desc, td_arena *arena, td_error *error) {
    size_t count = desc->node_count, room = count;
    for (size_t i = 0; i < count; i++)
        room += gathers_statistics(&desc->nodes[i]) ? STATISTICS : 0;
    td_node_desc *nodes = td_arena_alloc(arena, room, sizeof *nodes, error);
    td_function_desc *functions =
        td_arena_copy(arena, desc->functions, desc->function_count, sizeof *functions, error);
    if (!nodes || !functions)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        td_node_desc *node = &nodes[i];
        *node = desc->nodes[i];
        if (gathers_statistics(node))
            TD_TRY(freeze_statistics(node, nodes, &desc->node_count, arena, error));
        if (strcmp(node->op, "Dropout") == 0) {
            if (!by_slot(&node->inputs, td_op_find(node->op)->inputs, arena, error))
                return TD_RESOURCE_EXHAUSTED;
            node->inputs.count = DROPOUT_TRAINING_MODE;
        }
        TD_TRY(attrs_for_inference(node, arena, error));
    }
    for (size_t i = 0; i < desc->function_count; i++)
        TD_TRY(nested_for_inference(&functions[i].graph, arena, error));
    desc->nodes = nodes;
    desc->functions = functions;
    return TD_OK;
}
