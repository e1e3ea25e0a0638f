#include "compute/compose/composition.h"

#include <string.h>

td_status td_list_append(td_composition *composition, td_growing_list *list, const void *item,
                         size_t size) {
    if (list->count == list->capacity) {
        size_t capacity = TD_MAX(2 * list->capacity, 4);
        void *items = td_arena_alloc(&composition->arena, capacity, size, composition->error);
        if (!items)
            return TD_RESOURCE_EXHAUSTED;
        if (list->count > 0)
            memcpy(items, list->items, list->count * size);
        list->items = items;
        list->capacity = capacity;
    }
    memcpy((char *)list->items + (list->count++ * size), item, size);
    return TD_OK;
}

td_status td_count_key(td_composition *composition, td_map *counts, const char *key,
                       size_t *before) {
    size_t *count = td_map_get(counts, key);
    if (!count) {
        count = td_arena_alloc(&composition->arena, 1, sizeof *count, composition->error);
        if (!count)
            return TD_RESOURCE_EXHAUSTED;
        TD_TRY(td_map_put(counts, key, count, composition->error));
    }
    *before = (*count)++;
    return TD_OK;
}

td_status td_qualify(td_composition *composition, const td_callee *callee, const char **name) {
    if (!*name)
        return TD_OK;
    *name = td_arena_printf(&composition->arena, composition->error, "%s.%s", callee->name, *name);
    return *name ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

td_status td_new_value_name(const td_graph_copy *copy, const char *name, const char **unique) {
    td_composition *composition = copy->composition;
    if (copy->callee)
        TD_TRY(td_qualify(composition, copy->callee, &name));
    size_t earlier = 0;
    TD_TRY(td_count_key(composition, &composition->name_counts, name, &earlier));
    while (earlier > 0) { /* A name with a number may be taken too. */
        name =
            td_arena_printf(&composition->arena, composition->error, "%s#%zu", name, earlier + 1);
        if (!name)
            return TD_RESOURCE_EXHAUSTED;
        TD_TRY(td_count_key(composition, &composition->name_counts, name, &earlier));
    }
    *unique = name;
    return TD_OK;
}

td_status td_add_unary_node(const td_graph_copy *copy, td_node_desc node, const char *input,
                            const char *output) {
    td_composition *composition = copy->composition;
    const char *operands[] = {input, output};
    const char **names = td_arena_copy(&composition->arena, (const void *)operands, 2,
                                       sizeof *names, composition->error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    node.inputs = (td_operand_names){.names = &names[0], .count = 1};
    node.outputs = (td_operand_names){.names = &names[1], .count = 1};
    return td_list_append(composition, copy->nodes, &node, sizeof node);
}

td_status td_require_value(const td_graph_copy *copy, const td_value *value) {
    const char *missing = copy->values[value->id].missing;
    if (!missing)
        return TD_OK;
    return TD_FAIL(copy->composition->error, TD_INVALID_ARGUMENT,
                   "'%.200s' depends on %.400s, which the call leaves out", value->name, missing);
}
