#include "server/models/group/join_command.h"

#include "compute/collective/peers.h"
#include "compute/cpu/isa.h"
#include "protocol/base/text.h"
#include "server/host/address.h"

#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define HOST_BYTES sizeof(((td_join_command *)NULL)->host)

static td_status copy_text(char *to, size_t room, const char *what, const char *text,
                           td_error *error) {
    if ((size_t)snprintf(to, room, "%s", text ? text : "") >= room)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s may have %zu bytes at most", what, room - 1);
    return TD_OK;
}
#define COPY_TEXT(to, what, text, error) copy_text(to, sizeof(to), what, text, error)

typedef struct {
    const td_config *config;
    const char *leader;
    td_error *error;
    td_join_command *command;
} address_lookup;

static td_status numeric_host(const td_address *address, char host[HOST_BYTES], td_error *error) {
    if (getnameinfo(&address->any, address->size, host, HOST_BYTES, NULL, 0, NI_NUMERICHOST) != 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the address has no numeric form");
    return TD_OK;
}

/* Finds the address from which this host reaches the leader. Connecting a datagram socket picks the
 * route, and sends nothing. */
static td_status find_route(const td_address *leader, td_address *own, td_error *error) {
    int probe = socket(leader->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    own->size = sizeof own->storage;
    bool found = probe >= 0 && connect(probe, &leader->any, leader->size) == 0 &&
                 getsockname(probe, &own->any, &own->size) == 0;
    if (probe >= 0)
        close(probe);
    if (!found)
        return TD_FAIL(error, TD_UNAVAILABLE, "there is no route to the leader at %s",
                       td_address_text(leader).text);
    return TD_OK;
}

static td_status check_listens_at(const address_lookup *lookup, const td_address *own) {
    for (size_t i = 0; i < lookup->config->listen.count; i++) {
        td_address listener;
        char host[HOST_BYTES];
        TD_TRY(td_address_resolve(lookup->config->listen.items[i], &listener, lookup->error));
        if (listener.any.sa_family == AF_UNIX)
            continue;
        TD_TRY(numeric_host(&listener, host, lookup->error));
        if (strcmp(host, lookup->command->host) == 0 || strcmp(host, "::") == 0 ||
            (strcmp(host, "0.0.0.0") == 0 && own->any.sa_family == AF_INET))
            return TD_OK;
    }
    return TD_FAIL(lookup->error, TD_FAILED_PRECONDITION,
                   "the leader is reached from %s, where this server does not listen",
                   lookup->command->host);
}

/* A server that serves TLS also uses it towards the leader, and trusts the same authorities. */
static td_status describe_tls(address_lookup *lookup) {
    td_join_command *command = lookup->command;
    int bracket = lookup->leader[0] == '['; /* an IPv6 address is [HOST]:PORT */
    int length = (int)(strrchr(lookup->leader, ':') - lookup->leader) - (2 * bracket);
    snprintf(command->leader_host, sizeof command->leader_host, "%.*s", length,
             lookup->leader + bracket);
    if (!lookup->config->tls_client_ca)
        return TD_OK;
    TD_TRY(COPY_TEXT(command->authorities, "--tls-client-ca", lookup->config->tls_client_ca,
                     lookup->error));
    TD_TRY(COPY_TEXT(command->certificate, "--tls-cert", lookup->config->tls_cert, lookup->error));
    return COPY_TEXT(command->key, "--tls-key", lookup->config->tls_key, lookup->error);
}

/* It blocks, since it may look names up. */
static td_status find_addresses(void *context) {
    address_lookup *lookup = context;
    td_address leader, own = {0};
    if (td_starts_with(lookup->leader, "unix:"))
        return TD_FAIL(lookup->error, TD_INVALID_ARGUMENT,
                       "leader is a HOST:PORT, not a Unix socket");
    TD_TRY(td_address_resolve(lookup->leader, &leader, lookup->error));
    if (!td_peers_allow(lookup->command->peers, &leader.any))
        return TD_FAIL(lookup->error, TD_PERMISSION_DENIED,
                       "--peers does not allow the leader at %.300s", lookup->leader);
    TD_TRY(
        COPY_TEXT(lookup->command->leader, "leader", td_address_text(&leader).text, lookup->error));
    TD_TRY(find_route(&leader, &own, lookup->error));
    TD_TRY(numeric_host(&own, lookup->command->host, lookup->error));
    if (!td_address_is_local(&own))
        TD_TRY(check_listens_at(lookup, &own));
    return lookup->config->tls_cert ? describe_tls(lookup) : TD_OK;
}

td_status td_join_command_fill(td_job *job, const td_config *config, const char *name,
                               const char *leader, const char *token, td_join_command *command) {
    td_error *error = &job->error;
    command->isa = td_isa_chosen();
    TD_TRY(COPY_TEXT(command->name, "name", name, error));
    TD_TRY(COPY_TEXT(command->token, "token", token, error));
    TD_TRY(COPY_TEXT(command->peers, "--peers", config->peers, error));
    address_lookup lookup = {
        .config = config, .leader = leader, .error = error, .command = command};
    return td_job_block(job, find_addresses, &lookup);
}
