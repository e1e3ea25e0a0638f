/* A group's tensord-gloo process, seen from the server. Gloo aborts on bad input and cannot be
 * cancelled, so it runs in a process of its own, which the server can lose or kill. The group owns
 * it, and one job at a time uses it. */
#pragma once

#include "compute/collective/gloo/commands.h"
#include "compute/runtime/job.h"

typedef struct td_gloo_process td_gloo_process;

/* `shared_file` is the descriptor of the shared memory. */
TD_MUST_USE td_status td_gloo_start(td_job *job, int shared_file, td_gloo_process **gloo);

/* Kills the process. Any thread. */
void td_gloo_destroy(td_gloo_process *gloo);

/* Queues a packet, and gives the ticket by which to await its reply. */
uint64_t td_gloo_send(td_gloo_process *gloo, const void *packet, size_t size);

/* Waits until that packet is answered, parked unless that is soon, and gives the latest reply. The
 * timeout applies to each packet in turn, and a job that is stopped waits only a little longer.
 * After a failure the process takes no more packets. */
TD_MUST_USE td_status td_gloo_await(td_job *job, td_gloo_process *gloo, uint64_t ticket,
                                    int64_t timeout_ms, td_gloo_reply *reply);

/* Whether the process has itself reported a failure. If so, do not kill it: it stays connected for
 * as long as the other members need to find out which one was lost. */
bool td_gloo_has_reported(const td_gloo_process *gloo);
