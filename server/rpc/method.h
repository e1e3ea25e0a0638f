/* The method table. Each file of server/methods adds its rows with TD_REGISTER_METHODS. */
#pragma once

#include "compute/core/op.h"
#include "server/rpc/request.h"

#define TD_MAX_METHODS 64
#define TD_MAX_ARGUMENTS 16 /* with `deadline_ms` and `chain`, which every method takes */

typedef enum {
    /* In the session's order, as a job that has the session to itself. */
    TD_ON_POOL,
    /* The same, but a small request is first tried on the loop thread, with `on_loop` set. There
     * the handler is done in microseconds, or returns td_request_defer before it changes a thing.
     */
    TD_LOOP_FIRST,
    /* In the session's order, on the loop thread: for what concerns the connection. */
    TD_ON_LOOP,
    /* On the loop thread, ahead of all that is queued. */
    TD_AT_ONCE,
} td_place_to_run;

typedef enum { TD_AUTHENTICATED, TD_ANYONE } td_permission;

typedef struct td_method {
    const char *name;
    /* Gets checked arguments, and writes the entries of the result to `request->reply`. A failed
     * request changes nothing and writing can fail, so it replies first, checks `reply.status`, and
     * only then commits. */
    td_status (*handle)(td_request *request);
    td_place_to_run where;
    td_field arguments[TD_MAX_ARGUMENTS + 1];
    td_permission permission;

    /* Its job is often short and always polls often, so it may begin on the loop thread; see
     * td_job_begin_here. */
    bool is_brisk;

    /* Optional. Asked on the loop thread, with arguments that are not yet checked: how many such
     * requests of one session may run at once, outside its order. 0 keeps this one in order. */
    size_t (*overlap)(td_request *request);
} td_method;

#define TD_REGISTER_METHODS(array) TD_REGISTER(td_method_tables, array)

/* All methods, sorted by name. Any thread. */
const td_method *td_method_list(size_t *count);

/* NULL when there is none of that name. */
const td_method *td_method_find(const char *name);
