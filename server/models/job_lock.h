/* A lock that a job may hold while it yields or parks, and waits for without a thread. Jobs get it
 * in the order that they asked. */
#pragma once

#include "compute/runtime/job.h"

#include <pthread.h>
#include <sys/queue.h>

/* A job's place in the queue, from asking for the lock to releasing it. It may be on the stack. */
typedef struct td_lock_ticket {
    td_job *job;
    STAILQ_ENTRY(td_lock_ticket) link;
} td_lock_ticket;

typedef struct {
    pthread_mutex_t mutex;
    STAILQ_HEAD(, td_lock_ticket) tickets; /* the first is the holder's */
} td_job_lock;

void td_job_lock_init(td_job_lock *lock);

/* Fails, without the lock, if the job is stopped. */
TD_MUST_USE td_status td_job_lock_acquire(td_job *job, td_job_lock *lock, td_lock_ticket *ticket);
void td_job_lock_release(td_job_lock *lock, td_lock_ticket *ticket);
