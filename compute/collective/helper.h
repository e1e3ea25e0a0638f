/* A group's tensord-gloo process, seen from the server. Gloo aborts on bad input and cannot be
 * cancelled, so it lives where both only cost a process. One job at a time. */
#pragma once

#include "compute/collective/orders.h"
#include "compute/runtime/job.h"

typedef struct td_helper td_helper;

/* `window` is the file that it maps. */
TD_MUST_USE td_status td_helper_start(td_job *job, int window, td_helper **helper);

/* Kills the process. Any thread. */
void td_helper_destroy(td_helper *helper);

/* Queues a packet, and gives the ticket by which to await its answer. */
uint64_t td_helper_send(td_helper *helper, const void *packet, size_t size);

/* Waits until that packet is answered, parked unless that is soon, and gives the latest answer. The
 * timeout applies to each packet in turn, and a job that is stopped waits only a little longer.
 * After a failure the helper takes no more packets. */
TD_MUST_USE td_status td_helper_await(td_job *job, td_helper *helper, uint64_t ticket,
                                      int64_t timeout_ms, td_answer *answer);

/* Whether the process has said itself what went wrong; it then knows when to end. */
bool td_helper_has_reported(const td_helper *helper);
