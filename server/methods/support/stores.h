/* Stores the results of op.run or graph.run in the session's variables that the request names, all
 * or none. For handlers, on their own thread. */
#pragma once

#include "compute/autograd/tape.h"
#include "server/rpc/request.h"

typedef struct {
    const char *name;      /* or NULL, for a result that is not stored */
    td_variable *variable; /* set by td_stores_prepare */
} td_store;

/* Checks the names and makes room for them. Whatever the status, call td_stores_finish. */
TD_MUST_USE td_status td_stores_prepare(td_request *request, td_store *stores, size_t count);

/* Refuses results that `record`, which may be NULL, cannot store. Call it before any commit. */
TD_MUST_USE td_status td_stores_check(td_request *request, const td_store *stores,
                                      td_tensor *const *results, size_t count,
                                      const td_record *record);

/* If `status` is TD_OK, writes each result to the store at its position, which cannot fail.
 * Otherwise leaves the session as it was. Returns `status`. */
td_status td_stores_finish(td_request *request, const td_store *stores, td_tensor *const *results,
                           size_t count, td_record *record, td_status status);
