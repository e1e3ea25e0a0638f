/* How a collective's elements travel. A group checks and orders its collectives through
 * tensord-gloo whatever the mover, and a mover only keeps a buffer and moves what is in it.
 *
 * The group's one job calls, for each transfer: reserve, put..., launch, wait, get..., release.
 * Several may be under way, and they are launched in the same order on all members. After a failure
 * it goes straight to `release`. A failure of `launch` or `wait` dissolves the group. */
#pragma once

#include "compute/collective/orders.h"
#include "compute/runtime/job.h"

typedef struct td_mover td_mover;

/* One collective, in place in one buffer. An all-gather's has a share for each rank in turn, and a
 * broadcast's is filled only at the root. An all-reduce is of float32, float64, int64 or uint64. */
typedef struct {
    td_mover *mover; /* NULL unless it is under way */
    td_terms terms;
    size_t bytes;    /* of one member's elements; may be 0 */
    size_t room;     /* of the buffer */
    uint64_t ticket; /* of its order to tensord-gloo */
    union {
        size_t offset;
        void *record;
    }; /* the mover's own */
} td_transfer;

struct td_mover {
    /* Charges the job's account for the buffer. */
    td_status (*reserve)(td_job *job, td_transfer *transfer);

    /* Copies between the buffer and a tensor's elements. */
    td_status (*put)(td_job *job, const td_transfer *transfer, size_t offset, const void *from,
                     size_t bytes);
    td_status (*get)(td_job *job, const td_transfer *transfer, size_t offset, void *to,
                     size_t bytes);

    /* `launch` comes once all members have agreed to the terms, and does not wait for the elements.
     * `wait` does, for all that were launched, within the group's timeout. Both are NULL for the
     * window, whose elements tensord-gloo moves itself. */
    td_status (*launch)(td_job *job, td_transfer *transfer);
    td_status (*wait)(td_job *job, td_transfer *transfer);

    /* It may come for a transfer that is launched and was never waited for, which the other members
     * have launched too. Like `destroy`, which stops what is still moving and comes after the last
     * release, it has no job and may be on any thread. */
    void (*release)(td_transfer *transfer);
    void (*destroy)(td_mover *mover);
};
