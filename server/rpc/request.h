/* One request, from its first byte to the last of its reply. While its handler runs, it belongs to
 * that handler's thread; otherwise to the loop thread. */
#pragma once

#include "compute/core/tensor.h"
#include "protocol/msgpack/scanner.h"
#include "protocol/msgpack/writer.h"
#include "server/tenancy/session.h"

#include <stdalign.h>

/* What a reply is addressed to. */
typedef struct {
    int64_t id;
    bool is_notification;
} td_caller;

typedef struct td_request {
    /* For handlers. */
    const td_object *arguments; /* a map, or NULL for none; gone when the handler returns */
    td_session *session;
    td_arena *arena; /* lives until the reply is sent */
    td_error *error; /* the job's */
    td_writer reply; /* within the result's map */
    bool on_loop;
    bool overlaps; /* it runs outside the session's order, and may not touch its contents */
    struct td_connection *connection; /* loop thread only */

    /* For the scheduler. */
    const struct td_method *method;
    td_caller caller;
    enum { TD_QUEUED, TD_AWAITS_SESSION, TD_HAS_TURN, TD_RUNNING } stage;
    td_status status;
    bool is_chained, deferred;
    size_t overlap_limit;
    uint64_t arrival, job_start, deadline; /* in nanoseconds; 0 for no deadline */
    struct td_request *next, *next_waiting;
    td_errand errand;

    bool is_refusal;    /* it found the queue full, */
    td_caller *refused; /* as did these, which came straight after it */
    size_t refused_count, refused_answered;

    td_account *account; /* retained: that of its connection's session when it began to arrive */
    struct td_holding *holdings;
    td_message message;

    td_job job;
    alignas(TD_ARENA_ALIGNMENT) char room[2048]; /* the arena's start, which no quota can refuse */
} td_request;

/* A request to scan a message into, whose memory is charged to `account`. */
TD_MUST_USE td_request *td_request_create(struct td_connection *connection, td_account *account,
                                          td_error *error);
void td_request_destroy(td_request *request);

/* Gives it a reference to the session that it is about to run in, which pays from here on. */
void td_request_bind(td_request *request, td_session *session);

/* Checks the arguments and calls the handler. On success `reply` is the whole response. */
TD_MUST_USE td_status td_request_invoke(td_request *request);

/* For a handler on the loop: `return td_request_defer(request);` has it called again, in a job. */
td_status td_request_defer(td_request *request);

/* Ahead of slow work, in a handler that may be on the loop: it defers the request, or if that has
 * begun as a job, moves it to a worker. */
TD_MUST_USE td_status td_request_leave_loop(td_request *request);

/* Does that if declaring this variable of the session would be slow, for their great number. */
TD_MUST_USE td_status td_request_will_declare(td_request *request, const char *name);

/* Takes over the caller's reference to `object`, and releases it, on any thread, when the reply has
 * been sent. On failure it releases it at once. */
TD_MUST_USE td_status td_request_hold(td_request *request, void *object, void (*release)(void *));
TD_MUST_USE td_status td_request_hold_tensor(td_request *request, td_tensor *tensor);

/* Decodes a value among the arguments. The caller owns the reference. Large data is taken from the
 * message rather than copied, so ask once for each object. */
TD_MUST_USE td_status td_request_tensor(td_request *request, const td_object *object,
                                        td_tensor **tensor);

/* Finds one of the session's variables, to read it. */
TD_MUST_USE td_status td_request_variable(td_request *request, const char *name,
                                          td_variable **variable);

/* An int64[2] state for one run's random numbers. The caller owns the reference. */
TD_MUST_USE td_status td_request_random(td_request *request, td_tensor **state);

/* Writes a value, whose elements are held until they are sent. */
TD_MUST_USE td_status td_reply_tensor(td_request *request, td_tensor *tensor);

/* Writes `dtype`, `shape` and what else a value's kind has, as entries of an open map. */
void td_reply_type_entries(td_request *request, const td_tensor *tensor);

/* Writes the entry `variables`: the name and type of each in the scope. */
TD_MUST_USE td_status td_reply_variables(td_request *request, const td_scope *scope);
