/* How a collective's elements travel. A group checks and orders its collectives through
 * tensord-gloo whatever the transport, and a transport only keeps a buffer and moves what is in it.
 *
 * The group's one job calls, for each transfer: reserve, put..., launch, wait, get..., release.
 * Several may be under way, and they are launched in the same order on all members. After a failure
 * it goes straight to `release`. A failure of `launch` or `wait` dissolves the group. */
#pragma once

#include "compute/collective/gloo/commands.h"
#include "compute/runtime/job.h"

typedef struct td_group_transport td_group_transport;

/* One collective, in place in one buffer. An all-gather's has a share for each rank in turn, and a
 * broadcast's is filled only at the root. An all-reduce is of float32, float64, int64 or uint64. */
typedef struct {
    td_group_transport *transport; /* NULL unless it is under way */
    td_terms terms;
    size_t bytes;    /* of one member's elements; may be 0 */
    size_t room;     /* of the buffer */
    uint64_t ticket; /* of its command to tensord-gloo */
    union {
        size_t offset; /* of the buffer in shared memory */
        void *record;  /* a device transport's own */
    };
} td_transfer;

struct td_group_transport {
    /* Charges the job's account for the buffer. */
    td_status (*reserve)(td_job *job, td_transfer *transfer);

    /* Copies between the buffer and a tensor's elements. */
    td_status (*put)(td_job *job, const td_transfer *transfer, size_t offset, const void *from,
                     size_t bytes);
    td_status (*get)(td_job *job, const td_transfer *transfer, size_t offset, void *to,
                     size_t bytes);

    /* `launch` comes once all members have agreed to the terms, and does not wait for the elements.
     * `wait` does, for all that were launched, within the group's timeout. Both are NULL for
     * shared memory, whose elements tensord-gloo moves itself. */
    td_status (*launch)(td_job *job, td_transfer *transfer);
    td_status (*wait)(td_job *job, td_transfer *transfer);

    /* These two have no job, and any thread may call them. `release` may come for a transfer that
     * was launched and never waited for. `destroy` comes after the last `release`, and stops what
     * is still moving. */
    void (*release)(td_transfer *transfer);
    void (*destroy)(td_group_transport *transport);
};
