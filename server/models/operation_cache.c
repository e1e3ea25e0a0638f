/* A direct-mapped cache, keyed by the op and its numbers of inputs and outputs. The cached
 * operations serve all sessions, so their operands have fixed names, and no account is charged for
 * them. */
#include "server/models/operation_cache.h"

#include <string.h>

static const char *const input_names[] = {"x0", "x1", "x2", "x3"};
static const char *const output_names[] = {"y0", "y1"};

static bool is_cacheable(const td_operand_names *operands, size_t most) {
    if (operands->slots || operands->count > most)
        return false;
    for (size_t i = 0; i < operands->count; i++)
        if (!operands->names[i][0])
            return false;
    return true;
}

static bool is_alike(const td_node_desc *a, const td_node_desc *b) {
    return a->inputs.count == b->inputs.count && a->outputs.count == b->outputs.count &&
           strcmp(a->op, b->op) == 0;
}

static size_t slot_of(const td_node_desc *desc) {
    size_t hash = (desc->inputs.count * 3) + desc->outputs.count;
    for (const char *letter = desc->op; *letter; letter++)
        hash = (hash * 31) + (unsigned char)*letter;
    return hash % TD_CACHED_OPERATIONS;
}

TD_COLD static bool replace(td_operation **slot, td_pool *pool, const td_node_desc *desc) {
    td_node_desc anonymous = *desc;
    anonymous.inputs.names = input_names;
    anonymous.outputs.names = output_names;
    td_operation *made = NULL;
    td_job job;
    td_job_init(&job, pool, NULL);
    if (td_operation_create(&job, &anonymous, &made) != TD_OK)
        return false;
    td_operation_release(*slot);
    *slot = made;
    return true;
}

td_operation *td_operation_cache_get(td_operation_cache *cache, td_pool *pool,
                                     const td_node_desc *desc) {
    if ((desc->attrs && desc->attrs->name) ||
        !is_cacheable(&desc->inputs, TD_COUNT_OF(input_names)) ||
        !is_cacheable(&desc->outputs, TD_COUNT_OF(output_names)))
        return NULL;
    td_operation **slot = &cache->operations[slot_of(desc)];
    bool is_hit = *slot && is_alike(td_operation_node(*slot)->desc, desc);
    if (!is_hit && !replace(slot, pool, desc))
        return NULL;
    return td_operation_retain(*slot);
}

void td_operation_cache_clear(td_operation_cache *cache) {
    for (size_t i = 0; i < TD_CACHED_OPERATIONS; i++)
        td_operation_release(cache->operations[i]);
    *cache = (td_operation_cache){0};
}
