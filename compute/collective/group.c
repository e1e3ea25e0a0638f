/* How a group keeps its members in step.
 *
 * Every collective is a numbered command to the member's tensord-gloo process. The processes first
 * swap headers, which say what each member is about to do, and move elements only if all agree.
 * Otherwise there is a mismatch, and every member reads the same headers to find out why:
 *
 *   - One of them is a vote that carries a failure. All members fail with that status, their own
 *     votes are skipped, and the group goes on to its next run.
 *   - The members are at different collectives. That dissolves the group, as does a lost member.
 *
 * A vote is a header without elements, which each member sends at the end of a run with its status.
 * A member that fails early votes early, so its vote meets whatever collective the others are at,
 * and none is left waiting. Members commit only after a vote that all have passed.
 *
 * Elements on the host are moved by that same command, in shared memory. Those on a GPU are
 * launched on the device transport once the headers have agreed. It can leave wrong elements and no
 * error when another member gives up, so members confirm to each other that it has finished. */
#include "compute/collective/group.h"

#include "compute/collective/gloo/process.h"
#include "compute/collective/gloo/shared_memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void drop_buckets(td_group *group) {
    for (size_t i = 0; i < TD_MAX_BUCKETS; i++)
        td_transfer_close(&group->buckets[i]);
}

static void destroy_transports(td_group *group) {
    drop_buckets(group);
    if (group->device_transport)
        group->device_transport->destroy(group->device_transport);
    if (group->shm)
        group->shm->transport.destroy(&group->shm->transport);
    group->device_transport = NULL;
    group->shm = NULL;
}

void td_group_destroy(td_group *group) {
    if (!group)
        return;
    td_gloo_destroy(group->gloo);
    destroy_transports(group);
    td_free(group);
}

/* `transfer` is the one that failed, or NULL. */
static td_status dissolve(td_job *job, td_transfer *transfer, td_status status) {
    td_group *group = job->group;
    if (!td_gloo_has_reported(group->gloo)) {
        td_gloo_destroy(group->gloo);
        group->gloo = NULL;
    }
    if (transfer)
        td_transfer_close(transfer);
    destroy_transports(group);
    snprintf(group->cause, sizeof group->cause, "%.500s", job->error.message);
    td_error_append(&job->error, "; the group is dissolved");
    return status;
}

static td_status check_membership(td_job *job) {
    if (!job->group)
        return TD_FAIL(&job->error, TD_FAILED_PRECONDITION,
                       "the session is in no group; see group.join");
    if (td_group_is_dissolved(job->group))
        return TD_FAIL(&job->error, TD_UNAVAILABLE,
                       "the group was dissolved (%s); join another, or leave it to go on alone",
                       job->group->cause);
    return TD_OK;
}

/* ---- Commands and mismatches ---- */

static void describe(td_error *error, int rank, const td_terms *terms) {
    static const char *const names[] = {"the end of a run", "the start of a run or a transfer",
                                        "AllReduce", "AllGather", "Broadcast"};
    static const char *const reductions[] = {"sum", "min", "max"};
    uint32_t collective = (uint32_t)terms->collective; /* from a peer, so it may be anything */
    td_error_append(error, "rank %d is at %s", rank, names[collective % TD_COUNT_OF(names)]);
    if (collective == TD_ALL_REDUCE)
        td_error_append(error, " (%s)",
                        reductions[(uint64_t)terms->option % TD_COUNT_OF(reductions)]);
    if (collective == TD_BROADCAST)
        td_error_append(error, " (root %" PRId64 ")", terms->option);
    if (terms->dtype > TD_NO_DTYPE && terms->dtype < TD_DTYPE_COUNT)
        td_error_append(error, " of %" PRId64 " %s%s", terms->count,
                        td_dtype_name((td_dtype)terms->dtype), terms->on_device ? " on a GPU" : "");
}

/* Names rank 0's collective, and that of the first rank that differs. */
static void describe_disagreement(td_error *error, const td_collective_header *headers, int size) {
    const td_terms *first = &headers->terms;
    int rank = 0;
    while (rank < size - 1 && memcmp(&headers[rank].terms, first, sizeof *first) == 0)
        rank++;
    const td_terms *other = &headers[rank].terms;
    td_error_set(error, "the replicas disagree on a collective: ");
    describe(error, 0, first);
    td_error_append(error, ", and ");
    describe(error, rank, other);
    if (other->count == first->count && other->shapes != first->shapes)
        td_error_append(error, " in another shape");
}

/* Every member sees the same headers, and so comes to the same result. They may have queued
 * different numbers of commands behind it, which were skipped, so the numbering is set back. */
static td_status resolve_mismatch(td_job *job, td_transfer *transfer) {
    td_group *group = job->group;
    const td_collective_header *headers = group->shm->headers;
    group->mismatches++;
    group->sequence = headers[group->rank].terms.sequence + 1;
    for (int rank = 0; rank < group->size; rank++)
        if (headers[rank].status > TD_OK && headers[rank].status < TD_STATUS_COUNT) {
            group->has_voted = true;
            return TD_FAIL(&job->error, (td_status)headers[rank].status, "rank %d failed: %.*s",
                           rank, (int)sizeof headers->message, headers[rank].message);
        }
    describe_disagreement(&job->error, headers, group->size);
    return dissolve(job, transfer, TD_INVALID_ARGUMENT);
}

