/* Where the members of a new group meet: on rank 0's server, each in a request of its own. A member
 * brings a card for each rank, which says how to connect to it, and leaves with the card that each
 * rank wrote for it. The cards are just bytes here; see server/gloo/main.c. Any job. */
#pragma once

#include "compute/runtime/job.h"

typedef struct {
    const void *tenant; /* only compared: members meet if they have the same tenant and name */
    const char *name;
    int32_t rank, size; /* checked by the caller; `size` is at most TD_MAX_REPLICAS */
    size_t card_bytes;
    const char *given; /* a card for each rank */
    char *received;    /* room for a card from each rank */
} td_meeting_member;

/* Parks until all ranks have come, and fills `received`. If the job is stopped first, the error
 * names the ranks that are missing. */
TD_MUST_USE td_status td_meet(td_job *job, const td_meeting_member *member);
