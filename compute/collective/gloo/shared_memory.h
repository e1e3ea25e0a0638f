/* The transport for elements on the host: memory that a server shares with its tensord-gloo
 * process, which moves them from there. The group owns it, and one job at a time uses it. */
#pragma once

#include "compute/collective/transport.h"

typedef struct td_shm {
    td_group_transport transport;
    int file;
    const td_collective_header *headers; /* by rank */
    size_t bytes;                        /* that there are for elements */

    /* Private. */
    char *elements;
    size_t used;
    size_t transfers; /* that are under way */
    int slack_rounds;
} td_shm;

/* Free it with its transport's `destroy`. */
TD_MUST_USE td_status td_shm_create(td_job *job, td_shm **shm);
