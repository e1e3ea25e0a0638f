/* The server: an event loop, and all that lives as long as it does. Loop thread only, unless a
 * comment says otherwise. */
#pragma once

#include "compute/runtime/job.h"
#include "server/host/residency.h"
#include "server/models/operation_cache.h"
#include "server/tenancy/tenant.h"

#include <uv.h>

/* Small enough that the trivial ops of one read keep other connections waiting a millisecond or
 * two, and no smaller than a TLS record. */
#define TD_INBOX_BYTES ((size_t)32 << 10)

#define TD_OWNER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* Something that another thread leaves for the loop thread to do. */
typedef struct td_errand {
    void (*run)(struct td_errand *errand);
    struct td_errand *next;
} td_errand;

typedef struct td_server {
    /* Constant once the server runs; any thread. */
    const td_config *config;
    td_pool *pool;
    td_account *account;
    td_map preloaded; /* the td_named_model of each --model */
    uint64_t start_time;

    uv_loop_t loop;
    td_tenant *tenants;
    struct td_tokens *tokens; /* NULL when everyone is the default tenant */
    struct ssl_ctx_st *tls;   /* or NULL */
    struct td_listener *listeners;
    struct td_connection *oldest, *newest;
    struct td_connection *stirred; /* those to look at before the loop next sleeps */
    size_t connections, sessions;  /* in memory */
    size_t seats_taken;            /* the connections that count towards --max-connections */
    size_t strangers;              /* those of them that have presented no token */
    bool draining;
    uint64_t jobs_until; /* when the loop thread stops running jobs in this turn; 0 before one */
    td_operation_cache operations;
    struct td_request *spare_request; /* uncharged memory for the next, or NULL */

    _Atomic(td_errand *) errands;
    uv_async_t errand_bell;
    uv_prepare_t before_sleep;
    uv_timer_t drain_timer;
    td_residency residency;
    char inbox[TD_INBOX_BYTES];
} td_server;

/* Loads the models, tokens and certificates. It borrows `config`, and does not listen yet. */
TD_MUST_USE td_status td_server_create(const td_config *config, td_server **server,
                                       td_error *error);

/* Serves until it has drained. */
void td_server_run(td_server *server);

/* Takes no more work, and closes each connection once its requests are answered. What is left after
 * the drain timeout, or at a second call, is cancelled. */
void td_server_drain(td_server *server);

/* Rereads the tokens and the certificates. What cannot be read stays as it was. */
void td_server_reload(td_server *server);

/* Cancels what is left. Whoever added handles to the loop closes them first. */
void td_server_destroy(td_server *server);

/* Finds the tenant, or makes it. */
TD_MUST_USE td_status td_server_tenant(td_server *server, const char *name, td_tenant **tenant,
                                       td_error *error);

/* Notes that memory may have been freed, which goes back to the system unless it is reused. */
void td_server_note_work(td_server *server);

/* Any thread. */
void td_server_post(td_server *server, td_errand *errand, void (*run)(td_errand *errand));
