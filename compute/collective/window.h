/* The memory that a server shares with its tensord-gloo process: the mover of elements that are on
 * the host. It grows and shrinks with what the group's collectives need. */
#pragma once

#include "compute/collective/mover.h"

typedef struct td_window {
    td_mover mover;
    int file;
    const td_header *headers; /* by rank */
    size_t bytes;             /* that there are for elements */

    /* Private. */
    char *elements;
    size_t used, holders;
    int slack_rounds;
} td_window;

/* Its mover destroys it. */
TD_MUST_USE td_status td_window_create(td_job *job, td_window **window);
