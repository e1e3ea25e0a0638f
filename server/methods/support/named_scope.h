/* The argument `scope`: a graph's variables, or without it the session's. */
#pragma once

#include "server/methods/support/session_models.h"

typedef struct {
    td_scope *scope;
    td_named_model *named; /* NULL for the session */
} td_named_scope;

/* A request that `writes` is refused a published model's. On the loop thread, one that names a
 * graph is deferred. */
TD_MUST_USE td_status td_request_scope(td_request *request, bool writes, td_named_scope *found);
