#include "server/models/checkpoint/repair.h"

#include "compute/autograd/leaf.h"
#include "compute/train/optimizer_state.h"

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

    bool has_state;
    td_variable_desc *tensors; /* the new list */
    size_t count;
} repair;

/* "w@exp_avg" is the slot "@exp_avg" of the variable "w". The variable itself has the slot "". */
static td_status split_name(const repair *r, const char *name, const char **variable,
                            const char **slot) {
    size_t length = strcspn(name, "@");
    *slot = name + length;
    *variable = td_arena_string(r->arena, name, length, r->error);
    return *variable ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static td_status index_mark(repair *r, const td_mark *mark) {
    if (mark->kind <= TD_MARK_CONSTANT)
        return td_map_put(&r->roles, mark->name, (void *)mark, r->error);
    if (mark->kind == TD_MARK_ADDED && !td_map_get(&r->stored, mark->name)) {
        TD_TRY(td_map_put(&r->added, mark->name, (void *)mark, r->error));
        return mark->value ? td_map_put(&r->replaced, mark->value, r, r->error) : TD_OK;
    }
    if (mark->kind != TD_MARK_TRANSPOSE || td_map_get(&r->transposes, mark->name))
        return TD_OK;
    const td_variable_desc *copy = td_map_get(&r->stored, mark->name);
    const td_variable_desc *original = td_map_get(&r->stored, mark->value);
    if (copy && original && td_literal_equals_transposed(&copy->value, &original->value))
        TD_TRY(td_map_put(&r->replaced, mark->name, r, r->error));
    return td_map_put(&r->transposes, mark->name, (void *)mark, r->error);
}

static td_status keep_if_needed(repair *r, const td_variable_desc *tensor) {
    if (!td_scope_find_local(r->scope, tensor->name)) {
        const char *variable, *slot;
        TD_TRY(split_name(r, tensor->name, &variable, &slot));
        const td_mark *role = td_map_get(&r->roles, variable);
        if (*slot && role && role->kind != TD_MARK_PARAMETER)
            return TD_OK;
        if (td_map_get(&r->replaced, variable) && !td_scope_find_local(r->scope, variable))
            return TD_OK;
    }
    r->tensors[r->count++] = *tensor;
    return TD_OK;
}

static td_status supply_zeros(repair *r, const td_variable *variable) {
    const td_tensor *value = variable->value;
    size_t bytes = (size_t)td_shape_count(&value->shape) * td_dtype_size(value->dtype);
    const void *zeros = td_arena_alloc(r->arena, bytes, 1, r->error);
    if (!zeros)
        return TD_RESOURCE_EXHAUSTED;
    r->tensors[r->count++] =
        (td_variable_desc){variable->name, {TD_DENSE, value->dtype, value->shape, zeros, bytes}};
    return TD_OK;
}

/* For one of the graph's variables that the checkpoint lacks. */
static td_status supply(repair *r, const td_variable *wanted) {
    const char *variable, *slot;
    TD_TRY(split_name(r, wanted->name, &variable, &slot));
    if (wanted->value->kind != TD_DENSE || td_variable_is_total(wanted) ||
        td_is_master_name(wanted->name) || (*slot && !r->has_state))
        return TD_OK;
    const td_mark *added = td_map_get(&r->added, variable);
    if (added && added->value) {
        const char *name = td_arena_printf(r->arena, r->error, "%s%s", added->value, slot);
        if (!name)
            return TD_RESOURCE_EXHAUSTED;
        const td_variable_desc *source = td_map_get(&r->stored, name);
        if (source)
            r->tensors[r->count++] = (td_variable_desc){wanted->name, source->value};
        return source || !*slot ? TD_OK : supply_zeros(r, wanted);
    }
    bool is_scalar_state =
        *slot && wanted->value->shape.rank == 0 && td_map_get(&r->roles, variable);
    return added || is_scalar_state ? supply_zeros(r, wanted) : TD_OK;
}

static td_status repair_contents(repair *r, const td_graph_desc *desc, td_safetensors *contents) {
    for (size_t i = 0; i < contents->tensor_count; i++) {
        const td_variable_desc *tensor = &contents->tensors[i];
        r->has_state |= strchr(tensor->name, '@') != NULL;
        TD_TRY(td_map_put(&r->stored, tensor->name, (void *)tensor, r->error));
    }
    for (size_t i = 0; i < desc->mark_count; i++)
        TD_TRY(index_mark(r, &desc->marks[i]));

    td_variable **variables = NULL;
    size_t count = 0;
    TD_TRY(td_scope_list(r->scope, r->arena, &variables, &count, r->error));
    r->tensors =
        td_arena_alloc(r->arena, contents->tensor_count + count, sizeof *r->tensors, r->error);
    if (!r->tensors)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < contents->tensor_count; i++)
        TD_TRY(keep_if_needed(r, &contents->tensors[i]));
    for (size_t i = 0; i < count; i++)
        if (!td_map_get(&r->stored, variables[i]->name))
            TD_TRY(supply(r, variables[i]));
    contents->tensors = r->tensors;
    contents->tensor_count = r->count;
    return TD_OK;
}

td_status td_checkpoint_repair(const td_model *model, td_arena *arena, td_safetensors *contents,
                               td_error *error) {
    if (!td_safetensors_metadata(contents, TD_METADATA_PREFIX "format"))
        return TD_OK;
    repair r = {td_model_variables(model), arena, error};
    td_map *maps[] = {&r.stored, &r.roles, &r.added, &r.transposes, &r.replaced};
    for (size_t i = 0; i < TD_COUNT_OF(maps); i++)
        maps[i]->account = arena->account;
    td_status status = repair_contents(&r, td_model_graph(model)->desc, contents);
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
