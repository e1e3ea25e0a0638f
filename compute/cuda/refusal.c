/* Puts a kernel's refusal into the words that the CPU's kernel would have used. */
#include "compute/cuda/stream.h"
#include "compute/ops/optimizers/optimizer.h"
#include "compute/ops/shape/index.h"

#include <inttypes.h>
#include <string.h>

/* CUDA blocks a thread that queues too far ahead, and ours serve other sessions too. */
#define MOST_QUEUED 512

static td_status describe(const td_refusal *refusal, td_error *error) {
    const td_node *node = refusal->node;
    double loss = 0;
    switch ((td_refusal_kind)refusal->kind) {
    case TD_NOT_REFUSED:
        return TD_OK;
    case TD_BAD_INDEX:
        return td_refuse_index(error, refusal->value, refusal->limit);
    case TD_BAD_LABEL:
        td_error_set(error, "label %" PRId64 " is out of range for %" PRId64 " classes",
                     refusal->value, refusal->limit);
        break;
    case TD_BAD_DIVISOR:
        td_error_set(error, "integer division by zero");
        break;
    case TD_BAD_QUOTIENT:
        td_error_set(error, "dividing the least %s by -1 overflows",
                     td_dtype_name((td_dtype)refusal->value));
        break;
    case TD_BAD_LOSS:
        memcpy(&loss, &refusal->value, sizeof loss);
        td_error_set(error, "the loss is not finite (%g), so the step was not taken", loss);
        break;
    case TD_BAD_GRADIENT:
        td_error_set(error, "the gradient of '%s' is not finite, so the step was not taken",
                     td_attr_strings(node->attrs, "names").items[refusal->value]);
        break;
    case TD_BAD_UPDATE:
        return td_refuse_update(error, node->attrs, (size_t)refusal->value, (int)refusal->limit);
    case TD_BAD_VARIABLE:
        return td_refuse_new_value(error, node->attrs, (size_t)refusal->value);
    }
    return TD_INVALID_ARGUMENT;
}

td_status td_cuda_verdict(td_job *job, td_error *error, const td_node **culprit) {
    td_cuda_stream *stream = td_cuda_stream_of(job);
    if (!stream->base.may_refuse && stream->queued < MOST_QUEUED)
        return TD_OK;
    TD_TRY(td_cuda_wait(job));
    td_refusal refusal = *stream->refusal;
    *stream->refusal = (td_refusal){0};
    stream->base.may_refuse = false;
    *culprit = refusal.node;
    return describe(&refusal, error);
}
