#include "server/models/group/fingerprint.h"

#include <string.h>
#include <xxhash.h>

static uint64_t hash_bytes(const void *data, size_t size, uint64_t hash) {
    return XXH3_64bits_withSeed(data, size, hash);
}

static uint64_t hash_text(const char *text, uint64_t hash) {
    return hash_bytes(text, strlen(text), hash);
}

uint64_t td_hash_number(double number, uint64_t hash) {
    return hash_bytes(&number, sizeof number, hash);
}

uint64_t td_hash_name_set(td_strings names) {
    uint64_t sum = 0;
    for (size_t i = 0; i < names.count; i++)
        sum += hash_text(names.items[i], 0);
    return sum;
}

/* A float shares its bytes with `integer`. */
static uint64_t hash_scalar_attr(const td_attr *attr, uint64_t hash) {
    if (attr->type == TD_ATTR_INT || attr->type == TD_ATTR_FLOAT)
        return hash_bytes(&attr->integer, sizeof attr->integer, hash);
    return attr->type == TD_ATTR_STRING ? hash_text(attr->string, hash) : hash;
}

static uint64_t hash_attr(const td_attr *attr, uint64_t hash) {
    if (attr->type == TD_ATTR_INTS)
        return hash_bytes(attr->ints.items, attr->ints.count * sizeof *attr->ints.items, hash);
    if (attr->type == TD_ATTR_FLOATS)
        return hash_bytes(attr->floats.items, attr->floats.count * sizeof *attr->floats.items,
                          hash);
    if (attr->type == TD_ATTR_TENSOR) {
        const td_tensor *tensor = attr->loaded;
        return td_host_can_read(tensor) ? hash_bytes(tensor->data, td_tensor_bytes(tensor), hash)
                                        : hash;
    }
    if (attr->type == TD_ATTR_GRAPH)
        return td_hash_graph_details(td_graph_of(attr), hash);
    return hash_scalar_attr(attr, hash);
}

uint64_t td_hash_graph_fingerprint(const td_loaded_graph *graph, uint64_t hash) {
    for (size_t i = 0; i < graph->variable_count; i++)
        hash = hash_text(graph->variables[i]->name, hash);
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        hash = hash_text(node->op->name, hash);
        /* A trainer's own nodes have lists: its classes' weights, and its parameters' options. */
        bool is_internal = node->op->flags & TD_OP_INTERNAL;
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            hash = is_internal ? hash_attr(attr, hash) : hash_scalar_attr(attr, hash);
    }
    return hash;
}

/* `value` is NULL for an operand that is left out. */
static uint64_t hash_id(const td_value *value, uint64_t hash) {
    return value ? hash_bytes(&value->id, sizeof value->id, hash) : hash + 1;
}

uint64_t td_hash_graph_details(const td_loaded_graph *graph, uint64_t hash) {
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        hash = hash_text(node->op->name, hash);
        for (size_t k = 0; k < td_node_operand_count(node); k++)
            hash = hash_id(node->inputs[k], hash);
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            hash = hash_attr(attr, hash);
    }
    for (size_t i = 0; i < graph->ir.update_count; i++)
        hash = hash_id(graph->ir.updates[i].value, hash);
    return hash;
}
