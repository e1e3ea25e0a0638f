/* How a kernel reports a bad operand, such as an index that is out of range.
 *
 * It may not trap, which would end every session on the GPU. It skips the element, and fills in its
 * stream's td_operand_error unless an earlier kernel has. The work behind it still runs, on
 * meaningless values. So the engine takes the error before it commits or replies, and before the
 * host computes on a result.
 *
 * That costs a wait for the stream, which is skipped unless a kernel that can report has been
 * queued since the last time. These functions are called on the stream's job. */
#pragma once

#include "compute/core/call.h"
#include "compute/cuda/stream.h"

/* Where the call's kernel reports. If the host knows that its operands are valid, nobody need wait
 * for it; see kernels/operand_range.h. */
td_error_sink td_error_sink_unless(const td_call *call, bool is_known_valid);

static inline td_error_sink td_error_sink_for(const td_call *call) {
    return td_error_sink_unless(call, false);
}

/* See td_device_module. The message is the one that the CPU's kernel would have given. */
td_status td_cuda_take_operand_error(td_job *job, td_error *error, const td_node **culprit);
