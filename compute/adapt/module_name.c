/* Exporters leave a module's path in one of two places:
 *
 *     the weight's name    layers.0.query.weight, layers.0.query.MatMul.weight_Q4
 *     the node's name      /layers/layers.0/query/MatMul, beside a weight like onnx::MatMul_787 */
#include "compute/adapt/module_name.h"

#include "compute/core/schema.h"

#include <string.h>

static bool ends_with(const char *text, size_t length, const char *suffix) {
    return length > strlen(suffix) &&
           memcmp(text + length - strlen(suffix), suffix, strlen(suffix)) == 0;
}

/* The length of the path in a weight's name, or 0. Quantizers append to the word "weight". */
static size_t path_in_weight_name(const char *name) {
    size_t length = strlen(name);
    while (length > 0 && !(ends_with(name, length, ".weight") && strchr("._", name[length])))
        length--;
    if (length == 0)
        return 0;
    length -= strlen(".weight");
    return ends_with(name, length, ".MatMul") ? length - strlen(".MatMul") : length;
}

/* Joins all but the last part with dots. An item of a container repeats the container's name, as
 * "layers.0" does, and that is then left out. */
static const char *path_in_node_name(const char *name, td_arena *arena, td_error *error) {
    char *path = td_arena_alloc(arena, strlen(name) + 1, 1, error);
    size_t length = 0;
    for (const char *end; path && (end = strchr(name, '/')); name = end + 1) {
        size_t part = (size_t)(end - name);
        part -= part > 0 && name[part - 1] == '.';
        bool is_repeated = length + part > 0 && strncmp(end + 1, name, part) == 0 &&
                           end[1 + part] == '.' && name[part] == '/';
        if (part == 0 || is_repeated)
            continue;
        if (length > 0)
            path[length++] = '.';
        memcpy(path + length, name, part);
        length += part;
    }
    return path;
}

/* A head that is tied to an embedding may have the embedding's name. */
static bool is_table(const td_value *weight) {
    for (size_t i = 0; i < weight->use_count; i++)
        if (td_node_is(weight->uses[i].node, "Gather"))
            return true;
    return false;
}

const char *td_module_name(const td_layer *layer, const char *origin, td_arena *arena,
                           td_error *error) {
    const char *weight = origin ? origin : layer->weight->name;
    const size_t length = path_in_weight_name(weight);
    if (layer->product->name && (length == 0 || is_table(layer->weight))) {
        const char *path = path_in_node_name(layer->product->name, arena, error);
        if (!path || path[0])
            return path;
    }
    return length > 0 ? td_arena_string(arena, weight, length, error) : weight;
}
