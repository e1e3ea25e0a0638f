#include "server/net/connection.h"

#include "protocol/base/account.h"
#include "server/host/log.h"
#include "server/rpc/envelope.h"

#include <string.h>
#include <unistd.h>

#define BYTES_AT_ONCE ((size_t)2 << 20) /* of a large binary, before others have their turn */
#define FAREWELL_MS 2000                /* for a dismissed client to take its last replies */
#define LINGER_MS 1000
#define DRAINING_LINGER_MS 100

/* What the libraries allocate for a connection, at most. */
#define PLAIN_LIBRARY_BYTES ((size_t)1 << 10)
#define TLS_LIBRARY_BYTES ((size_t)64 << 10)

static const char *tenant_name(const td_connection *connection) {
    return connection->grant.tenant ? connection->grant.tenant->name : "";
}

static void log_event(const td_connection *connection, td_log_level level, const char *event,
                      const char *reason) {
    td_address_string peer = {""};
    if (td_log_shows(level))
        peer = td_address_text(&connection->peer);
    TD_LOG(level, event, "peer", peer.text, "tenant", tenant_name(connection), "reason", reason);
}

void td_connection_stir(td_connection *connection) {
    if (connection->is_stirred || connection->state == TD_CLOSING)
        return;
    connection->is_stirred = true;
    connection->next_stirred = connection->server->stirred;
    connection->server->stirred = connection;
}

/* Ending. */

static void forget_incoming(td_connection *connection) {
    td_request_destroy(connection->incoming);
    connection->incoming = NULL;
}

static void on_handle_closed(uv_handle_t *handle) {
    td_connection *connection = handle->data;
    if (--connection->open_handles == 0)
        td_free(connection);
}

void td_connection_drop(td_connection *connection) {
    if (connection->state >= TD_DROPPED)
        return;
    const char *failure = connection->transport.failure;
    log_event(connection, failure ? TD_WARNING : TD_DEBUG, "disconnected", failure ? failure : "");
    connection->state = TD_DROPPED;
    connection->server->seats_taken -= connection->has_seat;
    connection->server->strangers -= connection->has_seat && !connection->grant.tenant;
    uv_timer_stop(&connection->watchdog);
    uv_close((uv_handle_t *)&connection->poll, on_handle_closed);
    td_transport_close(&connection->transport);
    td_heap_give_pages_back(&td_common_heap, connection->library_bytes);
    td_outbox_clear(&connection->outbox);
    td_connection_stir(connection);
}

static void on_watchdog(uv_timer_t *watchdog) {
    td_connection *connection = watchdog->data;
    if (connection->state == TD_OPEN && !connection->grant.tenant &&
        td_transport_is_established(&connection->transport)) {
        td_connection_dismiss(connection, TD_UNAUTHENTICATED,
                              "no token came within --hello-timeout");
        return;
    }
    if (connection->is_stalled)
        log_event(connection, TD_WARNING, "hanging up", "replies unread past --unread-timeout");
    td_connection_drop(connection);
}

void td_connection_hang_up(td_connection *connection, td_status status, const char *message) {
    if (connection->state != TD_OPEN)
        return;
    log_event(connection, status == TD_UNAVAILABLE ? TD_DEBUG : TD_WARNING, "hanging up", message);
    connection->state = TD_FINISHING;
    connection->farewell_status = status;
    td_error_set(&connection->farewell, "%s", message);
    if (!connection->grant.tenant)
        uv_timer_start(&connection->watchdog, on_watchdog, LINGER_MS, 0);
    td_connection_stir(connection);
}

void td_connection_dismiss(td_connection *connection, td_status status, const char *message) {
    if (connection->state >= TD_LINGERING)
        return;
    td_connection_hang_up(connection, status, message);
    td_queue_stop_all(connection);
    connection->is_dismissed = true;
    uv_timer_start(&connection->watchdog, on_watchdog, FAREWELL_MS, 0);
}

static void release(td_connection *connection) {
    td_server *server = connection->server;
    *(connection->older ? &connection->older->newer : &server->oldest) = connection->newer;
    *(connection->newer ? &connection->newer->older : &server->newest) = connection->older;
    server->connections--;
    if (connection->grant.tenant) {
        connection->grant.tenant->connections--;
        td_session_detach(connection->session);
    }
    td_free(connection->token);
    connection->state = TD_CLOSING;
    uv_close((uv_handle_t *)&connection->watchdog, on_handle_closed);
    uv_close((uv_handle_t *)&connection->queue.timer, on_handle_closed);
}

