#include "server/net/listener.h"

#include "server/host/address.h"
#include "server/host/log.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ACCEPTS_AT_ONCE 64
#define RETRY_MS 100 /* after accept has failed, as it does when descriptors run out */
#define KEEPALIVE_IDLE_S 60
#define KEEPALIVE_INTERVAL_S 10

typedef struct td_listener {
    STAILQ_ENTRY(td_listener) link;
    td_network *network;
    td_address address;
    int socket;
    uv_poll_t poll;
    uv_timer_t retry;
} td_listener;

static void set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

static void on_readable(uv_poll_t *poll, int status, int events);

static void resume(uv_timer_t *retry) {
    uv_poll_start(&TD_OWNER(retry, td_listener, retry)->poll, UV_READABLE, on_readable);
}

static void on_readable(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    td_listener *listener = TD_OWNER(poll, td_listener, poll);
    td_network *network = listener->network;
    bool is_tcp = listener->address.any.sa_family != AF_UNIX;
    for (int i = 0; i < ACCEPTS_AT_ONCE; i++) {
        td_address peer = {.size = sizeof peer.storage};
        int socket = accept4(listener->socket, &peer.any, &peer.size, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket >= 0) {
            td_network_add(network, socket, is_tcp ? network->tls : NULL,
                           is_tcp ? &peer : &listener->address);
        } else if (errno == EAGAIN) {
            return;
        } else if (errno != ECONNABORTED && errno != EINTR) {
            const char *reason = strerror(errno);
            TD_LOG(TD_ERROR, "cannot accept", "error", reason);
            uv_poll_stop(poll);
            uv_timer_start(&listener->retry, resume, RETRY_MS, 0);
            return;
        }
    }
}

/* A socket's file outlives a server that was killed. One that still answers is left alone. */
static void remove_if_stale(const td_address *address) {
    struct stat file;
    if (lstat(address->local.sun_path, &file) != 0 || !S_ISSOCK(file.st_mode))
        return;
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return;
    if (connect(probe, &address->any, address->size) != 0 && errno == ECONNREFUSED)
        unlink(address->local.sun_path);
    close(probe);
}

/* Returns the socket, or -1 with errno set. The address gets the port that was picked. */
static int listen_at(td_address *address) {
    int made = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (made < 0)
        return -1;
    if (address->any.sa_family == AF_UNIX) {
        remove_if_stale(address);
    } else {
        /* Accepted sockets inherit these. */
        set_option(made, SOL_SOCKET, SO_REUSEADDR, 1);
        set_option(made, IPPROTO_TCP, TCP_NODELAY, 1);
        set_option(made, SOL_SOCKET, SO_KEEPALIVE, 1);
        set_option(made, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
        set_option(made, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
    }
    if (address->any.sa_family == AF_INET6)
        set_option(made, IPPROTO_IPV6, IPV6_V6ONLY, 1);
    if (bind(made, &address->any, address->size) == 0 && listen(made, SOMAXCONN) == 0 &&
        getsockname(made, &address->any, &address->size) == 0)
        return made;
    int failure = errno;
    close(made);
    errno = failure;
    return -1;
}

static td_status open_listener(td_network *network, const char *text, td_error *error) {
    td_address address;
    TD_TRY(td_address_resolve(text, &address, error));
    if (!td_address_is_local(&address) && !network->tokens &&
        !network->context->config->allow_anonymous)
        return TD_FAIL(error, TD_PERMISSION_DENIED,
                       "anyone who reaches %s could use the server: give --token-file, or "
                       "--allow-anonymous if that is meant",
                       text);
    if (!td_address_is_local(&address) && !network->tls)
        TD_LOG(TD_WARNING, "listening without TLS", "address", text);

    uv_loop_t *loop = &network->context->loop;
    td_listener *made = td_alloc_zeroed(NULL, 1, sizeof *made, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    made->socket = listen_at(&address);
    made->address = address;
    made->network = network;
    int failure = made->socket < 0 ? errno : -uv_poll_init(loop, &made->poll, made->socket);
    if (failure) {
        td_free(made);
        return TD_FAIL(error, TD_UNAVAILABLE, "cannot listen on %s: %s", text, strerror(failure));
    }
    uv_timer_init(loop, &made->retry);
    resume(&made->retry);
    STAILQ_INSERT_TAIL(&network->listeners, made, link);
    return TD_OK;
}

td_status td_listeners_open(td_network *network, FILE *announcements, td_error *error) {
    const td_strings *addresses = &network->context->config->listen;
    for (size_t i = 0; i < addresses->count; i++)
        TD_TRY(open_listener(network, addresses->items[i], error));
    const td_listener *listener = NULL;
    STAILQ_FOREACH (listener, &network->listeners, link)
        fprintf(announcements, "listening on %s\n", td_address_text(&listener->address).text);
    fflush(announcements);
    return TD_OK;
}

/* The poll closes first, then the timer, and then the listener can be freed. */
static void free_listener(uv_handle_t *retry) {
    td_free(TD_OWNER(retry, td_listener, retry));
}

static void close_timer(uv_handle_t *poll) {
    uv_close((uv_handle_t *)&TD_OWNER(poll, td_listener, poll)->retry, free_listener);
}

void td_listeners_close(td_network *network) {
    td_listener *listener = NULL;
    STAILQ_FOREACH (listener, &network->listeners, link) {
        uv_timer_stop(&listener->retry);
        uv_close((uv_handle_t *)&listener->poll, close_timer);
        close(listener->socket);
        if (listener->address.any.sa_family == AF_UNIX)
            unlink(listener->address.local.sun_path);
    }
    STAILQ_INIT(&network->listeners);
}
