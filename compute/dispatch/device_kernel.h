/* Runs one kernel for a GPU target, on the job's stream. A device kernel is queued, and not
 * awaited. A CPU kernel is a fallback: its operands come to the host, and it runs there. */
#pragma once

#include "compute/core/kernel.h"
#include "compute/graph/graph.h"

/* Whether a device kernel reads the elements of that operand, on the device. */
bool td_device_reads(const td_node *node, size_t position);

/* Like td_kernel_run_allocating. A fallback's results stay on the host. */
TD_MUST_USE td_status td_device_run_allocating(const td_kernel *kernel, const td_call *sized,
                                               td_tensor **results);

/* Like td_kernel_run. The outputs are on the device, and a fallback's are uploaded into them. */
TD_MUST_USE td_status td_device_run(const td_kernel *kernel, td_call *call);
