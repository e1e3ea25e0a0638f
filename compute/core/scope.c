#include "compute/core/scope.h"

#include <stdlib.h>
#include <string.h>

#define QUICK_TO_COPY 4096 /* variables */

td_status td_scope_create(td_account *account, td_scope **scope, td_error *error) {
    td_scope *made = td_alloc(account, sizeof *made + sizeof(td_map), error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_scope){.variables = (td_map *)(made + 1)};
    *made->variables = (td_map){.account = td_account_retain(account)};
    *scope = made;
    return TD_OK;
}

static void destroy_variable(td_variable *variable) {
    if (!variable)
        return;
    if (variable->tracking)
        variable->forget(variable->tracking);
    td_tensor_release(variable->value);
    td_free(variable);
}

void td_scope_destroy(td_scope *scope) {
    if (!scope)
        return;
    td_variable *variable = NULL;
    for (size_t at = 0; (variable = td_map_next(scope->variables, &at));)
        destroy_variable(variable);
    td_map_clear(scope->variables);
    td_account_release(scope->variables->account);
    td_free(scope);
}

bool td_scope_is_slow_to_grow(const td_scope *scope, size_t more) {
    return scope->variables->count >= QUICK_TO_COPY && !td_map_has_room(scope->variables, more);
}

td_variable *td_scope_find_local(const td_scope *scope, const char *name) {
    td_variable *variable = td_map_get(scope->variables, name);
    return variable && variable->value ? variable : NULL;
}

td_variable *td_scope_find(const td_scope *scope, const char *name) {
    td_variable *variable = NULL;
    for (; scope && !variable; scope = scope->parent)
        variable = td_scope_find_local(scope, name);
    return variable;
}

td_status td_scope_declare(td_scope *scope, const char *name, td_variable **variable,
                           td_error *error) {
    *variable = td_map_get(scope->variables, name);
    if (*variable)
        return TD_OK;
    size_t name_size = strlen(name) + 1;
    td_variable *made = td_alloc(scope->variables->account, sizeof *made + name_size, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_variable){.name = memcpy(made + 1, name, name_size)};
    td_status status = td_map_put(scope->variables, made->name, made, error);
    if (status == TD_OK)
        *variable = made;
    else
        td_free(made);
    return status;
}

void td_scope_abandon(td_scope *scope, const char *name) {
    if (!td_scope_find_local(scope, name))
        td_scope_drop(scope, name);
}

void td_variable_set(td_variable *variable, td_tensor *value) {
    td_tensor *before = variable->value;
    variable->value = td_tensor_retain(value);
    td_tensor_release(before);
}

td_status td_scope_put(td_scope *scope, const char *name, td_tensor *value, td_error *error) {
    td_variable *variable = NULL;
    TD_TRY(td_scope_declare(scope, name, &variable, error));
    td_variable_set(variable, value);
    return TD_OK;
}

void td_scope_drop(td_scope *scope, const char *name) {
    destroy_variable(td_map_remove(scope->variables, name));
    if (scope->variables->count == 0)
        td_map_clear(scope->variables);
}

static int by_name(const void *a, const void *b) {
    return strcmp((*(td_variable *const *)a)->name, (*(td_variable *const *)b)->name);
}

td_status td_scope_list(const td_scope *scope, td_arena *arena, td_variable ***variables,
                        size_t *count, td_error *error) {
    td_variable **list =
        td_arena_alloc(arena, scope->variables->count, sizeof(td_variable *), error);
    if (!list)
        return TD_RESOURCE_EXHAUSTED;
    *count = 0;
    td_variable *variable = NULL;
    for (size_t at = 0; (variable = td_map_next(scope->variables, &at));)
        if (variable->value)
            list[(*count)++] = variable;
    qsort(list, *count, sizeof(td_variable *), by_name);
    *variables = list;
    return TD_OK;
}

const char *td_gradient_name(td_arena *arena, const char *name, td_error *error) {
    return td_arena_printf(arena, error, "%s@GRAD", name);
}
