/* The variables of a session or of a named model, as a client writes them from outside a run. For
 * the job that has the session to itself. */
#pragma once

#include "server/models/named_model.h"

typedef struct {
    td_scope *scope;
    td_named_model *named; /* whose variables they are; NULL for the session's */
} td_named_scope;

/* Whether the name is a variable that the model's graph declares, and so needs. */
bool td_named_scope_declares(const td_named_scope *in, const char *name);

/* Writes a variable, or changes nothing. A declared one keeps its dtype and kind, and in a trainer
 * its shape too; the master copy of a half parameter follows it. The arena is for the call. */
TD_MUST_USE td_status td_named_scope_put(td_job *job, const td_named_scope *in, const char *name,
                                         td_tensor *value, bool is_trainable, td_arena *arena);
