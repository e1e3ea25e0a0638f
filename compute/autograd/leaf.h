/* Trainable variables, which are the leaves of the tape. Each has an accumulator, which takes a
 * gradient in three stages:
 *
 * 1. The variable's incoming hooks each replace the gradient, in the order that they were added.
 * 2. The result is added to the total, the variable `x@GRAD` in the same scope (grad_variable.h).
 * 3. Its reduced hooks run, such as an optimizer's update. One with `clear` then zeroes the total.
 *
 * Gradients for several leaves are delivered together, and all of them pass stage 2 before any
 * enters stage 3. Writes go through a journal, so that a failure anywhere undoes them all.
 *
 * One job at a time for all that a session can reach. */
#pragma once

#include "compute/autograd/grad_variable.h"

#include <sys/queue.h>

typedef struct td_hook {
    int64_t id;
    enum { TD_INCOMING, TD_REDUCED } when;
    bool clear; /* zero the total once the reduced hooks have run */

    /* An incoming hook exchanges the reference `*gradient` for another; a reduced one gets NULL. It
     * notes each variable in the journal before writing it, and writes nothing if it fails. */
    td_status (*call)(td_journal *journal, td_scope *scope, void *context, td_tensor **gradient);
    void (*destroy)(void *context); /* or NULL */
    void *context;

    TAILQ_ENTRY(td_hook) link;
} td_hook;

/* The variable holds one reference, and each record that read it another. */
typedef struct td_leaf {
    size_t references;
    td_variable *variable; /* NULL once that is dropped or no longer trainable */
    td_scope *scope;
    td_dtype dtype;
    td_shape shape;
    TAILQ_HEAD(, td_hook) hooks;

    /* While a backward pass runs, the gradient so far, and a place among the leaves it reached. */
    td_sum *contributions;
    SLIST_ENTRY(td_leaf) reached_link;

    char gradient_name[]; /* "x@GRAD" */
} td_leaf;

/* NULL unless the variable is trainable. It accepts NULL. */
td_leaf *td_leaf_of(const td_variable *variable);

td_leaf *td_leaf_retain(td_leaf *leaf);
void td_leaf_release(td_leaf *leaf);

/* Like td_scope_put, and makes the variable trainable. If it already is, and the type stays, it
 * keeps its gradient and hooks. */
TD_MUST_USE td_status td_scope_put_trainable(td_job *job, td_scope *scope, const char *name,
                                             td_tensor *value);

/* Call it after any unrecorded write. A trainable variable stays trainable if its dtype and shape
 * are unchanged. Any other variable loses its place on the tape. */
void td_variable_written(td_variable *variable);

/* Makes a variable an ordinary one, without a gradient, hooks or history. Call it before dropping
 * the variable too. It accepts NULL. */
void td_variable_untrack(td_variable *variable);

/* Appends a copy of `hook`, which on success owns the context. */
TD_MUST_USE td_status td_leaf_add_hook(td_job *job, td_leaf *leaf, const td_hook *hook);

/* False if the leaf has no such hook. */
bool td_leaf_remove_hook(td_leaf *leaf, int64_t id);

/* Refuses a gradient that does not have the dtype and dense shape of `value`. */
TD_MUST_USE td_status td_gradient_check(const td_tensor *gradient, const td_tensor *value,
                                        td_error *error);

typedef struct {
    td_leaf *const *leaves;
    td_tensor **gradients; /* references, each exchanged for what the incoming hooks make of it */
    size_t count;

    /* Or NULL. Called before the reduced hooks, for whatever else must succeed too. */
    td_status (*taken)(void *context, td_tensor *const *gradients);
    void *context;
} td_delivery;

/* Gives each leaf its gradient, all or none. Every total is added to before a reduced hook fires.
 */
TD_MUST_USE td_status td_leaves_accumulate(td_job *job, const td_delivery *delivery);

/* Fires the reduced hooks alone. */
TD_MUST_USE td_status td_leaf_fire(td_job *job, td_leaf *leaf);

/* Zeroes the leaf's total. */
void td_leaf_zero(td_leaf *leaf);
