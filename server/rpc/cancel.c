/* Each queue has one timer, which is set for the earliest deadline among the requests that have
 * started. An ordered request behind the first could not be answered any sooner for being late, so
 * it needs no timer, and is checked when it starts. */
#include "server/rpc/cancel.h"

#define NS_PER_MS 1000000

TD_COLD static void stop(td_request *request, td_status reason) {
    if (request->stage == TD_RUNNING) {
        td_job_stop(&request->job, reason);
        return;
    }
    if (request->status != TD_OK)
        return;
    request->status = TD_FAIL(request->error, reason, "the request %s before it began",
                              reason == TD_CANCELLED ? "was cancelled" : "passed its deadline");
    td_message_free_blocks(&request->message);
    request->queue->owner->mark_dirty(request->queue);
    /* In the other stages, the scheduler finds the status when it next comes to the request. */
    if (request->stage == TD_AWAITS_SESSION) {
        struct td_request_list *waiters = td_waiters_of(request);
        TAILQ_REMOVE(waiters, request, in_waiters);
        td_queue_finish(request);
    }
}

typedef bool request_test(const td_request *request, int64_t operand);

/* Stops the requests that pass the test, or with NULL all. */
static void stop_where(td_queue *queue, request_test *test, int64_t operand, td_status reason) {
    struct td_request_list *lists[] = {&queue->ordered, &queue->overlapping};
    for (size_t i = 0; i < TD_COUNT_OF(lists); i++)
        for (td_request *request = TAILQ_FIRST(lists[i]), *next = NULL; request; request = next) {
            next = TAILQ_NEXT(request, in_queue); /* Stopping the request may free it. */
            if (!test || test(request, operand))
                stop(request, reason);
        }
}

static bool has_id(const td_request *request, int64_t id) {
    return !request->caller.is_notification && request->caller.id == id;
}

static bool is_late(const td_request *request, int64_t now) {
    return request->deadline != 0 && request->deadline <= (uint64_t)now;
}

void td_queue_cancel(td_queue *queue, int64_t id) {
    stop_where(queue, has_id, id, TD_CANCELLED);
}

void td_queue_cancel_all(td_queue *queue) {
    stop_where(queue, NULL, 0, TD_CANCELLED);
}

static void on_deadline(uv_timer_t *timer);

/* Brings the timer forward to the request's deadline, if it has one that is still to come. */
static void watch_deadline(const td_request *request, uint64_t now) {
    td_queue *queue = request->queue;
    if (request->deadline <= now ||
        (queue->next_deadline && queue->next_deadline <= request->deadline))
        return;
    queue->next_deadline = request->deadline;
    uint64_t delay_ms = ((request->deadline - now) / NS_PER_MS) + 1;
    uv_timer_start(&queue->deadline_timer, on_deadline, delay_ms, 0);
}

static void on_deadline(uv_timer_t *timer) {
    td_queue *queue = TD_OWNER(timer, td_queue, deadline_timer);
    uint64_t now = uv_hrtime();
    queue->next_deadline = 0;
    stop_where(queue, is_late, (int64_t)now, TD_DEADLINE_EXCEEDED);
    const td_request *request = TAILQ_FIRST(&queue->ordered);
    if (request)
        watch_deadline(request, now);
    TAILQ_FOREACH (request, &queue->overlapping, in_queue)
        watch_deadline(request, now);
}

void td_request_enforce_deadline(td_request *request) {
    uint64_t now = uv_hrtime();
    if (is_late(request, (int64_t)now))
        stop(request, TD_DEADLINE_EXCEEDED);
    else
        watch_deadline(request, now);
}
