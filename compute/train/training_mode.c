#include "compute/train/training_mode.h"

#include "compute/core/op.h"

#include <string.h>

enum { DROPOUT_TRAINING_MODE = 2 };

/* Among BatchNormalization's operands: the mean, the variance and the number of batches. */
enum { FIRST_STATISTIC_INPUT = 3, FIRST_STATISTIC_OUTPUT = 1, STATISTICS = 3 };

/* The new value of a statistic is called VARIABLE@running.NUMBER, unless the graph names it. */
#define RUNNING "@running."

typedef enum { INFERENCE, TRAINING } mode;

static td_status set_graph_mode(td_graph_desc *desc, mode wanted, td_arena *arena, td_error *error);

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
           td_attr_int_or(node->attrs, "training_mode", 0) != 0;
}

td_status td_node_keep_statistics(td_node_desc *node, size_t number, td_arena *arena,
                                  td_map *newest, td_error *error) {
    if (!gathers_statistics(node))
        return TD_OK;
    const td_op *op = td_op_find(node->op);
    const char **inputs = by_slot(&node->inputs, op->inputs, arena, error);
    const char **outputs = by_slot(&node->outputs, op->outputs, arena, error);
    if (!inputs || !outputs)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < STATISTICS; i++) {
        const char *statistic = inputs[FIRST_STATISTIC_INPUT + i];
        const char *earlier = td_map_get(newest, statistic);
        if (!statistic[0] || (earlier && !td_attr_int_or(node->attrs, "trains", 0)))
            continue;
        const char **updated = &outputs[FIRST_STATISTIC_OUTPUT + i];
        if ((*updated)[0] == '\0')
            *updated = td_arena_printf(arena, error, "%s" RUNNING "%zu", statistic,
                                       (number * STATISTICS) + i);
        if (!*updated)
            return TD_RESOURCE_EXHAUSTED;
        if (earlier)
            inputs[FIRST_STATISTIC_INPUT + i] = earlier;
        TD_TRY(td_map_put(newest, statistic, (void *)*updated, error));
    }
    return TD_OK;
}

/* Undoes td_node_keep_statistics. Whatever else read the new statistics gets the old ones, from
 * nodes that are added to `nodes`. */
static td_status freeze_statistics(td_node_desc *node, td_node_desc *nodes, size_t *count,
                                   td_arena *arena, td_error *error) {
    const td_op *op = td_op_find(node->op);
    const char **inputs = by_slot(&node->inputs, op->inputs, arena, error);
    const char **outputs = by_slot(&node->outputs, op->outputs, arena, error);
    if (!inputs || !outputs)
        return TD_RESOURCE_EXHAUSTED;
    node->outputs.count = FIRST_STATISTIC_OUTPUT;
    for (int i = 0; i < STATISTICS; i++) {
        const char **old = &inputs[FIRST_STATISTIC_INPUT + i];
        const char **updated = &outputs[FIRST_STATISTIC_OUTPUT + i];
        const char *suffix = strstr(*old, RUNNING);
        if (suffix)
            *old = td_arena_string(arena, *old, (size_t)(suffix - *old), error);
        if (!*old)
            return TD_RESOURCE_EXHAUSTED;
        if ((*updated)[0] != '\0' && !strstr(*updated, RUNNING))
            nodes[(*count)++] = (td_node_desc){
                .op = "Identity", .inputs = {old, .count = 1}, .outputs = {updated, .count = 1}};
    }
    return TD_OK;
}

static td_status set_nested_mode(const td_graph_desc **graph, mode wanted, td_arena *arena,
                                 td_error *error) {
    td_graph_desc *copy = td_arena_copy(arena, *graph, 1, sizeof *copy, error);
    *graph = copy;
    return copy ? set_graph_mode(copy, wanted, arena, error) : TD_RESOURCE_EXHAUSTED;
}

/* Sets the node's attribute `training_mode` or a Constant's value, and the mode of its subgraphs.
 */
static td_status set_attrs_mode(td_node_desc *node, mode wanted, td_arena *arena, td_error *error) {
    size_t count = 0;
    while (node->attrs && node->attrs[count].name)
        count++;
    if (count == 0)
        return TD_OK;
    /* With room for `training_mode`, and for the end of the list. */
    td_attr *attrs = td_arena_alloc(arena, count + 2, sizeof *attrs, error);
    if (!attrs)
        return TD_RESOURCE_EXHAUSTED;
    node->attrs = memcpy(attrs, node->attrs, count * sizeof *attrs);
    td_attr *training_mode = (td_attr *)td_attr_find(attrs, "training_mode");
    if (wanted == TRAINING && td_attr_int_or(attrs, "trains", 0)) {
        if (!training_mode)
            training_mode = &attrs[count];
        *training_mode = (td_attr)TD_INT("training_mode", 1);
    }
    if (wanted == INFERENCE && training_mode)
        *training_mode = (td_attr)TD_INT("training_mode", 0);
    td_attr *number = (td_attr *)td_attr_find(attrs, "value_float");
    const td_attr *for_trainers = td_attr_find(attrs, "training_float");
    if (wanted == TRAINING && number && for_trainers) {
        *number = *for_trainers;
        number->name = "value_float";
    }
    for (td_attr *attr = attrs; attr->name; attr++) {
        if (attr->type == TD_ATTR_GRAPH) {
            attr->loaded = NULL;
            TD_TRY(set_nested_mode(&attr->graph, wanted, arena, error));
        }
    }
    return TD_OK;
}

static td_status set_graph_mode(td_graph_desc *desc, mode wanted, td_arena *arena,
                                td_error *error) {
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
        if (wanted == INFERENCE && gathers_statistics(node))
            TD_TRY(freeze_statistics(node, nodes, &desc->node_count, arena, error));
        if (wanted == INFERENCE && strcmp(node->op, "Dropout") == 0) {
            if (!by_slot(&node->inputs, td_op_find(node->op)->inputs, arena, error))
                return TD_RESOURCE_EXHAUSTED;
            node->inputs.count = DROPOUT_TRAINING_MODE;
        }
        TD_TRY(set_attrs_mode(node, wanted, arena, error));
    }
    for (size_t i = 0; i < desc->function_count; i++)
        TD_TRY(set_nested_mode(&functions[i].graph, wanted, arena, error));
    desc->nodes = nodes;
    desc->functions = functions;
    return TD_OK;
}

td_status td_desc_for_training(td_graph_desc *desc, td_arena *arena, td_error *error) {
    return set_graph_mode(desc, TRAINING, arena, error);
}

td_status td_desc_for_inference(td_graph_desc *desc, td_arena *arena, td_error *error) {
    return set_graph_mode(desc, INFERENCE, arena, error);
}
