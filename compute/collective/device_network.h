/* What a group asks of a GPU back end in order to connect its members' GPUs; see join.c. */
#pragma once

#include "compute/runtime/job.h"

/* Text or bytes that one member tells the others, as the words of td_group_compare. */
typedef union {
    char text[128];
    int64_t words[16];
} td_note;

/* The functions that take a job are called on the joining one, whose `group` is the new group. */
typedef struct td_device_network {
    /* Before the first job, and after the last. */
    void (*start)(void);
    void (*stop)(void);

    /* Sets the group's `device_transport`, which will reach the others from the numeric `host`.
     * `traits` is text that is the same only where GPUs compute the same bits. */
    td_status (*open)(td_job *job, const char *host, td_note *traits);
    /* For rank 0, once all have opened, since an invitation that nobody accepts is never freed. */
    td_status (*invite)(td_job *job, td_note *invitation);
    td_status (*accept)(td_job *job, const td_note *invitation);
} td_device_network;