/* Writing. */

static td_account *account_of(const td_connection *connection) {
    return connection->session ? connection->session->account : NULL;
}

static void after_adding(td_connection *connection, td_status status, const td_error *error) {
    if (status != TD_OK) {
        log_event(connection, TD_ERROR, "hanging up", error->message);
        td_connection_drop(connection);
    }
    td_connection_stir(connection);
}

void td_connection_reply(td_connection *connection, td_request *request) {
    if (request->caller.is_notification || connection->state >= TD_FLUSHING) {
        td_request_destroy(request);
        return;
    }
    td_error error;
    after_adding(connection,
                 td_outbox_take(&connection->outbox, request, account_of(connection), &error),
                 &error);
}

void td_connection_reply_error(td_connection *connection, td_caller caller, td_status status,
                               const char *message) {
    if (connection->state >= TD_FLUSHING)
        return;
    td_error error;
    td_arena arena = {0};
    td_writer writer = {.arena = &arena, .error = &error};
    td_write_failure(&writer, caller, status, message);
    if (writer.status == TD_OK)
        writer.status =
            td_outbox_copy(&connection->outbox, &writer, account_of(connection), &error);
    after_adding(connection, writer.status, &error);
    td_arena_clear(&arena);
}

bool td_connection_is_backed_up(const td_connection *connection) {
    return connection->outbox.overdrawn ||
           connection->outbox.bytes > connection->server->config->max_unread;
}

/* A client that holds the server up has so long to read some more. */
static void watch_for_stall(td_connection *connection, bool made_progress) {
    bool is_stalled = td_connection_is_backed_up(connection) ||
                      (connection->state != TD_OPEN && connection->outbox.bytes > 0);
    if (!connection->grant.tenant || connection->is_dismissed || connection->state > TD_FLUSHING)
        return;
    if (is_stalled && (made_progress || !connection->is_stalled))
        uv_timer_start(&connection->watchdog, on_watchdog,
                       connection->server->config->unread_timeout_ms, 0);
    else if (!is_stalled && connection->is_stalled)
        uv_timer_stop(&connection->watchdog);
    connection->is_stalled = is_stalled;
}

static void flush(td_connection *connection) {
    bool was_backed_up = td_connection_is_backed_up(connection);
    ssize_t written = td_outbox_send(&connection->outbox, &connection->transport);
    if (written < 0) {
        td_connection_drop(connection);
        return;
    }
    watch_for_stall(connection, written > 0);
    if (was_backed_up && !td_connection_is_backed_up(connection))
        td_connection_stir(connection);
    if (connection->state == TD_FLUSHING && connection->outbox.bytes == 0) {
        connection->state = TD_LINGERING;
        td_transport_finish(&connection->transport);
        uv_timer_start(&connection->watchdog, on_watchdog,
                       connection->server->draining ? DRAINING_LINGER_MS : LINGER_MS, 0);
    }
}

/* Reading. */

static td_status begin_message(td_connection *connection, td_error *error) {
    td_message_limits limits = TD_STRANGER_LIMITS;
    if (connection->grant.tenant) {
        limits = TD_WIDEST_LIMITS;
        limits.bytes = connection->server->config->max_message;
    } else if (++connection->stranger_messages > TD_STRANGER_MESSAGES) {
        return TD_FAIL(error, TD_UNAUTHENTICATED, "no token came in the first %d messages",
                       TD_STRANGER_MESSAGES);
    }
    connection->incoming = td_request_create(connection, account_of(connection), error);
    if (!connection->incoming)
        return TD_RESOURCE_EXHAUSTED;
    if (connection->grant.tenant && connection->queue.length < TD_FREE_REQUESTS)
        connection->incoming->arena->overdraft = connection->grant.tenant->overdraft;
    td_scanner_start(&connection->scanner, &connection->incoming->message, limits);
    return TD_OK;
}

TD_COLD static td_status refuse_framing(td_connection *connection, td_status status,
                                        td_error *error) {
    const td_request *request = connection->incoming;
    *error = *request->error;
    if (!connection->grant.tenant)
        td_error_append(error, ", before server.hello has given a token");
    else if (request->message.bytes > connection->server->config->max_message)
        td_error_append(error, " that --max-message sets; upload.write takes a file in pieces");
    return status;
}

