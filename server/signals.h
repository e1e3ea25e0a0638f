/* The process's signals.
 *
 * One handler is set before all else and is never taken away, so there is no moment at which
 * SIGTERM, SIGINT or SIGHUP would kill the server. What it does depends on the stage:
 *
 *                        SIGTERM, SIGINT        SIGHUP
 *     while starting     exits with 0 at once   is kept for later
 *     while watched      drains the server      reloads its tokens and certificates
 *     afterwards         nothing                nothing
 *
 * Exiting is safe while starting, since the server has no clients, sockets or writes yet.
 * Main thread only. */
#pragma once

#include "server/server.h"

TD_MUST_USE td_status td_signals_catch(td_error *error);

/* Passes signals on to the server, through its loop. Call it before the server listens. */
TD_MUST_USE td_status td_signals_watch(td_server *server, td_error *error);

/* After td_signals_watch has succeeded, and before the server is destroyed. */
void td_signals_unwatch(void);
