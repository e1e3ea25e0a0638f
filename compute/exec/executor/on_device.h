/* What running does differently when the job has a stream.
 *
 * A schedule's arena is then on the device. Its steps are queued, not awaited, and an op that has
 * no kernel there falls back: its operands go to the host, and its results come back. */
#pragma once

#include "compute/core/device.h"
#include "compute/exec/executor/execute.h"

/* Whether a device kernel reads the elements of that input, on the device. */
bool td_device_reads(const td_node *node, size_t position);

/* Stores references to a node's operands in `moved`, on the device where it will want them. */
TD_MUST_USE td_status td_device_take_operands(td_job *job, const td_node *node,
                                              td_tensor *const *operands, td_tensor **moved);
/* Like td_kernel_run_allocating and td_kernel_run, for a kernel of either back end. */
TD_MUST_USE td_status td_device_run_allocating(const td_kernel *kernel, const td_call *sized,
                                               td_tensor **results);
TD_MUST_USE td_status td_device_run(const td_kernel *kernel, td_call *call);

/* Their part of td_execution_begin, td_execution_compute and td_execution_end. */
TD_MUST_USE td_status td_device_begin(td_execution *run, td_tensor *const *inputs);
TD_MUST_USE td_status td_device_compute(td_execution *run);
void td_device_end(td_execution *run);

/* Fails, blaming its node, if a kernel has refused an operand. It waits only if one may have. */
TD_MUST_USE td_status td_device_verdict(td_job *job);
/* The same for a model's run, whose results and new values, one for each output and update, it
 * first exchanges for ones that can outlive it. Small ones come to the host, all in one wait. */
TD_MUST_USE td_status td_device_deliver(td_execution *run, td_tensor **results,
                                        td_tensor **updated);
