#include "server/models/job_lock.h"

static td_lock_ticket **find(td_job_lock *lock, const td_lock_ticket *ticket) {
    td_lock_ticket **link = &lock->first;
    while (*link != ticket)
        link = &(*link)->next;
    return link;
}

static td_status await_turn(td_job_lock *lock, const td_lock_ticket *ticket) {
    for (;;) {
        pthread_mutex_lock(&lock->mutex);
        bool is_first = lock->first == ticket;
        pthread_mutex_unlock(&lock->mutex);
        TD_TRY(td_job_poll(ticket->job));
        if (is_first)
            return TD_OK;
        td_job_park(ticket->job);
    }
}

td_status td_with_job_lock(td_job *job, td_job_lock *lock,
                           td_status (*function)(td_job *job, void *context), void *context) {
    td_lock_ticket ticket = {job};
    pthread_mutex_lock(&lock->mutex);
    *find(lock, NULL) = &ticket;
    pthread_mutex_unlock(&lock->mutex);

    td_status status = await_turn(lock, &ticket);
    if (status == TD_OK)
        status = function(job, context);

    pthread_mutex_lock(&lock->mutex);
    *find(lock, &ticket) = ticket.next;
    if (lock->first)
        td_job_wake(lock->first->job);
    pthread_mutex_unlock(&lock->mutex);
    return status;
}
