/* Stops requests that are cancelled, or pass their deadline. A stopped request is still answered,
 * once, and in its place among the replies. Loop thread only. */
#pragma once

#include "server/rpc/queue.h"

/* Cancels the requests that have this id. */
void td_queue_cancel(td_queue *queue, int64_t id);

void td_queue_cancel_all(td_queue *queue);

/* For a request with a deadline that is about to start. If it is late already, this sets its
 * status. Otherwise it will be stopped when the time comes. */
void td_request_enforce_deadline(td_request *request);
