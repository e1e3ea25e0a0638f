#include "compute/core/random_key.h"

#include "compute/core/kernel.h"

static td_status run_random_key(td_call *call) {
    td_derive_key(td_input(call, 0)->data, (uint64_t)td_attr_int(call->attrs, "index"),
                  td_output(call, 0)->data);
    return TD_OK;
}

static const td_kernel kernels[] = {{"RandomKey", TD_ONLY(TD_INT64), run_random_key}};
TD_REGISTER_KERNELS(kernels);
