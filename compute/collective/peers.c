#include "compute/collective/peers.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#define SEPARATORS ", \t"

typedef struct {
    int family;
    unsigned char bytes[sizeof(struct in6_addr)];
    unsigned long bits;
} network;

static bool parse_network(const char *text, size_t length, network *parsed) {
    char word[INET6_ADDRSTRLEN + sizeof "/128"] = "";
    if (length >= sizeof word)
        return false;
    memcpy(word, text, length);
    char *bits = strchr(word, '/');
    if (bits)
        *bits++ = '\0';
    parsed->family = strchr(word, ':') ? AF_INET6 : AF_INET;
    unsigned long most = parsed->family == AF_INET ? 32 : 128;
    if (bits && (!*bits || bits[strspn(bits, "0123456789")]))
        return false;
    parsed->bits = bits ? strtoul(bits, NULL, 10) : most;
    return parsed->bits <= most && inet_pton(parsed->family, word, parsed->bytes) == 1;
}

/* Moves to the next word, and gives its length; 0 at the end. */
static size_t next_word(const char **text) {
    *text += strspn(*text, SEPARATORS);
    return strcspn(*text, SEPARATORS);
}

td_status td_peers_check(const char *peers, td_error *error) {
    network parsed;
    for (size_t length = next_word(&peers); length > 0; length = next_word(&peers)) {
        if (!parse_network(peers, length, &parsed))
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "peers takes numeric addresses such as 10.0.0.0/24, not \"%.*s\"",
                           (int)length, peers);
        peers += length;
    }
    return TD_OK;
}

static bool contains(const network *net, const struct sockaddr *address) {
    if (address->sa_family != net->family)
        return false;
    const unsigned char *bytes =
        net->family == AF_INET
            ? (const unsigned char *)&((const struct sockaddr_in *)address)->sin_addr
            : ((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr;
    for (unsigned long bit = 0; bit < net->bits; bit++)
        if ((bytes[bit / 8] ^ net->bytes[bit / 8]) & (0x80U >> (bit % 8)))
            return false;
    return true;
}

static bool lists(const char *peers, const struct sockaddr *address) {
    network parsed;
    for (size_t length = next_word(&peers); length > 0; length = next_word(&peers)) {
        if (parse_network(peers, length, &parsed) && contains(&parsed, address))
            return true;
        peers += length;
    }
    return false;
}

bool td_peers_allow(const char *peers, const struct sockaddr *address) {
    return lists("127.0.0.0/8 ::1", address) || lists(peers, address);
}
