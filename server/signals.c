/* libuv's own signal handles will not do: they need a loop, and closing one restores the default
 * action. So the handler, which may run on any thread, counts the signal and wakes the loop. */
#include "server/signals.h"

#include "server/host/log.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* The first drains the server, and the second cancels what is left. */
#define MOST_USEFUL_STOPS 2U

static atomic_bool has_started;
static atomic_bool reload_is_pending;
static atomic_uint pending_stops;

static int wakeup_descriptor; /* an eventfd, never closed, since the handler may always run */
static uv_poll_t wakeup;

static void on_signal(int number) {
    if (number == SIGHUP)
        atomic_store(&reload_is_pending, true);
    else if (atomic_load(&has_started))
        atomic_fetch_add(&pending_stops, 1);
    else
        _exit(EXIT_SUCCESS);
    int interrupted_errno = errno;
    eventfd_write(wakeup_descriptor, 1);
    errno = interrupted_errno;
}

static void on_wakeup(uv_poll_t *handle, int status, int events) {
    (void)status;
    (void)events;
    td_server *server = handle->loop->data;
    eventfd_t count = 0;
    eventfd_read(wakeup_descriptor, &count);
    if (atomic_exchange(&reload_is_pending, false))
        td_server_reload(server);
    unsigned stops = atomic_exchange(&pending_stops, 0);
    for (unsigned i = 0; i < TD_MIN(stops, MOST_USEFUL_STOPS); i++) {
        TD_LOG(TD_INFO, "draining");
        td_server_drain(server);
    }
}

td_status td_signals_catch(td_error *error) {
    wakeup_descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wakeup_descriptor < 0)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot catch signals: %s", strerror(errno));
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGHUP, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    /* A closed socket and a file size limit are errors to report, and no reason to die. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    return TD_OK;
}

td_status td_signals_watch(td_server *server, td_error *error) {
    int failure = uv_poll_init(&server->context.loop, &wakeup, wakeup_descriptor);
    if (failure != 0)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot watch signals: %s",
                       uv_strerror(failure));
    uv_poll_start(&wakeup, UV_READABLE, on_wakeup);
    atomic_store(&has_started, true);
    return TD_OK;
}

void td_signals_unwatch(void) {
    uv_close((uv_handle_t *)&wakeup, NULL);
}
