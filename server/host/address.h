/* Socket addresses, to and from HOST:PORT, [IPV6]:PORT and unix:PATH. Any thread. */
#pragma once

#include "protocol/base/status.h"

#include <netinet/in.h>
#include <sys/un.h>

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_in ipv4;
        struct sockaddr_in6 ipv6;
        struct sockaddr_un local;
        struct sockaddr_storage storage;
    };
    socklen_t size;
} td_address;

/* Takes a host's first address. It blocks while it looks a name up. */
TD_MUST_USE td_status td_address_resolve(const char *text, td_address *address, td_error *error);

/* Whether only this host can reach it. */
bool td_address_is_local(const td_address *address);

/* For messages: `td_address_text(&address).text`. */
typedef struct {
    char text[128];
} td_address_string;
td_address_string td_address_text(const td_address *address);
