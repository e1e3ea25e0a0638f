/* A GPU's NCCL communicator, and the thread that makes every call on it.
 *
 * A GPU has one channel, since the collectives of two groups could deadlock there. It is never
 * freed: a group claims it, and closing it leaves it for the next. Functions that take a job are
 * called on the group's one job, and park it. */
#pragma once

#include "compute/cuda/nccl/library.h"
#include "compute/cuda/stream.h"

#include <sys/queue.h>

typedef struct td_channel td_channel;

/* The elements of one collective. It is from td_alloc. */
typedef struct td_nccl_buffer {
    td_tensor *tensor;
    uint64_t number; /* of its launch, from 1; 0 before that */
    LIST_ENTRY(td_nccl_buffer) link;
} td_nccl_buffer;

/* Claims the channel of the job's GPU, which reaches other members from the numeric `host`. */
TD_MUST_USE td_status td_channel_open(td_job *job, const char *host, td_channel **channel);
TD_MUST_USE td_status td_channel_invite(td_job *job, td_channel *channel, ncclUniqueId *id);
/* Takes the rank, size and timeout from the job's group. */
TD_MUST_USE td_status td_channel_connect(td_job *job, td_channel *channel, ncclUniqueId id);

/* Queues the collective that `call` makes, behind the job's work so far and beside what follows. */
typedef ncclResult_t td_nccl_call(const void *context, ncclComm_t communicator,
                                  cudaStream_t cuda_stream);
TD_MUST_USE td_status td_channel_launch(td_job *job, td_channel *channel, td_nccl_buffer *buffer,
                                        td_nccl_call *call, const void *context);
/* Returns when all that were launched have ended. After a failure their elements are wrong. */
TD_MUST_USE td_status td_channel_wait(td_job *job, td_channel *channel);

/* Any thread, and neither blocks. The first frees the buffer once no collective is using it. */
void td_channel_discard(td_channel *channel, td_nccl_buffer *buffer);
void td_channel_close(td_channel *channel);

/* After the last channel was closed. */
void td_channels_stop(void);
