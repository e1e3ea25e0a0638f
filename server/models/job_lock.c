#include "server/models/job_lock.h"

void td_job_lock_init(td_job_lock *lock) {
    pthread_mutex_init(&lock->mutex, NULL);
    STAILQ_INIT(&lock->tickets);
}

static td_status await_turn(td_job_lock *lock, const td_lock_ticket *ticket) {
    for (;;) {
        pthread_mutex_lock(&lock->mutex);
        bool is_first = STAILQ_FIRST(&lock->tickets) == ticket;
        pthread_mutex_unlock(&lock->mutex);
        TD_TRY(td_job_poll(ticket->job));
        if (is_first)
            return TD_OK;
        td_job_park(ticket->job);
    }
}

td_status td_job_lock_acquire(td_job *job, td_job_lock *lock, td_lock_ticket *ticket) {
    ticket->job = job;
    pthread_mutex_lock(&lock->mutex);
    STAILQ_INSERT_TAIL(&lock->tickets, ticket, link);
    pthread_mutex_unlock(&lock->mutex);

    td_status status = await_turn(lock, ticket);
    if (status != TD_OK)
        td_job_lock_release(lock, ticket);
    return status;
}

void td_job_lock_release(td_job_lock *lock, td_lock_ticket *ticket) {
    pthread_mutex_lock(&lock->mutex);
    STAILQ_REMOVE(&lock->tickets, ticket, td_lock_ticket, link);
    if (!STAILQ_EMPTY(&lock->tickets))
        td_job_wake(STAILQ_FIRST(&lock->tickets)->job);
    pthread_mutex_unlock(&lock->mutex);
}
