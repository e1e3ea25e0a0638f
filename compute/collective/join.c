/* Joining a group. The member starts its tensord-gloo process, which meets the others through the
 * leader and connects to them. Members then make sure that they compute alike, those on GPUs
 * connect these too, and a vote makes the join succeed on all or on none. */
#include "compute/collective/device_network.h"
#include "compute/collective/gloo/process.h"
#include "compute/collective/gloo/shared_memory.h"
#include "compute/collective/group.h"
#include "compute/core/device.h"

#include <string.h>

static td_note note_of(const td_group *group, int rank) {
    td_note note;
    memcpy(note.words, td_group_words(group, rank), sizeof note.words);
    return note;
}

/* Replica analysis takes the same op on the same operands to give the same bits on every member. */
static td_status check_alike(td_job *job, const td_note *traits) {
    TD_TRY(td_group_compare(job, traits->words, TD_COUNT_OF(traits->words)));
    td_note first = note_of(job->group, 0);
    for (int rank = 1; rank < job->group->size; rank++) {
        td_note other = note_of(job->group, rank);
        if (memcmp(other.words, first.words, sizeof first.words) != 0)
            return TD_FAIL(&job->error, TD_FAILED_PRECONDITION,
                           "replicas must compute the same bits, but rank 0 is on %.*s and rank %d "
                           "on %.*s",
                           (int)sizeof first.text, first.text, rank, (int)sizeof other.text,
                           other.text);
    }
    return TD_OK;
}

static td_status connect_gpus(td_job *job, const char *host) {
    const td_device_network *network = job->stream->module->network;
    if (!network)
        return TD_FAIL(&job->error, TD_UNAVAILABLE,
                       "a group of GPUs needs NCCL, and the server was built without nccl.h");
    td_note traits = {0}, invitation = {0};
    TD_TRY(network->open(job, host, &traits));
    TD_TRY(check_alike(job, &traits));
    if (job->group->rank == 0)
        TD_TRY(network->invite(job, &invitation));
    TD_TRY(td_group_compare(job, invitation.words, TD_COUNT_OF(invitation.words)));
    invitation = note_of(job->group, 0);
    return network->accept(job, &invitation);
}

static td_status connect_devices(td_job *job, const char *host) {
    td_status status =
        job->stream ? connect_gpus(job, host) : check_alike(job, &(td_note){"the CPU"});
    status = td_group_vote(job, status);
    job->group->has_voted = false;
    return status;
}

static td_status connect_members(td_job *job, td_group *group, const td_join_command *join) {
    td_gloo_reply reply;
    TD_TRY(td_shm_create(job, &group->shm));
    TD_TRY(td_gloo_start(job, group->shm->file, &group->gloo));
    uint64_t ticket = td_gloo_send(group->gloo, join, sizeof *join);
    TD_TRY(td_gloo_await(job, group->gloo, ticket, group->timeout_ms, &reply));
    group->isa = reply.isa;
    group->epoch = reply.epoch;
    td_group *earlier = job->group;
    job->group = group;
    td_status status = connect_devices(job, join->host);
    job->group = earlier;
    return status;
}

td_status td_group_join(td_job *job, const td_join_command *join, td_group **group) {
    td_group *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_group){.rank = join->rank, .size = join->size, .timeout_ms = join->timeout_ms};
    td_status status = connect_members(job, made, join);
    if (status == TD_OK)
        *group = made;
    else
        td_group_destroy(made);
    return status;
}