static td_status scan(td_connection *connection, const char *bytes, size_t size, td_error *error) {
    uint64_t now = uv_hrtime();
    for (size_t used = 0; size > 0 && connection->state == TD_OPEN; bytes += used, size -= used) {
        if (!connection->incoming)
            TD_TRY(begin_message(connection, error));
        td_request *request = connection->incoming;
        td_status status =
            td_scanner_feed(&connection->scanner, bytes, size, &used, request->error);
        if (status != TD_OK)
            return refuse_framing(connection, status, error);
        if (connection->scanner.done) {
            connection->incoming = NULL;
            request->arrival = now;
            TD_TRY(td_queue_add(request, error));
        }
    }
    return TD_OK;
}

/* Without tokens, whoever gets through any TLS handshake is the default tenant's admin. */
static void admit_if_anonymous(td_connection *connection) {
    td_server *server = connection->server;
    if (connection->grant.tenant || server->tokens || connection->state != TD_OPEN ||
        !td_transport_is_established(&connection->transport))
        return;
    td_error error;
    td_grant everything = {.tenant = server->tenants, .is_admin = true};
    td_status status = td_connection_admit(connection, &everything, &error);
    if (status != TD_OK)
        td_connection_hang_up(connection, status, error.message);
}

static void receive(td_connection *connection) {
    for (size_t total = 0; total < BYTES_AT_ONCE;) {
        void *place = NULL;
        bool scans = connection->state == TD_OPEN && connection->incoming;
        size_t window = scans ? td_scanner_window(&connection->scanner, &place) : 0;
        bool is_direct = window >= TD_INBOX_BYTES;
        place = is_direct ? place : connection->server->inbox;
        size_t room = is_direct ? TD_MIN(window, BYTES_AT_ONCE) : TD_INBOX_BYTES;
        ssize_t size = td_transport_read(&connection->transport, place, room);
        if (size < 0)
            td_connection_drop(connection);
        else
            admit_if_anonymous(connection);
        if (size <= 0)
            return;
        td_error error;
        td_status status = scan(connection, place, (size_t)size, &error);
        if (status != TD_OK)
            td_connection_hang_up(connection, status, error.message);
        if (!is_direct)
            return;
        total += (size_t)size;
    }
}

static bool is_paused(const td_connection *connection) {
    return connection->state == TD_OPEN && td_connection_is_backed_up(connection);
}

static void on_events(uv_poll_t *poll, int status, int events) {
    td_connection *connection = poll->data;
    if (status < 0 || (events & UV_DISCONNECT))
        td_connection_drop(connection);
    else if ((events & UV_READABLE) || connection->transport.read_awaits_room)
        receive(connection);
    td_connection_stir(connection);
    td_server_note_work(connection->server);
}

static void choose_events(td_connection *connection) {
    const td_transport *transport = &connection->transport;
    int events = is_paused(connection) ? UV_DISCONNECT : UV_READABLE;
    if (connection->outbox.bytes > 0)
        events |= transport->write_awaits_input ? UV_READABLE : UV_WRITABLE;
    if (transport->read_awaits_room)
        events |= UV_WRITABLE;
    if (events != connection->events)
        uv_poll_start(&connection->poll, connection->events = events, on_events);
}

static void settle(td_connection *connection) {
    if (connection->state == TD_DROPPED)
        td_queue_stop_all(connection);
    td_queue_advance(connection);
    bool is_idle = td_queue_is_empty(&connection->queue);
    if (is_idle && connection->server->draining)
        td_connection_hang_up(connection, TD_UNAVAILABLE, "the server is stopping");
    if (connection->state != TD_OPEN)
        forget_incoming(connection);
    if (is_idle && connection->state == TD_FINISHING) {
        td_connection_reply_error(connection, (td_caller){.is_notification = true},
                                  connection->farewell_status, connection->farewell.message);
        connection->state = TD_MAX(connection->state, TD_FLUSHING);
    }
    if (connection->state < TD_DROPPED)
        flush(connection);
    if (connection->state < TD_DROPPED)
        choose_events(connection);
    else if (is_idle && !connection->is_stirred)
        release(connection);
}

void td_connections_settle(td_server *server) {
    for (td_connection *connection = NULL; (connection = server->stirred);) {
        server->stirred = connection->next_stirred;
        connection->is_stirred = false;
        settle(connection);
    }
}

/* Admitting. */

