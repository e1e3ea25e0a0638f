/* The last part of joining a group: members make sure that they compute alike, and those on GPUs
 * connect them. */
#pragma once

#include "compute/runtime/job.h"

/* What one member tells the others. */
typedef union {
    char text[128];
    int64_t words[16];
} td_note;

/* What a group asks of a GPU back end. The job has a stream, and is in the group that is forming.
 */
typedef struct td_device_network {
    /* Before the first job, and after the last. */
    void (*start)(void);
    void (*stop)(void);

    /* Sets the group's `device_mover`, which will reach the others from the numeric `host`.
     * `traits` is text that is the same only where GPUs compute the same bits. */
    td_status (*open)(td_job *job, const char *host, td_note *traits);
    /* For rank 0, once all have opened, since an invitation that nobody accepts is never freed. */
    td_status (*invite)(td_job *job, td_note *invitation);
    td_status (*accept)(td_job *job, const td_note *invitation);
} td_device_network;

/* Succeeds on all members of the job's group or on none. */
TD_MUST_USE td_status td_group_connect_devices(td_job *job, const char *host);
