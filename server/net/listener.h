/* The sockets that the server accepts connections on. Loop thread only. */
#pragma once

#include "server/server.h"

/* Listens on every configured address, and then prints `listening on ADDRESS` for each. */
TD_MUST_USE td_status td_listeners_open(td_server *server, FILE *announcements, td_error *error);

/* Also removes the files of Unix sockets. */
void td_listeners_close(td_server *server);
