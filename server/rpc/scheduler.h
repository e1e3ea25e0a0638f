/* Decides when each request runs. Loop thread only.
 *
 * A connection's requests wait in its queue, and only the first of them asks for its session's
 * turn. So they run in the order sent, each in the session that those before it left the connection
 * in, and connections that share a session take turns at it. */
#pragma once

#include "server/rpc/request.h"

/* Refusals wait for their place among the replies, and this many for one connection at most. */
#define TD_MAX_REFUSALS ((size_t)1 << 18)

/* So many requests of a connection are not charged, so that a full session can still free memory.
 */
#define TD_FREE_REQUESTS 4

/* Requests linked by `next`. */
typedef struct {
    td_request *first, *last;
} td_request_list;

/* A connection's unanswered requests. Zeroed, and with its timer set up, it is empty. */
typedef struct {
    td_request_list in_order, overlapping;
    size_t length, refusals;
    uv_timer_t timer;
    uint64_t next_deadline; /* that the timer is set for, or 0 */
    bool chain_is_broken;
    td_error first_failure; /* of the broken chain */
} td_queue;

/* Takes over a request whose message is whole. A failure means that the connection cannot go on. */
TD_MUST_USE td_status td_queue_add(td_request *request, td_error *error);

/* Starts what can start. */
void td_queue_advance(struct td_connection *connection);

/* Stops the requests that have an id, or all. Each is still answered, once. */
void td_queue_cancel(struct td_connection *connection, int64_t id);
void td_queue_stop_all(struct td_connection *connection);

static inline bool td_queue_is_empty(const td_queue *queue) {
    return !queue->in_order.first && !queue->overlapping.first;
}
