/* The sockets that the server accepts connections on. The network owns them. Loop thread only. */
#pragma once

#include "server/net/network.h"

/* Listens on every configured address, and then prints `listening on ADDRESS` for each. */
TD_MUST_USE td_status td_listeners_open(td_network *network, FILE *announcements, td_error *error);

/* Also removes the files of Unix sockets. */
void td_listeners_close(td_network *network);
