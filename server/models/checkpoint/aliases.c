#include "server/models/checkpoint/aliases.h"

#include "server/models/checkpoint/repair.h"

typedef struct {
    td_map aliases; /* to the names of their variables */
    td_map unused;
    td_map stored; /* from a variable's name to the tensor that it takes */
} name_index;

static bool has_variable(const td_model *model, const char *name) {
    return td_scope_find_local(td_model_variables(model), name) != NULL;
}

static td_status index_names(const td_model *model, const td_safetensors *contents, name_index *n,
                             td_error *error) {
    const td_graph_desc *desc = td_model_graph(model)->desc;
    for (size_t i = 0; i < desc->mark_count; i++) {
        const td_mark *mark = &desc->marks[i];
        if (has_variable(model, mark->name))
            continue;
        if (mark->kind == TD_MARK_ALIAS && has_variable(model, mark->value))
            TD_TRY(td_map_put(&n->aliases, mark->name, (void *)mark->value, error));
        if (mark->kind == TD_MARK_UNUSED)
            TD_TRY(td_map_put(&n->unused, mark->name, (void *)mark, error));
    }
    /* safetensors.torch.save_model notes each name that it dropped, with the one that it kept. */
    for (size_t i = 0; i < contents->metadata_count; i++) {
        const td_metadata *entry = &contents->metadata[i];
        if (td_map_get(&n->unused, entry->value) && has_variable(model, entry->key))
            TD_TRY(td_map_put(&n->aliases, entry->value, (void *)entry->key, error));
    }
    for (size_t i = 0; i < contents->tensor_count; i++)
        TD_TRY(td_map_put(&n->stored, contents->tensors[i].name, (void *)&contents->tensors[i],
                          error));
    return TD_OK;
}

/* An alias whose elements differ from its variable's keeps its name, and so is unexpected. */
static td_status resolve(name_index *n, td_arena *arena, td_safetensors *contents,
                         td_error *error) {
    td_variable_desc *kept = td_arena_alloc(arena, contents->tensor_count, sizeof *kept, error);
    if (!kept)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (size_t i = 0; i < contents->tensor_count; i++) {
        td_variable_desc tensor = contents->tensors[i];
        const char *variable = td_map_get(&n->aliases, tensor.name);
        const td_variable_desc *stored = variable ? td_map_get(&n->stored, variable) : NULL;
        if (stored && td_literal_equals(&stored->value, &tensor.value))
            continue;
        if (!variable && td_map_get(&n->unused, tensor.name))
            continue;
        if (variable && !stored) {
            tensor.name = variable;
            TD_TRY(td_map_put(&n->stored, variable, &kept[count], error));
        }
        kept[count++] = tensor;
    }
    contents->tensors = kept;
    contents->tensor_count = count;
    return TD_OK;
}

td_status td_checkpoint_resolve_names(const td_model *model, td_arena *arena,
                                      td_safetensors *contents, td_error *error) {
    TD_TRY(td_checkpoint_repair(model, arena, contents, error));
    const td_map empty = {.account = arena->account};
    name_index n = {empty, empty, empty};
    td_status status = index_names(model, contents, &n, error);
    if (status == TD_OK)
        status = resolve(&n, arena, contents, error);
    td_map_clear(&n.aliases);
    td_map_clear(&n.unused);
    td_map_clear(&n.stored);
    return status;
}

td_status td_checkpoint_list_optional(const td_model *model, td_map *names, td_error *error) {
    const td_graph_desc *desc = td_model_graph(model)->desc;
    for (size_t i = 0; i < desc->mark_count; i++)
        if (desc->marks[i].kind == TD_MARK_CONSTANT)
            TD_TRY(td_map_put(names, desc->marks[i].name, (void *)&desc->marks[i], error));
    return TD_OK;
}
