#include "tests/unit/server/harness.h"

#include "compute/generate/generator.h"
#include "server/net/connection.h"

#include <ftw.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define NS_PER_MS 1000000

static void give_up(const char *reason) {
    fprintf(stderr, "cannot start a server: %s\n", reason);
    abort();
}

static void connect_pair(td_harness *harness) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) != 0)
        give_up("no socket pair");
    harness->socket = ends[0];
    td_network_add(&harness->server->network, ends[1], NULL,
                   &(td_address){.any.sa_family = AF_UNIX});
}

void td_harness_start(td_harness *harness, const char *const *flags, size_t count) {
    td_error error;
    td_log_set_level(TD_ERROR);
    if (td_config_read(&harness->config, flags, count, &error) != TD_OK ||
        td_server_create(&harness->config, &harness->server, &error) != TD_OK)
        give_up(error.message);
    connect_pair(harness);
}

size_t td_harness_reconnect(td_harness *harness) {
    td_server *server = harness->server;
    close(harness->socket);
    while (!TAILQ_EMPTY(&server->network.connections) ||
           td_tenants_have_sessions(&server->tenants)) {
        td_sessions_expire(STAILQ_FIRST(&server->tenants.list));
        uv_run(&server->context.loop, UV_RUN_ONCE);
    }
    td_generators_await_idle();
    size_t left = td_account_used(server->context.account);
    connect_pair(harness);
    return left;
}

static bool is_busy(const td_connection *connection) {
    int unread = 0;
    if (!connection || connection->state >= TD_LINGERING)
        return false;
    ioctl(connection->transport.socket, FIONREAD, &unread);
    return unread > 0 || connection->is_dirty || connection->outbox.bytes > 0 ||
           !td_queue_is_empty(&connection->queue);
}

static size_t take_replies(int socket, char *replies, size_t room, size_t total) {
    char piece[4096];
    for (ssize_t size = 0; (size = read(socket, piece, sizeof piece)) > 0; total += (size_t)size)
        if (total < room)
            memcpy(replies + total, piece, TD_MIN((size_t)size, room - total));
    return total;
}

size_t td_harness_exchange(td_harness *harness, const void *bytes, size_t size, char *replies,
                           size_t room, uint64_t patience_ms) {
    td_server *server = harness->server;
    size_t sent = 0, received = 0;
    for (uint64_t end = uv_hrtime() + (patience_ms * NS_PER_MS); uv_hrtime() < end;) {
        ssize_t written =
            send(harness->socket, (const char *)bytes + sent, size - sent, MSG_NOSIGNAL);
        sent += written > 0 ? (size_t)written : 0;
        uv_run(&server->context.loop, UV_RUN_NOWAIT);
        td_network_update(&server->network);
        received = take_replies(harness->socket, replies, room, received);
        const td_connection *connection = TAILQ_FIRST(&server->network.connections);
        bool is_open = connection && connection->state == TD_OPEN;
        if (!is_busy(connection) && (sent == size || !is_open))
            break;
        if (sent == size)
            poll(&(struct pollfd){uv_backend_fd(&server->context.loop), POLLIN}, 1, 1);
    }
    return received;
}

size_t td_harness_stop(td_harness *harness) {
    td_account *account = td_account_retain(harness->server->context.account);
    close(harness->socket);
    td_server_destroy(harness->server);
    td_config_clear(&harness->config);
    size_t leaked = td_account_used(account);
    td_account_release(account);
    return leaked;
}

td_scratch_folder td_scratch_folder_create(void) {
    td_scratch_folder folder = {"/tmp/tensord-test-XXXXXX"};
    if (!mkdtemp(folder.path))
        abort();
    return folder;
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *walk) {
    (void)about, (void)type, (void)walk;
    return remove(path);
}

void td_scratch_folder_remove(const td_scratch_folder *folder) {
    nftw(folder->path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
