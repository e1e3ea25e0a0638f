/* Membership, and the order of collectives: their headers, the discords between those, and votes.
 */
#include "compute/collective/group.h"

#include "compute/collective/devices.h"
#include "compute/collective/helper.h"
#include "compute/collective/window.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static td_status enrol(td_job *job, td_group *group, const td_enrolment *enrolment) {
    td_answer answer;
    TD_TRY(td_window_create(job, &group->window));
    TD_TRY(td_helper_start(job, group->window->file, &group->helper));
    uint64_t ticket = td_helper_send(group->helper, enrolment, sizeof *enrolment);
    TD_TRY(td_helper_await(job, group->helper, ticket, group->timeout_ms, &answer));
    group->isa = answer.isa;
    group->epoch = answer.epoch;
    td_group *earlier = job->group;
    job->group = group;
    td_status status = td_group_connect_devices(job, enrolment->host);
    job->group = earlier;
    return status;
}

td_status td_group_join(td_job *job, const td_enrolment *enrolment, td_group **group) {
    td_group *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_group){enrolment->rank, enrolment->size, .timeout_ms = enrolment->timeout_ms};
    td_status status = enrol(job, made, enrolment);
    if (status == TD_OK)
        *group = made;
    else
        td_group_destroy(made);
    return status;
}

static void drop_buckets(td_group *group) {
    for (size_t i = 0; i < TD_MAX_BUCKETS; i++)
        td_transfer_close(&group->buckets[i]);
}

static void destroy_movers(td_group *group) {
    drop_buckets(group);
    if (group->device_mover)
        group->device_mover->destroy(group->device_mover);
    if (group->window)
        group->window->mover.destroy(&group->window->mover);
    group->device_mover = NULL;
    group->window = NULL;
}

void td_group_destroy(td_group *group) {
    if (!group)
        return;
    td_helper_destroy(group->helper);
    destroy_movers(group);
    td_free(group);
}

