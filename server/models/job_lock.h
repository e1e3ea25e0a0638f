/* A lock that a job may hold while it yields or parks, and waits for without a thread. Jobs get it
 * in the order that they asked. */
#pragma once

#include "compute/runtime/job.h"

#include <pthread.h>

typedef struct td_lock_ticket {
    td_job *job;
    struct td_lock_ticket *next;
} td_lock_ticket;

typedef struct {
    pthread_mutex_t mutex;
    td_lock_ticket *first; /* the holder's */
} td_job_lock;

#define TD_JOB_LOCK_INITIALIZER ((td_job_lock){.mutex = PTHREAD_MUTEX_INITIALIZER})

/* Calls `function` with the lock held, unless the job is stopped while it waits. */
TD_MUST_USE td_status td_with_job_lock(td_job *job, td_job_lock *lock,
                                       td_status (*function)(td_job *job, void *context),
                                       void *context);
