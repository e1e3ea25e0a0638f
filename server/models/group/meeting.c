/* Members that wait are on one list for the whole process. The last rank of a group to arrive
 * copies all the cards, takes everyone off the list, and wakes them. A member that is stopped takes
 * itself off, and the others go on waiting. */
#include "server/models/group/meeting.h"

#include "compute/collective/group.h"

#include <pthread.h>
#include <string.h>
#include <sys/queue.h>

/* It is on its job's stack. */
typedef struct waiter {
    LIST_ENTRY(waiter) link;
    td_job *job;
    const td_meeting_member *member;
    bool has_cards;
} waiter;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the list and its waiters */
static LIST_HEAD(, waiter) waiters;

static bool are_together(const td_meeting_member *a, const td_meeting_member *b) {
    return a->tenant == b->tenant && strcmp(a->name, b->name) == 0;
}

static void swap_cards_locked(waiter *const *by_rank, int32_t size) {
    size_t bytes = by_rank[0]->member->card_bytes;
    for (int32_t to = 0; to < size; to++) {
        for (int32_t from = 0; from < size; from++)
            memcpy(by_rank[to]->member->received + ((size_t)from * bytes),
                   by_rank[from]->member->given + ((size_t)to * bytes), bytes);
        by_rank[to]->has_cards = true;
        LIST_REMOVE(by_rank[to], link);
        td_job_wake(by_rank[to]->job);
    }
}

static td_status check_agrees(const td_meeting_member *self, const td_meeting_member *other,
                              td_error *error) {
    if (other->size != self->size)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "rank %d gave the group's size as %d, not %d",
                       other->rank, other->size, self->size);
    if (other->card_bytes != self->card_bytes)
        return TD_FAIL(error, TD_FAILED_PRECONDITION, "rank %d runs another version", other->rank);
    if (other->rank == self->rank)
        return TD_FAIL(error, TD_ALREADY_EXISTS, "the group has a rank %d already", self->rank);
    return TD_OK;
}

static td_status arrive_locked(waiter *self) {
    waiter *by_rank[TD_MAX_REPLICAS] = {0};
    int32_t present = 1;
    waiter *other = NULL;
    LIST_FOREACH (other, &waiters, link) {
        if (!are_together(self->member, other->member))
            continue;
        TD_TRY(check_agrees(self->member, other->member, &self->job->error));
        by_rank[other->member->rank] = other;
        present++;
    }
    by_rank[self->member->rank] = self;
    LIST_INSERT_HEAD(&waiters, self, link);
    if (present == self->member->size)
        swap_cards_locked(by_rank, present);
    return TD_OK;
}

static void give_up_locked(waiter *self) {
    bool is_present[TD_MAX_REPLICAS] = {false};
    const waiter *each = NULL;
    LIST_FOREACH (each, &waiters, link)
        if (are_together(self->member, each->member))
            is_present[each->member->rank] = true;
    LIST_REMOVE(self, link);
    td_error_set(&self->job->error, "the group did not fill in time; missing:");
    for (int rank = 0; rank < self->member->size; rank++)
        if (!is_present[rank])
            td_error_append(&self->job->error, " rank %d", rank);
}

td_status td_meet(td_job *job, const td_meeting_member *member) {
    waiter self = {.job = job, .member = member};
    pthread_mutex_lock(&lock);
    td_status status = arrive_locked(&self);
    while (status == TD_OK && !self.has_cards) {
        status = job->stop;
        if (status != TD_OK) {
            give_up_locked(&self);
            break;
        }
        pthread_mutex_unlock(&lock);
        td_job_park(job);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
    return status;
}