/* `transfer` is the one that failed, or NULL. */
static td_status dissolve(td_job *job, td_transfer *transfer, td_status status) {
    td_group *group = job->group;
    if (!td_helper_has_reported(group->helper)) {
        td_helper_destroy(group->helper);
        group->helper = NULL;
    }
    if (transfer)
        td_transfer_close(transfer);
    destroy_movers(group);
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

static void describe(td_error *error, int rank, const td_terms *terms) {
    static const char *const names[] = {"the end of a run", "the start of a run or a transfer",
                                        "AllReduce", "AllGather", "Broadcast"};
    static const char *const reductions[] = {"sum", "min", "max"};
    uint32_t collective = (uint32_t)terms->collective;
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

static td_status refuse_disagreement(td_error *error, const td_header *headers, int size) {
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
    return TD_INVALID_ARGUMENT;
}

/* Every member sees the same headers, and so comes to the same verdict. */
static td_status judge_discord(td_job *job, td_transfer *transfer) {
    td_group *group = job->group;
    const td_header *headers = group->window->headers;
    group->discords++;
    group->sequence = headers[group->rank].terms.sequence + 1;
    for (int rank = 0; rank < group->size; rank++)
        if (headers[rank].status > TD_OK && headers[rank].status < TD_STATUS_COUNT) {
            group->has_voted = true;
            return TD_FAIL(&job->error, (td_status)headers[rank].status, "rank %d failed: %.*s",
                           rank, (int)sizeof headers->message, headers[rank].message);
        }
    return dissolve(job, transfer, refuse_disagreement(&job->error, headers, group->size));
}

static uint64_t place(td_group *group, td_order *order) {
    order->header.terms.epoch = group->epoch;
    order->header.terms.sequence = group->sequence++;
    order->discords = group->discords;
    order->window_bytes = group->window->bytes;
    return td_helper_send(group->helper, order, sizeof *order);
}

/* A discord fails this even if it came at a later order, since the run is lost either way. */
static td_status await_order(td_job *job, uint64_t ticket, td_transfer *transfer) {
    td_group *group = job->group;
    td_answer answer;
    td_status status = td_helper_await(job, group->helper, ticket, group->timeout_ms, &answer);
    if (status != TD_OK)
        return dissolve(job, transfer, status);
    return answer.discords == group->discords ? TD_OK : judge_discord(job, transfer);
}

td_status td_group_compare(td_job *job, const int64_t *words, size_t count) {
    TD_TRY(check_membership(job));
    td_order order = {.header.terms.collective = TD_COMPARE};
    memcpy(order.header.words, words, count * sizeof *words);
    return await_order(job, place(job->group, &order), NULL);
}

const int64_t *td_group_words(const td_group *group, int rank) {
    return group->window->headers[rank].words;
}

static td_status cast_vote(td_job *job, td_status status) {
    td_order order = {.header = {.terms.collective = TD_VOTE, .status = status}};
    td_error own = job->error;
    if (status != TD_OK)
        snprintf(order.header.message, sizeof order.header.message, "%.320s", own.message);
    td_status verdict = await_order(job, place(job->group, &order), NULL);
    if (status == TD_OK)
        return verdict;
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

td_status td_transfer_open(td_job *job, td_transfer *transfer) {
    TD_TRY(check_membership(job));
    td_mover *mover =
        transfer->terms.on_device ? job->group->device_mover : &job->group->window->mover;
    if (!mover)
        return TD_FAIL(&job->error, TD_UNSUPPORTED, "this group cannot move a GPU's elements");
    transfer->mover = mover;
    td_status status = mover->reserve(job, transfer);
    if (status != TD_OK)
        transfer->mover = NULL;
    return status;
}

td_status td_transfer_start(td_job *job, td_transfer *transfer) {
    const td_mover *mover = transfer->mover;
    td_order order = {.header.terms = transfer->terms};
    if (!mover->launch) {
        order.offset = transfer->offset;
        order.bytes = transfer->bytes;
    }
    transfer->ticket = place(job->group, &order);
    if (!mover->launch)
        return TD_OK;
    TD_TRY(await_order(job, transfer->ticket, transfer));
    job->group->is_unconfirmed = true;
    td_status status = mover->launch(job, transfer);
    return status == TD_OK ? TD_OK : dissolve(job, transfer, status);
}

/* Tells the others, without waiting long for them. If one is lost, tensord-gloo can say which. */
static td_status give_up(td_job *job, td_transfer *transfer, td_status status) {
    td_group *group = job->group;
    td_order order = {.header = {.terms.collective = TD_COMPARE, .words = {true}}};
    td_error own = job->error;
    td_answer answer;
    if (td_helper_await(job, group->helper, place(group, &order), 0, &answer) == TD_OK ||
        !td_helper_has_reported(group->helper))
        job->error = own;
    return dissolve(job, transfer, status);
}

/* A member whose mover gives up can leave the others with wrong elements, and no error. */
static td_status confirm(td_job *job, td_transfer *transfer) {
    td_group *group = job->group;
    td_order order = {.header.terms.collective = TD_COMPARE};
    TD_TRY(await_order(job, place(group, &order), transfer));
    for (int rank = 0; rank < group->size; rank++)
        if (*td_group_words(group, rank))
            return dissolve(job, transfer,
                            TD_FAIL(&job->error, TD_UNAVAILABLE,
                                    "the GPU of rank %d did not finish a collective", rank));
    group->is_unconfirmed = false;
    return TD_OK;
}

td_status td_transfer_await(td_job *job, td_transfer *transfer) {
    if (!transfer->mover->wait)
        return await_order(job, transfer->ticket, transfer);
    td_status status = transfer->mover->wait(job, transfer);
    if (status != TD_OK)
        return give_up(job, transfer, status);
    return job->group->is_unconfirmed ? confirm(job, transfer) : TD_OK;
}

void td_transfer_close(td_transfer *transfer) {
    if (transfer->mover)
        transfer->mover->release(transfer);
    transfer->mover = NULL;
}
