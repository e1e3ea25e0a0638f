/* tensord-gloo: one member's end of a replica group. A server starts it; see
 * compute/collective/gloo/commands.h. */
#include "client/c/tensord.h"
#include "compute/collective/gloo/mesh.h"
#include "compute/collective/peers.h"
#include "protocol/base/status.h"

#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define BUILD TD_VERSION " on " TD_PROCESSOR
#define KEPT_BYTES (4 << 20)
#define RETRY_MS 50 /* while the leader is not yet up */

/* What a member tells another, through the leader. */
typedef struct {
    char build[48]; /* members with another could compute other bits */
    uint64_t nonce;
    int64_t isa;
    td_mesh_address address; /* where it listens for that one */
} card;

#define REFUSE(answer, code, ...)                                                                  \
    ((answer)->status = (code), snprintf((answer)->message, sizeof(answer)->message, __VA_ARGS__), \
     false)

/* Gloo cannot be interrupted, so this ends the process when its server goes. */
static void *watch_server(void *unused) {
    (void)unused;
    while (poll(&(struct pollfd){TD_COMMANDS_FD, POLLRDHUP}, 1, -1) <= 0)
        continue;
    _exit(EXIT_SUCCESS);
}

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec * 1000) + (now.tv_nsec / 1000000);
}

static const char *unless_empty(const char *text) {
    return *text ? text : NULL;
}

static tensord_status reach_leader(const td_join_command *self, int64_t deadline,
                                   tensord_client **client) {
    tensord_options options = {.address = self->leader,
                               .token = unless_empty(self->token),
                               .server_name = unless_empty(self->leader_host),
                               .ca_file = unless_empty(self->authorities),
                               .cert_file = unless_empty(self->certificate),
                               .key_file = unless_empty(self->key)};
    for (;;) {
        tensord_status status = tensord_connect(&options, client);
        if (status != TENSORD_UNAVAILABLE || now_ms() + RETRY_MS >= deadline)
            return status;
        tensord_close(*client);
        poll(NULL, 0, RETRY_MS);
    }
}

static bool meet(const td_join_command *self, const card *own, tensord_value **result,
                 td_gloo_reply *answer) {
    int64_t deadline = now_ms() + self->timeout_ms;
    tensord_client *client = NULL;
    tensord_status status = reach_leader(self, deadline, &client);
    int64_t left = deadline - now_ms();
    if (status == TENSORD_OK)
        status = tensord_call(
            client, "group.meet",
            TENSORD_MAP({"name", tensord_string(self->name)}, {"rank", tensord_integer(self->rank)},
                        {"size", tensord_integer(self->size)},
                        {"cards", tensord_bytes(own, (size_t)self->size * sizeof *own)},
                        {"deadline_ms", tensord_integer(TD_MAX(left, 1))}),
            result);
    if (status == TENSORD_DEADLINE_EXCEEDED || status == TENSORD_CANCELLED)
        status = TENSORD_UNAVAILABLE;
    const char *name = tensord_status_name(status);
    bool met = status == TENSORD_OK ||
               REFUSE(answer, td_status_from_name(name, strlen(name)), "the leader at %s: %.300s",
                      self->leader, tensord_message(client));
    tensord_close(client);
    return met;
}

static bool check_card(const td_join_command *self, int rank, const card *theirs,
                       td_gloo_reply *answer) {
    if (strncmp(theirs->build, BUILD, sizeof theirs->build) != 0)
        return REFUSE(answer, TD_FAILED_PRECONDITION, "rank %d runs version %.48s, not " BUILD,
                      rank, theirs->build);
    struct sockaddr_storage socket_address;
    if (!td_mesh_read_address(rank, &theirs->address, &socket_address))
        return REFUSE(answer, TD_FAILED_PRECONDITION,
                      "rank %d has a release of Gloo that cannot connect to this one's; build all "
                      "members on the same release of the system",
                      rank);
    if (!td_peers_allow(self->peers, (const struct sockaddr *)&socket_address))
        return REFUSE(answer, TD_PERMISSION_DENIED, "--peers does not allow rank %d's address",
                      rank);
    return true;
}

static bool write_cards(const td_join_command *self, card *cards, td_gloo_reply *answer) {
    uint64_t nonce = 0;
    if (getrandom(&nonce, sizeof nonce, 0) != sizeof nonce)
        return REFUSE(answer, TD_INTERNAL, "the system has no random numbers");
    bool listens = td_mesh_open(self, answer);
    for (int rank = 0; listens && rank < self->size; rank++) {
        cards[rank] = (card){BUILD, nonce, self->isa};
        listens = rank == self->rank || td_mesh_listen(rank, &cards[rank].address, answer);
    }
    return listens;
}

/* Gives the others this member's cards, and replaces them with the ones that they wrote for it. */
static bool exchange_cards(const td_join_command *self, card *cards, td_gloo_reply *answer) {
    tensord_value *result = NULL;
    if (!meet(self, cards, &result, answer))
        return false;
    const tensord_tensor *received = tensord_as_tensor(tensord_get(result, "cards"));
    size_t bytes = (size_t)self->size * sizeof *cards;
    bool is_whole = received && tensord_element_count(received) == bytes;
    if (is_whole)
        memcpy(cards, received->data, bytes);
    tensord_free(result);
    return is_whole || REFUSE(answer, TD_DATA_LOSS, "the leader's answer is malformed");
}

static bool enrol(const td_join_command *self, td_gloo_reply *answer) {
    static card cards[TD_MAX_REPLICAS];
    if (!write_cards(self, cards, answer) || !exchange_cards(self, cards, answer))
        return false;
    /* All cards come first, or this member could wait for one that has already refused a third. */
    answer->isa = self->isa;
    for (int rank = 0; rank < self->size; rank++) {
        if (rank != self->rank && !check_card(self, rank, &cards[rank], answer))
            return false;
        answer->epoch = (answer->epoch ^ cards[rank].nonce) | 1;
        answer->isa = (int32_t)TD_MAX(0, TD_MIN(answer->isa, cards[rank].isa));
    }
    for (int rank = 0; rank < self->size; rank++)
        if (rank != self->rank && !td_mesh_connect(rank, &cards[rank].address, answer))
            return false;
    return true;
}

int main(void) {
    td_join_command self;
    pthread_t watcher;
    signal(SIGPIPE, SIG_IGN);
    /* Gloo allocates for each collective, and fresh pages cost more than the sum does. */
    mallopt(M_MMAP_THRESHOLD, KEPT_BYTES);
    mallopt(M_TRIM_THRESHOLD, 2 * KEPT_BYTES);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0}); /* Anyone who reaches Gloo can make it abort. */
    if (recv(TD_COMMANDS_FD, &self, sizeof self, 0) != sizeof self ||
        pthread_create(&watcher, NULL, watch_server, NULL) != 0) {
        fputs("tensord-gloo is for tensord to start\n", stderr);
        return EXIT_FAILURE;
    }
    td_gloo_reply answer = {0};
    td_gloo_command command;
    bool works = enrol(&self, &answer);
    while (send(TD_COMMANDS_FD, &answer, sizeof answer, 0) == sizeof answer && works &&
           recv(TD_COMMANDS_FD, &command, sizeof command, 0) == sizeof command)
        works = td_mesh_execute(&command, &answer);
    if (td_mesh_knows_who_is_lost())
        pthread_join(watcher, NULL);
    _exit(works ? EXIT_SUCCESS : EXIT_FAILURE); /* Gloo's destructors would wait for the others. */
}
