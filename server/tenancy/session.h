/* A session: a client's variables and graphs, and the serial queue that guards them.
 *
 * The contents belong to the one request that the session is running. The rest, and the functions
 * here, belong to the loop thread. */
#pragma once

#include "compute/core/device.h"
#include "compute/core/scope.h"
#include "protocol/base/map.h"
#include "server/server.h"

#define TD_SESSION_ID_LENGTH 32

/* Requests in a line, linked by `next_waiting`. */
typedef struct {
    struct td_request *first, *last;
} td_waiting_line;

typedef struct td_session {
    /* Constant. */
    td_server *server;
    td_tenant *tenant;
    td_account *account;
    int64_t seed;
    int device; /* or TD_NO_DEVICE */
    bool tf32;
    atomic_llong draws; /* any thread */

    /* The contents; see `empty` in session.c. */
    td_stream *stream;      /* on a GPU, from the first request that needs it */
    struct td_group *group; /* or NULL */
    td_scope *variables;
    td_map graphs; /* of td_named_model; see model.h */
    td_map uploads;
    int64_t hooks_added;

    pthread_mutex_t graphs_lock;       /* lets the loop thread read `graphs` */
    char id[TD_SESSION_ID_LENGTH + 1]; /* "" for a connection's own session */
    uint64_t ttl_ms;
    uv_timer_t expiry;
    size_t references, connections;
    bool ended;
    bool busy;
    bool is_slow; /* its last job took so long that beginning on the loop thread gains nothing */
    size_t overlapping;
    td_waiting_line in_order, out_of_order;
    td_job emptying;
    td_errand emptied;
} td_session;

/* A session that lives until it has been attached and then detached. */
TD_MUST_USE td_status td_session_create(td_server *server, td_tenant *tenant, td_session **session,
                                        td_error *error);

/* Gives it an id, by which the tenant's other connections find it, and a time to live. */
TD_MUST_USE td_status td_session_share(td_session *session, uint64_t ttl_ms, td_error *error);

void td_session_attach(td_session *session);
void td_session_detach(td_session *session);

/* Frees the contents, which no request may be using. Later requests fail. */
void td_session_end(td_session *session);

/* For the request that has the session's turn. It waits for a process to end. */
void td_session_leave_group(td_session *session);

/* Ends those of a tenant's sessions that only their time to live keeps. */
void td_sessions_expire(td_tenant *tenant);

/* A reference keeps the struct, and not the contents. */
td_session *td_session_retain(td_session *session);
void td_session_release(td_session *session);

/* Readies the contents for a request, or says why they are gone. */
TD_MUST_USE td_status td_session_prepare(td_session *session, td_error *error);
