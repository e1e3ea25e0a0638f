/* A client's connection: it scans what arrives, hands each message to the scheduler, and sends the
 * replies. Loop thread only.
 *
 * No function here frees a connection or calls back. Whatever changes one stirs it, and it is
 * settled before the loop next sleeps: requests start, replies go out, a finished one is freed. */
#pragma once

#include "server/host/address.h"
#include "server/net/outbox.h"
#include "server/rpc/scheduler.h"
#include "server/tenancy/tokens.h"

/* What a connection may send before it has presented a token. */
#define TD_STRANGER_LIMITS ((td_message_limits){.bytes = 4096, .objects = 64, .nesting = 8})
#define TD_STRANGER_MESSAGES 64

/* So many unknown tokens end a connection, even one that has presented a good one. */
#define TD_MAX_UNKNOWN_TOKENS 8

typedef struct td_connection {
    td_server *server;
    td_address peer;
    td_grant grant;      /* without a tenant until it is authenticated */
    td_session *session; /* likewise */
    char *token;         /* that it presented, or NULL; a group's leader asks for it too */
    int unknown_tokens;
    td_queue queue;

    /* The rest is private. */
    enum {
        TD_OPEN,
        TD_FINISHING, /* it ignores input, and answers what came before */
        TD_FLUSHING,  /* the farewell is in the outbox */
        TD_LINGERING, /* closing with input unread would reset it, and lose the farewell */
        TD_DROPPED,   /* the socket is closed; it waits for its jobs to stop */
        TD_CLOSING,   /* it waits for libuv to let go of its handles */
    } state;
    struct td_connection *older, *newer, *next_stirred;
    bool has_seat, is_stirred, is_stalled, is_dismissed;
    int events, open_handles;
    size_t stranger_messages;
    size_t library_bytes; /* counted in the footprint for it */
    td_transport transport;
    uv_poll_t poll;
    uv_timer_t watchdog;
    td_outbox outbox;
    td_status farewell_status;
    td_error farewell;
    td_request *incoming;
    td_scanner scanner;
} td_connection;

/* Takes over a non-blocking socket. `tls` may be NULL. */
void td_connection_open(td_server *server, int socket, struct ssl_ctx_st *tls,
                        const td_address *peer);

/* Makes it the grant's tenant's, with a session of its own. */
TD_MUST_USE td_status td_connection_admit(td_connection *connection, const td_grant *grant,
                                          td_error *error);

/* Dismisses it unless its token still belongs to its tenant. */
void td_connection_recheck_token(td_connection *connection);

void td_connection_move(td_connection *connection, td_session *session);

/* Both do nothing for a caller who cannot be reached. The first takes over the request. */
void td_connection_reply(td_connection *connection, td_request *request);
void td_connection_reply_error(td_connection *connection, td_caller caller, td_status status,
                               const char *message);

/* Whether the client has so much to read that no more of its work should start. */
bool td_connection_is_backed_up(const td_connection *connection);

/* Three ways to end it: once its requests are answered, and saying why; the same, but stopping the
 * requests; and at once, in silence. */
void td_connection_hang_up(td_connection *connection, td_status status, const char *message);
void td_connection_dismiss(td_connection *connection, td_status status, const char *message);
void td_connection_drop(td_connection *connection);

void td_connection_stir(td_connection *connection);
void td_connections_settle(td_server *server);
