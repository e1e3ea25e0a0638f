#include "compute/ops/common/kernel_query.h"

#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"

#include <assert.h>

/* Completes a call that has only its operands, and puts it to the kernels' `supports` hooks. */
static td_status ask_kernels(const td_target *target, td_call *call, const td_attr *attrs,
                             td_arena *scratch, bool *supported) {
    td_attr *checked = NULL;
    TD_TRY(td_attrs_check(call->op, attrs, scratch, &checked, call->error));
    call->attrs = checked;
    TD_TRY(td_call_size_outputs(call));
    *supported = td_target_supports(target, call);
    return TD_OK;
}

bool td_would_support(td_builder *builder, const char *op, const td_attr *attrs,
                      td_value *const *inputs, size_t input_count, size_t output_count) {
    const td_op *definition = td_op_find(op);
    td_span key = td_slot_span(definition->inputs, input_count, definition->dtype_slot);
    const td_kernel *kernel = td_target_own_kernel(&builder->target, op, inputs[key.first]->dtype);
    if (!kernel || !kernel->supports)
        return kernel != NULL;

    td_value blank = {0}, *outputs[TD_MAX_SLOTS];
    assert(output_count <= TD_COUNT_OF(outputs));
    for (size_t i = 0; i < output_count; i++)
        outputs[i] = &blank;
    td_node node = {.op = definition,
                    .inputs = (td_value **)inputs,
                    .outputs = outputs,
                    .input_count = input_count,
                    .output_count = output_count};
    /* This may fail by jumping, so it comes before there is memory to free. */
    td_call call = td_node_call(builder, &node);
    td_arena scratch = {.account = builder->job->account};
    bool supported = false;
    td_status status = ask_kernels(&builder->target, &call, attrs, &scratch, &supported);
    td_arena_clear(&scratch);
    td_build_check(builder, status);
    return supported;
}
