/* The variable `x@GRAD`, which shows the total of x's gradients, and a journal with which changes
 * to it and to other variables can be undone. One job at a time.
 *
 * The total is kept apart from the variable, as a running sum. Adding to it or zeroing it only
 * makes the variable stale, and its value is computed when something is about to read it. */
#pragma once

#include "compute/autograd/running_sum.h"
#include "compute/core/scope.h"

#include <sys/queue.h>

/* Call it before reading any variable that may be a total. It accepts NULL, and changes nothing
 * that a client can see. */
TD_MUST_USE td_status td_variable_refresh(td_job *job, td_variable *variable);

/* Whether td_variable_refresh has work to do. */
bool td_variable_is_stale(const td_variable *variable);

bool td_variable_is_total(const td_variable *variable);

/* Makes a total zero. The next gradient decides anew whether it is dense. It accepts NULL. */
void td_total_zero(td_variable *variable);

/* It starts empty, with only `job` and the arena's account set. */
typedef struct {
    td_job *job;
    td_arena arena;
    SLIST_HEAD(, td_journal_entry) entries; /* the latest first */
    bool final; /* nothing can fail after the next write, so it needs no way back */
} td_journal;

/* Call it before writing a variable that has a value. The old value stays referenced, so that a
 * write in place copies it first. */
TD_MUST_USE td_status td_journal_note(td_journal *journal, td_variable *variable);

/* Adds a gradient to the total of that name, which it makes if need be. */
TD_MUST_USE td_status td_total_add(td_journal *journal, td_scope *scope, const char *name,
                                   td_tensor *gradient);

/* Keeps the changes if `status` is TD_OK, calling `kept` on each variable that was noted, and
 * otherwise takes them back. Frees the journal, and returns `status`. */
td_status td_journal_close(td_journal *journal, td_status status, void (*kept)(td_variable *));
