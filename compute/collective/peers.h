/* The addresses that a server may connect to: loopback, and a list of numeric ADDRESS[/BITS] with
 * commas or spaces between them. Any thread. */
#pragma once

#include "protocol/base/status.h"

#include <sys/socket.h>

TD_MUST_USE td_status td_peers_check(const char *peers, td_error *error);
bool td_peers_allow(const char *peers, const struct sockaddr *address);
