/* A replica group: the one interface to collectives. A job's is `job->group`. One job at a time.
 *
 * Every member must begin the same collectives in the same order. One ends in one of three ways: it
 * succeeds; it meets the vote of a member whose run has failed, and fails as that one did; or it
 * dissolves the group, after which every call fails with TD_UNAVAILABLE. */
#pragma once

#include "compute/collective/transport.h"
#include "compute/core/tensor.h"

#define TD_MAX_BUCKETS 16

typedef struct td_group {
    /* Constant. */
    int rank, size;
    int isa;        /* the best kernel variant that all members have */
    uint64_t epoch; /* never 0, and new for each group */
    int64_t timeout_ms;

    int64_t checksum_every; /* runs of a graph; 0 for never */
    bool has_voted;         /* the run's vote is over; its owner clears this */
    td_group_transport
        *device_transport; /* for TD_ON_DEVICE tensors, or NULL; the group destroys it */

    /* Private to this folder. */
    struct td_shm *shm; /* NULL once it is dissolved */
    struct td_gloo_process *gloo;
    uint64_t sequence;   /* of the next collective */
    uint64_t mismatches; /* that this member has dealt with */
    bool is_unconfirmed; /* a collective was launched on the GPUs since the last confirmation */
    td_transfer buckets[TD_MAX_BUCKETS]; /* of td_group_start_sum */
    char cause[512];                     /* why it was dissolved */
} td_group;

/* Parks until all members have joined. */
TD_MUST_USE td_status td_group_join(td_job *job, const td_join_command *join, td_group **group);
void td_group_destroy(td_group *group);

static inline bool td_group_is_dissolved(const td_group *group) {
    return !group->shm;
}

/* Tells the others up to 16 words. td_group_words has any member's until the next collective. */
TD_MUST_USE td_status td_group_compare(td_job *job, const int64_t *words, size_t count);
const int64_t *td_group_words(const td_group *group, int rank);

/* Succeeds on all members or on none; a member that has failed keeps its own status and message.
 * It is skipped once `has_voted` is set. Either way, it drops the buckets that nobody awaited. */
TD_MUST_USE td_status td_group_vote(td_job *job, td_status status);

/* The tensors of each collective below are all plain, or all on the job's GPU. */

/* Reduces tensors of one dtype (float32, float64, int64 or uint64) as one. Members get the same
 * bits. */
TD_MUST_USE td_status td_group_all_reduce(td_job *job, td_group_reduction reduction,
                                          td_tensor *const *inputs, td_tensor *const *outputs,
                                          size_t count);

/* The same sum in two halves, between which the job goes on, even with other collectives. The first
 * is done with `inputs` when it returns. `bucket` is below TD_MAX_BUCKETS, and pairs the two. A run
 * that starts one must end in td_group_vote. */
TD_MUST_USE td_status td_group_start_sum(td_job *job, size_t bucket, td_tensor *const *inputs,
                                         size_t count);
TD_MUST_USE td_status td_group_await_sum(td_job *job, size_t bucket, td_tensor *const *outputs,
                                         size_t count);

/* `output` has room for all members' inputs, in the order of their ranks. */
TD_MUST_USE td_status td_group_all_gather(td_job *job, td_tensor *input, td_tensor *output);

/* The same for several inputs at once, whose first sizes, by rank, are `rows`. */
TD_MUST_USE td_status td_group_gather_rows(td_job *job, const int64_t *rows,
                                           td_tensor *const *inputs, td_tensor *const *outputs,
                                           size_t count);

/* Only the root's `input` is read, and it may be `output` too. */
TD_MUST_USE td_status td_group_broadcast(td_job *job, int root, td_tensor *input,
                                         td_tensor *output);

/* Gives a reference to the root's dense tensor, or a copy, that is plain and of the root's type. */
TD_MUST_USE td_status td_group_share(td_job *job, int root, td_tensor *tensor, td_tensor **copy);

/* The rest is for this folder: the life of a transfer, whose terms and sizes the caller sets. Only
 * `td_transfer_close` follows a failure, and it does nothing to one that is not under way. */
TD_MUST_USE td_status td_transfer_open(td_job *job, td_transfer *transfer);
TD_MUST_USE td_status td_transfer_start(td_job *job, td_transfer *transfer);
TD_MUST_USE td_status td_transfer_await(td_job *job, td_transfer *transfer);
void td_transfer_close(td_transfer *transfer);
