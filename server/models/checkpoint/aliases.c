#include "server/models/checkpoint/aliases.h"

typedef struct {
    td_map aliases; /* to the names of their variables */
    td_map unused;  /* the set of names that the exporter left out of the graph */
    td_map stored;  /* from a variable's name to the tensor that it takes */
} name_index;

static bool has_variable(const td_model *model, const char *name) {
    return td_scope_find_local(td_model_variables(model), name) != NULL;
}

static td_status index_names(const td_model *model, const td_safetensors *contents,
                             name_index *names, td_error *error) {
    const td_graph_desc *desc = td_model_graph(model)->desc;
    for (size_t i = 0; i < desc->mark_count; i++) {
        const td_mark *mark = &desc->marks[i];
        if (has_variable(model, mark->name))
            continue;
        if (mark->kind == TD_MARK_ALIAS && has_variable(model, mark->value))
            TD_TRY(td_map_put(&names->aliases, mark->name, (void *)mark->value, error));
        if (mark->kind == TD_MARK_UNUSED)
            TD_TRY(td_map_put(&names->unused, mark->name, (void *)mark, error));
    }
    /* safetensors.torch.save_model notes each name that it dropped, with the one that it kept. */
    for (size_t i = 0; i < contents->metadata_count; i++) {
        const td_metadata *entry = &contents->metadata[i];
        if (td_map_get(&names->unused, entry->value) && has_variable(model, entry->key))
            TD_TRY(td_map_put(&names->aliases, entry->value, (void *)entry->key, error));
    }
    for (size_t i = 0; i < contents->tensor_count; i++)
        TD_TRY(td_map_put(&names->stored, contents->tensors[i].name, (void *)&contents->tensors[i],
                          error));
    return TD_OK;
}

/* An alias whose elements differ from its variable's keeps its name, and so is unexpected. */
static td_status resolve(name_index *names, td_arena *arena, td_safetensors *contents,
                         td_error *error) {
    td_variable_desc *kept = td_arena_alloc(arena, contents->tensor_count, sizeof *kept, error);
    if (!kept)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (size_t i = 0; i < contents->tensor_count; i++) {
        td_variable_desc tensor = contents->tensors[i];
        const char *variable = td_map_get(&names->aliases, tensor.name);
        const td_variable_desc *stored = variable ? td_map_get(&names->stored, variable) : NULL;
        if (stored && td_literal_equals(&stored->value, &tensor.value))
            continue;
        if (!variable && td_map_get(&names->unused, tensor.name))
            continue;
        if (variable && !stored) {
            tensor.name = variable;
            TD_TRY(td_map_put(&names->stored, variable, &kept[count], error));
        }
        kept[count++] = tensor;
    }
    contents->tensors = kept;
    contents->tensor_count = count;
    return TD_OK;
}

td_status td_checkpoint_resolve_aliases(const td_model *model, td_arena *arena,
                                        td_safetensors *contents, td_error *error) {
    const td_map empty = {.account = arena->account};
    name_index names = {empty, empty, empty};
    td_status status = index_names(model, contents, &names, error);
    if (status == TD_OK)
        status = resolve(&names, arena, contents, error);
    td_map_clear(&names.aliases);
    td_map_clear(&names.unused);
    td_map_clear(&names.stored);
    return status;
}
