/* group.join and group.leave, and group.meet, which members call on rank 0's server. */
#include "compute/collective/group.h"

#include "compute/collective/peers.h"
#include "compute/cpu/isa.h"
#include "protocol/base/text.h"
#include "server/host/address.h"
#include "server/net/connection.h"
#include "server/rpc/method.h"

#include <inttypes.h>
#include <netdb.h>
#include <unistd.h>

#define DEFAULT_TIMEOUT_MS 60000
#define LARGEST_CARD 256
#define LONGEST_TIMEOUT_MS (24 * 60 * 60 * 1000)

static td_status read_place(td_request *request, int32_t *rank, int32_t *size) {
    int64_t given_rank = td_get_integer(request->arguments, "rank", 0);
    int64_t given_size = td_get_integer(request->arguments, "size", 0);
    if (given_size < 1 || given_size > TD_MAX_REPLICAS || given_rank < 0 ||
        given_rank >= given_size)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "size is from 1 to %d, and rank from 0 to one less; not %" PRId64
                       " and %" PRId64,
                       TD_MAX_REPLICAS, given_size, given_rank);
    *rank = (int32_t)given_rank;
    *size = (int32_t)given_size;
    return TD_OK;
}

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
    td_join_command enrolment;
} application;

static td_status name_host(const td_address *address, char host[64], td_error *error) {
    if (getnameinfo(&address->any, address->size, host, 64, NULL, 0, NI_NUMERICHOST) != 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the address has no numeric form");
    return TD_OK;
}

/* The address that this host has on its way to the leader. Nothing is sent. */
static td_status find_route(const td_address *leader, td_address *own, td_error *error) {
    int probe = socket(leader->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    own->size = sizeof own->storage;
    bool found = probe >= 0 && connect(probe, &leader->any, leader->size) == 0 &&
                 getsockname(probe, &own->any, &own->size) == 0;
    if (probe >= 0)
        close(probe);
    return found ? TD_OK
                 : TD_FAIL(error, TD_UNAVAILABLE, "there is no route to the leader at %s",
                           td_address_text(leader).text);
}

static td_status check_listens_at(const application *a, const td_address *own) {
    for (size_t i = 0; i < a->config->listen.count; i++) {
        td_address listener;
        char host[64];
        TD_TRY(td_address_resolve(a->config->listen.items[i], &listener, a->error));
        if (listener.any.sa_family == AF_UNIX)
            continue;
        TD_TRY(name_host(&listener, host, a->error));
        if (strcmp(host, a->enrolment.host) == 0 || strcmp(host, "::") == 0 ||
            (strcmp(host, "0.0.0.0") == 0 && own->any.sa_family == AF_INET))
            return TD_OK;
    }
    return TD_FAIL(a->error, TD_FAILED_PRECONDITION,
                   "the leader is reached from %s, where this server does not listen",
                   a->enrolment.host);
}

/* A server that serves TLS expects it of the leader, under the authorities that it trusts. */
static td_status describe_tls(application *a) {
    td_join_command *self = &a->enrolment;
    int bracket = a->leader[0] == '[';
    int length = (int)(strrchr(a->leader, ':') - a->leader) - (2 * bracket);
    snprintf(self->leader_host, sizeof self->leader_host, "%.*s", length, a->leader + bracket);
    if (!a->config->tls_client_ca)
        return TD_OK;
    TD_TRY(COPY_TEXT(self->authorities, "--tls-client-ca", a->config->tls_client_ca, a->error));
    TD_TRY(COPY_TEXT(self->certificate, "--tls-cert", a->config->tls_cert, a->error));
    return COPY_TEXT(self->key, "--tls-key", a->config->tls_key, a->error);
}

/* It blocks, since it may look names up. */
static td_status find_addresses(void *context) {
    application *a = context;
    td_address leader, own = {0};
    if (td_starts_with(a->leader, "unix:"))
        return TD_FAIL(a->error, TD_INVALID_ARGUMENT, "leader is a HOST:PORT, not a Unix socket");
    TD_TRY(td_address_resolve(a->leader, &leader, a->error));
    if (!td_peers_allow(a->enrolment.peers, &leader.any))
        return TD_FAIL(a->error, TD_PERMISSION_DENIED,
                       "--peers does not allow the leader at %.300s", a->leader);
    TD_TRY(COPY_TEXT(a->enrolment.leader, "leader", td_address_text(&leader).text, a->error));
    TD_TRY(find_route(&leader, &own, a->error));
    TD_TRY(name_host(&own, a->enrolment.host, a->error));
    if (!td_address_is_local(&own))
        TD_TRY(check_listens_at(a, &own));
    return a->config->tls_cert ? describe_tls(a) : TD_OK;
}

static td_status read_application(td_request *request, application *a) {
    const td_object *arguments = request->arguments;
    td_join_command *self = &a->enrolment;
    TD_TRY(read_place(request, &self->rank, &self->size));
    self->isa = td_isa_chosen();
    self->timeout_ms = td_get_integer(arguments, "timeout_ms", DEFAULT_TIMEOUT_MS);
    if (self->timeout_ms < 1 || self->timeout_ms > (int64_t)LONGEST_TIMEOUT_MS)
        return TD_FAIL(a->error, TD_INVALID_ARGUMENT, "timeout_ms is from 1 to %d, not %" PRId64,
                       LONGEST_TIMEOUT_MS, self->timeout_ms);
    if (td_get_integer(arguments, "checksum_every", 0) < 0)
        return TD_FAIL(a->error, TD_INVALID_ARGUMENT, "checksum_every cannot be negative");
    TD_TRY(COPY_TEXT(self->name, "name", td_get_string(arguments, "name", NULL), a->error));
    TD_TRY(COPY_TEXT(self->token, "token", td_connection_of(request)->token, a->error));
    TD_TRY(COPY_TEXT(self->peers, "--peers", a->config->peers, a->error));
    return td_job_block(&request->job, find_addresses, a);
}

static td_status group_leave(td_request *request) {
    td_session_leave_group(request->session);
    request->job.group = NULL;
    return TD_OK;
}

/* A session whose group is dissolved keeps its place in the count. */
static td_status join_within_limit(td_request *request, const td_join_command *enrolment,
                                   td_group **group) {
    td_tenant *tenant = request->session->tenant;
    size_t added = !request->session->group, limit = request->context->config->tenant_members;
    td_status status = atomic_fetch_add(&tenant->members, added) >= limit && added
                           ? TD_FAIL(request->error, TD_RESOURCE_EXHAUSTED,
                                     "the tenant has reached --tenant-members (%zu)", limit)
                           : td_group_join(&request->job, enrolment, group);
    if (status != TD_OK)
        tenant->members -= added;
    return status;
}

static td_status group_join(td_request *request) {
    td_session *session = request->session;
    if (session->group && !td_group_is_dissolved(session->group))
        return TD_FAIL(request->error, TD_FAILED_PRECONDITION,
                       "the session is in a group already; see group.leave");
    application a = {request->context->config, td_get_string(request->arguments, "leader", NULL),
                     request->error};
    td_group *group = NULL;
    TD_TRY(read_application(request, &a));
    TD_TRY(join_within_limit(request, &a.enrolment, &group));
    group->checksum_every = td_get_integer(request->arguments, "checksum_every", 0);
    td_group_destroy(session->group);
    session->group = request->job.group = group;
    return TD_OK;
}

/* A member that waits for the rest. It is on its job's stack. */
typedef struct seat {
    struct seat *next;
    td_job *job;
    const td_tenant *tenant;
    const char *name;
    int32_t rank, size;
    size_t card_bytes;
    const char *given; /* a card for each rank */
    char *received;    /* a card from each rank */
    bool is_served;
} seat;

static pthread_mutex_t seats_lock = PTHREAD_MUTEX_INITIALIZER;
static seat *seats;

static bool are_together(const seat *a, const seat *b) {
    return a->tenant == b->tenant && strcmp(a->name, b->name) == 0;
}

/* Hands the cards round, and takes everyone off the list. */
static void serve(seat *const *members, int32_t size) {
    size_t bytes = members[0]->card_bytes;
    for (int32_t to = 0; to < size; to++) {
        for (int32_t from = 0; from < size; from++)
            memcpy(members[to]->received + ((size_t)from * bytes),
                   members[from]->given + ((size_t)to * bytes), bytes);
        members[to]->is_served = true;
        td_job_wake(members[to]->job);
    }
    for (seat **link = &seats; *link;)
        if ((*link)->is_served)
            *link = (*link)->next;
        else
            link = &(*link)->next;
}

static td_status sit_down(seat *self, td_error *error) {
    seat *members[TD_MAX_REPLICAS] = {0};
    int32_t present = 1;
    for (seat *other = seats; other; other = other->next) {
        if (!are_together(self, other))
            continue;
        if (other->size != self->size)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "rank %d gave the group's size as %d, not %d", other->rank, other->size,
                           self->size);
        if (other->card_bytes != self->card_bytes)
            return TD_FAIL(error, TD_FAILED_PRECONDITION, "rank %d runs another version",
                           other->rank);
        if (other->rank == self->rank)
            return TD_FAIL(error, TD_ALREADY_EXISTS, "the group has a rank %d already", self->rank);
        members[other->rank] = other;
        present++;
    }
    self->next = seats;
    seats = members[self->rank] = self;
    if (present == self->size)
        serve(members, present);
    return TD_OK;
}

static void give_up(seat *self, td_error *error) {
    bool present[TD_MAX_REPLICAS] = {false};
    for (seat **link = &seats; *link;) {
        if (are_together(self, *link))
            present[(*link)->rank] = true;
        if (*link == self)
            *link = self->next;
        else
            link = &(*link)->next;
    }
    td_error_set(error, "the group did not fill in time; missing:");
    for (int rank = 0; rank < self->size; rank++)
        if (!present[rank])
            td_error_append(error, " rank %d", rank);
}

static td_status await_members(td_job *job, seat *self) {
    pthread_mutex_lock(&seats_lock);
    td_status status = sit_down(self, &job->error);
    while (status == TD_OK && !self->is_served) {
        if ((status = job->stop) != TD_OK) {
            give_up(self, &job->error);
            break;
        }
        pthread_mutex_unlock(&seats_lock);
        td_job_park(job);
        pthread_mutex_lock(&seats_lock);
    }
    pthread_mutex_unlock(&seats_lock);
    return status;
}

static td_status group_meet(td_request *request) {
    const td_object *given = td_object_get(request->arguments, "cards");
    seat self = {.job = &request->job,
                 .tenant = request->session->tenant,
                 .name = td_get_string(request->arguments, "name", NULL),
                 .given = given->bytes};
    TD_TRY(read_place(request, &self.rank, &self.size));
    self.card_bytes = given->count / (size_t)self.size;
    if (self.card_bytes < 1 || self.card_bytes > LARGEST_CARD || given->count % (size_t)self.size)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "cards has the same number of bytes for each rank, from 1 to %d",
                       LARGEST_CARD);
    if (strlen(self.name) >= sizeof((td_join_command *)0)->name)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "name is too long");
    td_tensor *cards = NULL;
    TD_TRY(td_tensor_create(self.job, TD_UINT8, &TD_SHAPE((int64_t)given->count), &cards));
    TD_TRY(td_request_hold_tensor(request, cards));
    self.received = cards->data;
    TD_TRY(await_members(self.job, &self));
    td_key(&request->reply, "cards");
    return td_reply_tensor(request, cards);
}

#define PLACE_FIELDS                                                                               \
    {"name", TD_FIELD_STRING, .required = true}, {"rank", TD_FIELD_INTEGER, .required = true}, {   \
        "size", TD_FIELD_INTEGER, .required = true                                                 \
    }

static const td_method methods[] = {
    {"group.join", group_join, TD_ON_POOL,
     .arguments = {PLACE_FIELDS,
                   {"leader", TD_FIELD_STRING, .required = true},
                   {"timeout_ms", TD_FIELD_INTEGER},
                   {"checksum_every", TD_FIELD_INTEGER}}},
    {"group.leave", group_leave, TD_ON_POOL},
    {"group.meet", group_meet, TD_ON_POOL,
     .arguments = {PLACE_FIELDS, {"cards", TD_FIELD_BYTES, .required = true}}},
};
TD_REGISTER_METHODS(methods);
