/* Decides when, and on which thread, each request runs; scheduler.c explains how. It takes over the
 * requests that a connection has read, and answers them through their queue. Loop thread only. */
#pragma once

#include "server/rpc/queue.h"

/* Takes over a request whose message is whole. A failure means that the connection cannot go on. */
TD_MUST_USE td_status td_scheduler_add(td_request *request, td_error *error);

/* Runs the queue's ordered requests, until one has to wait or the client is backed up. */
void td_scheduler_advance(td_queue *queue);

/* Call it each time before the loop sleeps. It renews the time for inline jobs. */
void td_scheduler_end_iteration(td_scheduler *scheduler);

/* Once every request has been destroyed. */
void td_scheduler_clear(td_scheduler *scheduler);
