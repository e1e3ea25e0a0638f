#include "compute/cuda/operand_error.h"

#include "compute/cuda/transfer.h"
#include "compute/ops/optimizers/optimizer.h"
#include "compute/ops/shape/index.h"

#include <inttypes.h>
#include <string.h>

/* CUDA blocks a thread that queues too far ahead of the GPU, and our workers serve other sessions
 * too. So a stream with this many calls outstanding is waited for even without checks. */
#define MOST_QUEUED 512

/* A recording is replayed on other operands, so what the host knows of these does not count. */
td_error_sink td_error_sink_unless(const td_call *call, bool is_known_valid) {
    td_cuda_stream *stream = td_cuda_stream_of(call->job);
    bool is_recording = stream->current == stream->captures;
    if (!is_known_valid || is_recording)
        stream->has_checks = true;
    return (td_error_sink){stream->operand_error, call->node};
}

static td_status describe(const td_operand_error *found, td_error *error) {
    const td_node *node = found->node;
    double loss = 0;
    switch ((td_operand_error_kind)found->kind) {
    case TD_OPERANDS_VALID:
        return TD_OK;
    case TD_BAD_INDEX:
        return td_refuse_index(error, found->value, found->limit);
    case TD_BAD_LABEL:
        td_error_set(error, "label %" PRId64 " is out of range for %" PRId64 " classes",
                     found->value, found->limit);
        break;
    case TD_BAD_DIVISOR:
        td_error_set(error, "integer division by zero");
        break;
    case TD_BAD_QUOTIENT:
        td_error_set(error, "dividing the least %s by -1 overflows",
                     td_dtype_name((td_dtype)found->value));
        break;
    case TD_BAD_LOSS:
        memcpy(&loss, &found->value, sizeof loss);
        td_error_set(error, "the loss is not finite (%g), so the step was not taken", loss);
        break;
    case TD_BAD_GRADIENT:
        td_error_set(error, "the gradient of '%s' is not finite, so the step was not taken",
                     td_attr_strings(node->attrs, "names").items[found->value]);
        break;
    case TD_BAD_UPDATE:
        return td_refuse_update(error, node->attrs, (size_t)found->value, (int)found->limit);
    case TD_BAD_VARIABLE:
        return td_refuse_new_value(error, node->attrs, (size_t)found->value);
    }
    return TD_INVALID_ARGUMENT;
}

td_status td_cuda_take_operand_error(td_job *job, td_error *error, const td_node **culprit) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    if (!stream->has_checks && stream->queued < MOST_QUEUED)
        return TD_OK;
    TD_TRY(td_cuda_wait(job));
    td_operand_error found = *stream->operand_error;
    *stream->operand_error = (td_operand_error){0};
    stream->has_checks = false;
    *culprit = found.node;
    return describe(&found, error);
}
