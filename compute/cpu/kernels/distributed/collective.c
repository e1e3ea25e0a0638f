/* The collectives. These kernels only hand their tensors to the job's group and never read the
 * elements, so a GPU's collective kernels call them too. */
#include "compute/collective/group.h"
#include "compute/core/kernel.h"

static td_status prepare_all_reduce(td_call *call, void *memory) {
    td_group_reduction *reduction = memory;
    if (td_attr_is(call->attrs, "reduce", "sum"))
        *reduction = TD_SUM;
    else if (td_attr_is(call->attrs, "reduce", "min"))
        *reduction = TD_LEAST;
    else
        *reduction = TD_GREATEST;
    return TD_OK;
}

static td_status all_reduce(td_call *call) {
    const td_group_reduction *reduction = call->state;
    return td_group_all_reduce(call->job, *reduction, td_all_inputs(call), call->outputs,
                               call->input_count);
}

static td_status prepare_bucket(td_call *call, void *memory) {
    size_t *bucket = memory;
    *bucket = (size_t)td_attr_int(call->attrs, "bucket");
    return TD_OK;
}

static td_status start_sum(td_call *call) {
    const size_t *bucket = call->state;
    return td_group_start_sum(call->job, *bucket, td_all_inputs(call), call->input_count);
}

static td_status await_sum(td_call *call) {
    const size_t *bucket = call->state;
    return td_group_await_sum(call->job, *bucket, call->outputs, call->output_count);
}

static td_status all_gather(td_call *call) {
    return td_group_all_gather(call->job, td_all_inputs(call)[0], td_output(call, 0));
}

static td_status prepare_broadcast(td_call *call, void *memory) {
    int *root = memory;
    *root = (int)td_attr_int(call->attrs, "root");
    return TD_OK;
}

static td_status broadcast(td_call *call) {
    const int *root = call->state;
    return td_group_broadcast(call->job, *root, td_all_inputs(call)[0], td_output(call, 0));
}

static const td_kernel kernels[] = {
    {"AllReduceMany",
     TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64) | TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64), all_reduce,
     TD_PREPARE(prepare_all_reduce, td_group_reduction)},
    {"StartSum", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64), start_sum,
     TD_PREPARE(prepare_bucket, size_t)},
    {"AwaitSum", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64), await_sum,
     TD_PREPARE(prepare_bucket, size_t)},
    {"AllGather", TD_ALL_DTYPES, all_gather},
    {"Broadcast", TD_ALL_DTYPES, broadcast, TD_PREPARE(prepare_broadcast, int)},
};
TD_REGISTER_KERNELS(kernels);