void td_connection_move(td_connection *connection, td_session *session) {
    td_session_attach(session);
    if (connection->session)
        td_session_detach(connection->session);
    connection->session = session;
}

td_status td_connection_admit(td_connection *connection, const td_grant *grant, td_error *error) {
    size_t limit = connection->server->config->tenant_connections;
    if (connection->server->tokens && grant->tenant->connections >= limit)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED,
                       "the tenant has reached --tenant-connections (%zu)", limit);
    td_session *session = NULL;
    TD_TRY(td_session_create(connection->server, grant->tenant, &session, error));
    td_connection_move(connection, session);
    connection->grant = *grant;
    grant->tenant->connections++;
    connection->server->strangers -= connection->has_seat && connection->state < TD_DROPPED;
    uv_timer_stop(&connection->watchdog);
    return TD_OK;
}

void td_connection_recheck_token(td_connection *connection) {
    if (!connection->grant.tenant)
        return;
    const td_grant *grant = td_tokens_find(connection->server->tokens, &connection->grant.digest);
    if (grant && grant->tenant == connection->grant.tenant)
        connection->grant = *grant;
    else
        td_connection_dismiss(connection, TD_UNAUTHENTICATED, "the token was revoked");
}

/* The oldest stranger gives way, so that strangers cannot keep clients out. */
static bool make_room(td_server *server) {
    for (td_connection *old = server->oldest; old && server->strangers > 0; old = old->newer)
        if (!old->grant.tenant && old->has_seat && old->state < TD_DROPPED) {
            td_connection_drop(old);
            return true;
        }
    return false;
}

static td_status take_seat(td_connection *connection, td_error *error) {
    td_server *server = connection->server;
    size_t limit = server->config->max_connections;
    if (server->seats_taken >= limit && !make_room(server))
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED,
                       "the server has reached --max-connections (%zu)", limit);
    size_t bytes = connection->transport.tls ? TLS_LIBRARY_BYTES : PLAIN_LIBRARY_BYTES;
    size_t stranger_bytes = bytes + sizeof *connection + (2 * sizeof(td_request));
    if (server->strangers >= server->residency.strangers_bytes / stranger_bytes)
        make_room(server);
    td_status status = td_account_take_pages(server->residency.newcomers, bytes, error);
    /* A stranger's memory is free only after this turn of the loop, so it is lent in advance. */
    if (status != TD_OK && make_room(server))
        status = td_account_take_pages(NULL, bytes, error);
    TD_TRY(status);
    server->strangers++;
    connection->library_bytes = bytes;
    connection->has_seat = true;
    server->seats_taken++;
    return TD_OK;
}

static td_status start(td_connection *connection, int socket, struct ssl_ctx_st *tls,
                       td_error *error) {
    uv_loop_t *loop = &connection->server->loop;
    TD_TRY(td_transport_open(&connection->transport, socket, tls, error));
    int failure = uv_poll_init(loop, &connection->poll, socket);
    if (failure) {
        td_transport_close(&connection->transport);
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "%s", uv_strerror(failure));
    }
    uv_timer_init(loop, &connection->watchdog);
    uv_timer_init(loop, &connection->queue.timer);
    connection->poll.data = connection->watchdog.data = connection->queue.timer.data = connection;
    connection->open_handles = 3;
    return TD_OK;
}

void td_connection_open(td_server *server, int socket, struct ssl_ctx_st *tls,
                        const td_address *peer) {
    td_error error;
    td_connection *connection = td_alloc_zeroed(NULL, 1, sizeof *connection, &error);
    if (connection) {
        connection->server = server;
        connection->peer = *peer;
    } else {
        close(socket);
    }
    if (!connection || start(connection, socket, tls, &error) != TD_OK) {
        TD_LOG(TD_ERROR, "cannot accept", "error", error.message);
        td_free(connection);
        return;
    }
    td_status status = take_seat(connection, &error);
    connection->older = server->newest;
    *(server->newest ? &server->newest->newer : &server->oldest) = connection;
    server->newest = connection;
    server->connections++;
    log_event(connection, TD_DEBUG, "connected", "");
    td_connection_stir(connection);

    uv_timer_start(&connection->watchdog, on_watchdog, server->config->hello_timeout_ms, 0);
    if (status == TD_OK)
        admit_if_anonymous(connection);
    else
        td_connection_hang_up(connection, status, error.message);
}
