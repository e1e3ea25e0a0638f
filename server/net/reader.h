/* Turns a connection's bytes into requests, and hands each to the scheduler. Loop thread only. */
#pragma once

#include "server/net/connection.h"

/* Reads some of what has arrived. It hangs up on bytes that are no message or pass a limit, and
 * drops a connection whose client has gone. */
void td_connection_read(td_connection *connection);

/* Frees the request whose message has only partly arrived, if there is one. */
void td_connection_discard_incoming(td_connection *connection);
