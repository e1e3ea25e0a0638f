/* The collectives, on the job's group. */
#include "compute/collective/group.h"
#include "compute/core/kernel.h"

static td_status all_reduce(td_call *call) {
    td_group_reduction reduction = td_attr_is(call->attrs, "reduce", "sum")   ? TD_SUM
                                   : td_attr_is(call->attrs, "reduce", "min") ? TD_LEAST
                                                                              : TD_GREATEST;
    call->inputs_read = UINT64_MAX;
    return td_group_all_reduce(call->job, reduction, call->inputs, call->outputs,
                               call->input_count);
}

static td_status start_sum(td_call *call) {
    call->inputs_read = UINT64_MAX;
    return td_group_start_sum(call->job, (size_t)td_attr_int(call->attrs, "bucket"), call->inputs,
                              call->input_count);
}

static td_status await_sum(td_call *call) {
    return td_group_await_sum(call->job, (size_t)td_attr_int(call->attrs, "bucket"), call->outputs,
                              call->output_count);
}

static td_status all_gather(td_call *call) {
    call->inputs_read = UINT64_MAX;
    return td_group_all_gather(call->job, call->inputs[0], td_output(call, 0));
}

static td_status broadcast(td_call *call) {
    call->inputs_read = UINT64_MAX;
    return td_group_broadcast(call->job, (int)td_attr_int(call->attrs, "root"), call->inputs[0],
                              td_output(call, 0));
}

static const td_kernel kernels[] = {
    {"AllReduceMany",
     TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64) | TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64),
     all_reduce},
    {"StartSum", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64), start_sum},
    {"AwaitSum", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64), await_sum},
    {"AllGather", TD_ALL_DTYPES, all_gather},
    {"Broadcast", TD_ALL_DTYPES, broadcast},
};
TD_REGISTER_KERNELS(kernels);
