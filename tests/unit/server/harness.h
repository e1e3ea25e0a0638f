/* A server within this process, with one connection over a socket pair. The caller's thread is its
 * loop thread. What goes wrong with the harness itself aborts. */
#pragma once

#include "server/server.h"

typedef struct {
    td_config config;
    td_server *server;
    int socket; /* the client's end */
} td_harness;

void td_harness_start(td_harness *harness, const char *const *flags, size_t count);

/* Sends bytes, and serves until they are all read and answered, the server hangs up, or the time
 * runs out. Returns the size of the replies, of which it keeps what fits. */
size_t td_harness_exchange(td_harness *harness, const void *bytes, size_t size, char *replies,
                           size_t room, uint64_t patience_ms);

/* Disconnects, waits for all sessions to end, and connects again. Returns the bytes that were still
 * charged in between. */
size_t td_harness_reconnect(td_harness *harness);

/* Disconnects and stops the server. Returns the bytes that are then still charged: a leak. */
size_t td_harness_stop(td_harness *harness);

/* A new folder under /tmp, and the removal of one with all that it holds. */
typedef struct {
    char path[32];
} td_scratch_folder;
td_scratch_folder td_scratch_folder_create(void);
void td_scratch_folder_remove(const td_scratch_folder *folder);
