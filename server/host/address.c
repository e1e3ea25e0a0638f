#include "server/host/address.h"

#include "protocol/base/text.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNIX_PREFIX "unix:"
#define LARGEST_PORT 65535

static td_status resolve_path(const char *path, td_address *address, td_error *error) {
    size_t length = strlen(path), room = sizeof address->local.sun_path;
    if (length == 0 || length >= room)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "the path of a Unix socket has from 1 to %zu bytes, not %zu", room - 1,
                       length);
    address->local.sun_family = AF_UNIX;
    memcpy(address->local.sun_path, path, length + 1);
    address->size = sizeof address->local;
    return TD_OK;
}

static bool is_port(const char *text) {
    return *text && !text[strspn(text, "0123456789")] && strtoul(text, NULL, 10) <= LARGEST_PORT;
}

td_status td_address_resolve(const char *text, td_address *address, td_error *error) {
    memset(address, 0, sizeof *address);
    if (td_starts_with(text, UNIX_PREFIX))
        return resolve_path(text + strlen(UNIX_PREFIX), address, error);

    const char *colon = strrchr(text, ':');
    if (!colon || colon == text || colon - text >= NI_MAXHOST || !is_port(colon + 1))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "\"%s\" is neither HOST:PORT nor unix:PATH",
                       text);
    char host[NI_MAXHOST];
    int bracket = text[0] == '[' && colon[-1] == ']';
    snprintf(host, sizeof host, "%.*s", (int)(colon - text) - (2 * bracket), text + bracket);

    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    int failure = getaddrinfo(host, colon + 1, &wanted, &found);
    if (failure)
        return TD_FAIL(error, TD_NOT_FOUND, "cannot resolve %s: %s", host, gai_strerror(failure));
    address->size = found->ai_addrlen;
    memcpy(&address->storage, found->ai_addr, address->size);
    freeaddrinfo(found);
    return TD_OK;
}

bool td_address_is_local(const td_address *address) {
    if (address->any.sa_family == AF_INET)
        return ntohl(address->ipv4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return address->any.sa_family == AF_UNIX || IN6_IS_ADDR_LOOPBACK(&address->ipv6.sin6_addr);
}

td_address_string td_address_text(const td_address *address) {
    td_address_string string;
    char host[64] = "?", port[8] = "?";
    bool bracket = address->any.sa_family == AF_INET6;
    if (address->any.sa_family == AF_UNIX) {
        snprintf(string.text, sizeof string.text, UNIX_PREFIX "%s", address->local.sun_path);
        return string;
    }
    getnameinfo(&address->any, address->size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(string.text, sizeof string.text, "%s%s%s:%s", bracket ? "[" : "", host,
             bracket ? "]" : "", port);
    return string;
}
