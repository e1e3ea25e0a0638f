#include "compute/graph/loader/check_names.h"

#include "compute/core/schema.h"

#include <string.h>

#define MOST_LISTED 100

typedef struct {
    const char *names[MOST_LISTED];
    size_t count;
    bool trusted;
} missing_ops;

static void note_if_missing(missing_ops *missing, const char *name) {
    const td_op *op = td_op_find(name);
    if (op && (missing->trusted || !(op->flags & TD_OP_INTERNAL)))
        return;
    for (size_t i = 0; i < missing->count; i++)
        if (strcmp(missing->names[i], name) == 0)
            return;
    if (missing->count < MOST_LISTED)
        missing->names[missing->count++] = name;
}

static void find_missing(missing_ops *missing, const td_graph_desc *desc) {
    for (size_t i = 0; i < desc->node_count; i++) {
        note_if_missing(missing, desc->nodes[i].op);
        for (const td_attr *attr = desc->nodes[i].attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                find_missing(missing, attr->graph);
    }
    for (size_t i = 0; i < desc->function_count; i++)
        find_missing(missing, desc->functions[i].graph);
}

/* All ops would not fit into a message, so it shows those that start alike. */
static void list_similar(const char *name, td_error *error) {
    size_t count = 0;
    const td_op *const *ops = td_op_list(&count);
    const char *separator = ", among them ";
    for (size_t i = 0; i < count; i++)
        if (!(ops[i]->flags & TD_OP_INTERNAL) && strncasecmp(ops[i]->name, name, 1) == 0) {
            td_error_append(error, "%s%s", separator, ops[i]->name);
            separator = ", ";
        }
}

td_status td_check_ops(const td_graph_desc *desc, bool trusted, td_error *error) {
    missing_ops missing;
    missing.count = 0;
    missing.trusted = trusted;
    find_missing(&missing, desc);
    if (missing.count == 0)
        return TD_OK;
    td_error_set(error, "there is no op ");
    for (size_t i = 0; i < missing.count; i++)
        td_error_append(error, "%s%.80s", i ? ", " : "", missing.names[i]);
    td_error_append(error, "; op.list gives those that there are");
    if (missing.count == 1)
        list_similar(missing.names[0], error);
    return TD_UNSUPPORTED;
}

static td_status count_by_slot(const td_slot *slots, const char *side, td_operand_names given,
                               size_t *counts, td_error *error) {
    for (size_t i = 0; i < given.count; i++) {
        int slot = td_slot_find(slots, given.slots[i]);
        if (slot < 0) {
            td_error_set(error, "there is no %s '%s'", side, given.slots[i]);
            td_list_slots(slots, side, error);
            return TD_INVALID_ARGUMENT;
        }
        if (++counts[slot] > 1 && !(slots[slot].flags & TD_VARIADIC))
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s %s takes one value, not a list", side,
                           slots[slot].name);
    }
    return TD_OK;
}

td_status td_order_names(const td_slot *slots, const char *side, td_operand_names given,
                         td_arena *arena, td_strings *ordered, td_error *error) {
    size_t counts[TD_MAX_SLOTS] = {0}, count = given.count;
    int variadic = td_variadic_slot(slots);
    if (given.slots) {
        TD_TRY(count_by_slot(slots, side, given, counts, error));
        count = (size_t)td_slot_count(slots) + (variadic < 0 ? 0 : counts[variadic] - 1);
    }
    if (!given.slots && variadic < 0) { /* Empty names at the end count as not given. */
        while (given.count > 0 && !given.names[given.count - 1][0])
            given.count--;
        count = given.count;
    }
    TD_TRY(td_positions_for(slots, side, count, &count, error));
    const char **names = td_arena_alloc(arena, count, sizeof(char *), error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        names[i] = "";
    size_t placed[TD_MAX_SLOTS] = {0};
    for (size_t i = 0; i < given.count; i++) {
        size_t position = i;
        if (given.slots) {
            int slot = td_slot_find(slots, given.slots[i]);
            position = td_slot_span(slots, count, slot).first + placed[slot]++;
        }
        names[position] = given.names[i];
    }
    *ordered = (td_strings){names, count};
    return TD_OK;
}
