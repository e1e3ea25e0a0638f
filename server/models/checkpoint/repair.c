/* It indexes the checkpoint and the marks by name, and then builds a new list of tensors in two
 * passes: `keep_if_needed` goes over the checkpoint's tensors, and `supply` over the variables that
 * the checkpoint lacks. */
#include "server/models/checkpoint/repair.h"

#include "compute/autograd/leaf.h"
#include "compute/train/optimizer_state.h"
#include "server/models/checkpoint/frozen.h"

#include <string.h>

typedef struct {
    const td_scope *scope;
    td_arena *arena;
    td_error *error;

    /* By name. */
    td_map stored;            /* to the checkpoint's tensors */
    td_map roles;             /* to the marks of parameters, buffers and constants */
    td_map added, transposes; /* to their marks */
    td_map replaced;          /* the set of stored variables that the graph has in another form */

    bool has_state;            /* the checkpoint is a trainer's */
    td_variable_desc *tensors; /* the new list */
    size_t count;
} repair;

/* "w@exp_avg" is the slot "@exp_avg" of the variable "w". The variable itself has the slot "". */
static td_status split_name(const repair *work, const char *name, const char **variable,
                            const char **slot) {
    size_t length = strcspn(name, "@");
    *slot = name + length;
    *variable = td_arena_string(work->arena, name, length, work->error);
    return *variable ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static td_status index_mark(repair *work, const td_mark *mark) {
    if (mark->kind <= TD_MARK_CONSTANT)
        return td_map_put(&work->roles, mark->name, (void *)mark, work->error);
    if (mark->kind == TD_MARK_ADDED && !td_map_get(&work->stored, mark->name)) {
        TD_TRY(td_map_put(&work->added, mark->name, (void *)mark, work->error));
        return mark->value ? td_map_put(&work->replaced, mark->value, work, work->error) : TD_OK;
    }
    if (mark->kind != TD_MARK_TRANSPOSE || td_map_get(&work->transposes, mark->name))
        return TD_OK;
    const td_variable_desc *copy = td_map_get(&work->stored, mark->name);
    const td_variable_desc *original = td_map_get(&work->stored, mark->value);
    if (copy && original && td_literal_equals_transposed(&copy->value, &original->value))
        TD_TRY(td_map_put(&work->replaced, mark->name, work, work->error));
    return td_map_put(&work->transposes, mark->name, (void *)mark, work->error);
}

static td_status keep_if_needed(repair *work, const td_variable_desc *tensor) {
    if (!td_scope_find_local(work->scope, tensor->name)) {
        const char *variable, *slot;
        TD_TRY(split_name(work, tensor->name, &variable, &slot));
        const td_mark *role = td_map_get(&work->roles, variable);
        if (*slot && role && role->kind != TD_MARK_PARAMETER)
            return TD_OK;
        if (td_map_get(&work->replaced, variable) && !td_scope_find_local(work->scope, variable))
            return TD_OK;
    }
    work->tensors[work->count++] = *tensor;
    return TD_OK;
}

static td_status supply_zeros(repair *work, const td_variable *variable) {
    const td_tensor *value = variable->value;
    size_t bytes = td_shape_bytes(&value->shape, value->dtype);
    const void *zeros = td_arena_alloc(work->arena, bytes, 1, work->error);
    if (!zeros)
        return TD_RESOURCE_EXHAUSTED;
    work->tensors[work->count++] =
        (td_variable_desc){variable->name, {TD_DENSE, value->dtype, value->shape, zeros, bytes}};
    return TD_OK;
}

/* Makes up a tensor for a variable that the checkpoint lacks, if a repair explains the lack. */
static td_status supply(repair *work, const td_variable *wanted) {
    const char *variable, *slot;
    TD_TRY(split_name(work, wanted->name, &variable, &slot));
    if (wanted->value->kind != TD_DENSE || td_variable_is_total(wanted) ||
        td_is_master_name(wanted->name) || (*slot && !work->has_state))
        return TD_OK;
    const td_mark *added = td_map_get(&work->added, variable);
    if (added && added->value) {
        const char *name = td_arena_printf(work->arena, work->error, "%s%s", added->value, slot);
        if (!name)
            return TD_RESOURCE_EXHAUSTED;
        const td_variable_desc *source = td_map_get(&work->stored, name);
        if (!source)
            return *slot ? supply_zeros(work, wanted) : TD_OK;
        work->tensors[work->count++] = (td_variable_desc){wanted->name, source->value};
        return TD_OK;
    }
    bool is_scalar_state =
        *slot && wanted->value->shape.rank == 0 && td_map_get(&work->roles, variable);
    return added || is_scalar_state ? supply_zeros(work, wanted) : TD_OK;
}

static td_status repair_contents(repair *work, const td_graph_desc *desc,
                                 td_safetensors *contents) {
    for (size_t i = 0; i < contents->tensor_count; i++) {
        const td_variable_desc *tensor = &contents->tensors[i];
        work->has_state |= strchr(tensor->name, '@') != NULL;
        TD_TRY(td_map_put(&work->stored, tensor->name, (void *)tensor, work->error));
    }
    for (size_t i = 0; i < desc->mark_count; i++)
        TD_TRY(index_mark(work, &desc->marks[i]));

    td_variable **variables = NULL;
    size_t count = 0;
    TD_TRY(td_scope_list(work->scope, work->arena, &variables, &count, work->error));
    work->tensors = td_arena_alloc(work->arena, contents->tensor_count + count,
                                   sizeof *work->tensors, work->error);
    if (!work->tensors)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < contents->tensor_count; i++)
        TD_TRY(keep_if_needed(work, &contents->tensors[i]));
    for (size_t i = 0; i < count; i++)
        if (!td_map_get(&work->stored, variables[i]->name))
            TD_TRY(supply(work, variables[i]));
    contents->tensors = work->tensors;
    contents->tensor_count = work->count;
    return TD_OK;
}

static bool leaves_out_frozen(const td_safetensors *contents) {
    for (size_t i = 0; i < contents->metadata_count; i++)
        if (td_frozen_name(&contents->metadata[i]))
            return true;
    return false;
}

td_status td_checkpoint_repair(const td_model *model, td_arena *arena, td_safetensors *contents,
                               td_error *error) {
    if (!td_safetensors_metadata(contents, TD_METADATA_PREFIX "format") ||
        leaves_out_frozen(contents))
        return TD_OK;
    repair work = {td_model_variables(model), arena, error};
    td_map *maps[] = {&work.stored, &work.roles, &work.added, &work.transposes, &work.replaced};
    for (size_t i = 0; i < TD_COUNT_OF(maps); i++)
        maps[i]->account = arena->account;
    td_status status = repair_contents(&work, td_model_graph(model)->desc, contents);
    for (size_t i = 0; i < TD_COUNT_OF(maps); i++)
        td_map_clear(maps[i]);
    return status;
}

bool td_checkpoint_is_tied_head(const td_model *model, const char *name) {
    const td_graph_desc *desc = td_model_graph(model)->desc;
    for (size_t i = 0; i < desc->mark_count; i++)
        if (desc->marks[i].kind == TD_MARK_TRANSPOSE && strcmp(desc->marks[i].name, name) == 0)
            return true;
    return false;
}