static uint64_t send_command(td_group *group, td_gloo_command *command) {
    command->header.terms.epoch = group->epoch;
    command->header.terms.sequence = group->sequence++;
    command->mismatches = group->mismatches;
    command->shared_bytes = group->shm->bytes;
    return td_gloo_send(group->gloo, command, sizeof *command);
}

/* This fails even if the mismatch came at a later command, since the run is lost either way. */
static td_status await_command(td_job *job, uint64_t ticket, td_transfer *transfer) {
    td_group *group = job->group;
    td_gloo_reply reply;
    td_status status = td_gloo_await(job, group->gloo, ticket, group->timeout_ms, &reply);
    if (status != TD_OK)
        return dissolve(job, transfer, status);
    return reply.mismatches == group->mismatches ? TD_OK : resolve_mismatch(job, transfer);
}

td_status td_group_compare(td_job *job, const int64_t *words, size_t count) {
    TD_TRY(check_membership(job));
    td_gloo_command command = {.header.terms.collective = TD_COMPARE};
    memcpy(command.header.words, words, count * sizeof *words);
    return await_command(job, send_command(job->group, &command), NULL);
}

const int64_t *td_group_words(const td_group *group, int rank) {
    return group->shm->headers[rank].words;
}

/* ---- Votes ---- */

static td_status cast_vote(td_job *job, td_status status) {
    td_gloo_command command = {.header = {.terms.collective = TD_VOTE, .status = status}};
    td_error own = job->error;
    if (status != TD_OK)
        snprintf(command.header.message, sizeof command.header.message, "%.320s", own.message);
    td_status outcome = await_command(job, send_command(job->group, &command), NULL);
    if (status == TD_OK)
        return outcome;
    job->error = own;
    return status;
}

td_status td_group_vote(td_job *job, td_status status) {
    td_group *group = job->group;
    if (!group->has_voted && !td_group_is_dissolved(group))
        status = cast_vote(job, status);
    group->has_voted = true;
    drop_buckets(group);
    return status;
}

/* ---- Transfers ---- */

td_status td_transfer_open(td_job *job, td_transfer *transfer) {
    TD_TRY(check_membership(job));
    td_group_transport *transport =
        transfer->terms.on_device ? job->group->device_transport : &job->group->shm->transport;
    if (!transport)
        return TD_FAIL(&job->error, TD_UNSUPPORTED, "this group cannot move a GPU's elements");
    transfer->transport = transport;
    td_status status = transport->reserve(job, transfer);
    if (status != TD_OK)
        transfer->transport = NULL;
    return status;
}

td_status td_transfer_start(td_job *job, td_transfer *transfer) {
    td_gloo_command command = {.header.terms = transfer->terms};
    if (!transfer->terms.on_device) {
        command.offset = transfer->offset;
        command.bytes = transfer->bytes;
        transfer->ticket = send_command(job->group, &command);
        return TD_OK;
    }
    TD_TRY(await_command(job, send_command(job->group, &command), transfer));
    job->group->is_unconfirmed = true;
    td_status status = transfer->transport->launch(job, transfer);
    return status == TD_OK ? TD_OK : dissolve(job, transfer, status);
}

/* After the device transport has failed here: sends a confirmation that says so, without waiting
 * long for the others. If tensord-gloo finds a member lost, its message is the better one. */
static td_status give_up(td_job *job, td_transfer *transfer, td_status status) {
    td_group *group = job->group;
    td_gloo_command command = {.header = {.terms.collective = TD_COMPARE, .words = {true}}};
    td_error own = job->error;
    td_gloo_reply reply;
    if (td_gloo_await(job, group->gloo, send_command(group, &command), 0, &reply) == TD_OK ||
        !td_gloo_has_reported(group->gloo))
        job->error = own;
    return dissolve(job, transfer, status);
}

/* Each member's first word says whether it has given up. */
static td_status confirm(td_job *job, td_transfer *transfer) {
    td_group *group = job->group;
    td_gloo_command command = {.header.terms.collective = TD_COMPARE};
    TD_TRY(await_command(job, send_command(group, &command), transfer));
    for (int rank = 0; rank < group->size; rank++)
        if (*td_group_words(group, rank))
            return dissolve(job, transfer,
                            TD_FAIL(&job->error, TD_UNAVAILABLE,
                                    "the GPU of rank %d did not finish a collective", rank));
    group->is_unconfirmed = false;
    return TD_OK;
}

td_status td_transfer_await(td_job *job, td_transfer *transfer) {
    if (!transfer->terms.on_device)
        return await_command(job, transfer->ticket, transfer);
    td_status status = transfer->transport->wait(job, transfer);
    if (status != TD_OK)
        return give_up(job, transfer, status);
    return job->group->is_unconfirmed ? confirm(job, transfer) : TD_OK;
}

void td_transfer_close(td_transfer *transfer) {
    if (transfer->transport)
        transfer->transport->release(transfer);
    transfer->transport = NULL;
}
