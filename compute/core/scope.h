/* Scopes: tables of named variables, which nest. A name is made in one scope, where it shadows the
 * same name further out, and a lookup walks outward.
 *
 * A session has a scope and so has each model, and whoever creates a scope owns it. A published
 * model runs within many sessions at once, so nesting is not stored with the variables: each run
 * makes its own link, with td_scope_within. One job at a time, or any number that only read. */
#pragma once

#include "compute/core/tensor.h"
#include "protocol/base/map.h"

typedef struct td_scope {
    td_map *variables;
    const struct td_scope *parent; /* or NULL */
} td_scope;

typedef struct td_variable {
    const char *name;
    td_tensor *value; /* owned; NULL only between td_scope_declare and the first td_variable_set */

    /* What autograd keeps about the variable. `forget` is called on it when the variable goes. */
    void *tracking;
    void (*forget)(void *tracking);

    /* A client has written it from outside a run. A checkpoint that leaves out frozen weights must
     * hold this one, since no other place may have its value. */
    bool is_overwritten;

    /* For a replica group: the epoch of the one in which a client wrote it, until the members have
     * taken that up, else 0; and whether another member's write was found to conflict with it. */
    uint64_t written_in;
    bool is_disputed;
} td_variable;

/* A scope with no parent. It retains the account. */
TD_MUST_USE td_status td_scope_create(td_account *account, td_scope **scope, td_error *error);
void td_scope_destroy(td_scope *scope);

/* The variables of `scope`, nested in `parent`, which may be NULL. It borrows both, and is not to
 * be destroyed. */
static inline td_scope td_scope_within(const td_scope *scope, const td_scope *parent) {
    return (td_scope){scope->variables, parent};
}

/* Whether `more` new variables would make it copy a large table. */
bool td_scope_is_slow_to_grow(const td_scope *scope, size_t more);

/* Looks in this scope and then in its ancestors, or only in this one. NULL when there is none. */
td_variable *td_scope_find(const td_scope *scope, const char *name);
td_variable *td_scope_find_local(const td_scope *scope, const char *name);

/* Finds the local variable, or makes one without a value, which lookups do not see. This is the
 * half of a write that can fail, so a request that writes several names declares them all first,
 * and calls td_scope_abandon on each if it then fails. A variable's address never changes. */
TD_MUST_USE td_status td_scope_declare(td_scope *scope, const char *name, td_variable **variable,
                                       td_error *error);

/* Removes the variable if it never got a value. */
void td_scope_abandon(td_scope *scope, const char *name);

/* Retains `value`, and releases the one before. */
void td_variable_set(td_variable *variable, td_tensor *value);

/* Declares and sets. */
TD_MUST_USE td_status td_scope_put(td_scope *scope, const char *name, td_tensor *value,
                                   td_error *error);

/* Ignores a name that is not local. */
void td_scope_drop(td_scope *scope, const char *name);

/* The local variables, sorted by name, in a list in the arena. */
TD_MUST_USE td_status td_scope_list(const td_scope *scope, td_arena *arena,
                                    td_variable ***variables, size_t *count, td_error *error);

/* "x@GRAD" for "x", in the arena; NULL when that is full. */
const char *td_gradient_name(td_arena *arena, const char *name, td_error *error);
