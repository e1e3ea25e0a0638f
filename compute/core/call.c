#include "compute/core/call.h"

#include <string.h>

int td_slot_count(const td_slot *slots) {
    int count = 0;
    while (count < TD_MAX_SLOTS && slots[count].name)
        count++;
    return count;
}

int td_variadic_slot(const td_slot *slots) {
    for (int slot = 0; slot < TD_MAX_SLOTS && slots[slot].name; slot++)
        if (slots[slot].flags & TD_VARIADIC)
            return slot;
    return -1;
}

/* Slots before the variadic one are counted from the first operand, and those after it from the
 * last. The variadic slot has whatever lies between. */
int td_slot_of(const td_slot *slots, size_t count, size_t position) {
    int slot = 0;
    while ((size_t)slot < position && !(slots[slot].flags & TD_VARIADIC))
        slot++;
    if (!(slots[slot].flags & TD_VARIADIC))
        return slot;
    int from_the_end = td_slot_count(slots) - (int)TD_MIN(count - position, TD_MAX_SLOTS);
    return TD_MAX(slot, from_the_end);
}

td_span td_slot_span(const td_slot *slots, size_t count, int slot) {
    int variadic = 0;
    while (variadic <= slot && !(slots[variadic].flags & TD_VARIADIC))
        variadic++;
    if (variadic > slot)
        return (td_span){(size_t)slot, 1};
    size_t many = count + 1 - (size_t)td_slot_count(slots);
    return slot == variadic ? (td_span){(size_t)slot, many} : (td_span){(size_t)slot + many - 1, 1};
}

int td_slot_find(const td_slot *slots, const char *name) {
    for (int slot = 0; slot < TD_MAX_SLOTS && slots[slot].name; slot++)
        if (strcmp(slots[slot].name, name) == 0)
            return slot;
    return -1;
}

void td_set_output(td_call *call, size_t position, td_dtype dtype, const td_shape *shape) {
    td_tensor *output = td_output(call, position);
    if (!output)
        return;
    output->dtype = dtype;
    output->shape = *shape;
}

void td_give_output(td_call *call, size_t position, td_tensor *tensor) {
    if (position >= call->output_count) {
        td_tensor_release(tensor);
        return;
    }
    td_tensor_release(call->outputs[position]);
    call->outputs[position] = tensor;
}

static td_status require_building(td_call *call) {
    if (call->building)
        return TD_OK;
    return TD_FAIL(
        call->error, TD_FAILED_PRECONDITION,
        "the number of levels is for build time only: in a run, kernels set the offsets");
}

td_status td_get_levels(td_call *call, size_t input, int *levels) {
    TD_TRY(require_building(call));
    *levels = td_input(call, input)->levels;
    return TD_OK;
}

td_status td_set_levels(td_call *call, size_t output, int levels) {
    TD_TRY(require_building(call));
    td_tensor *tensor = td_output(call, output);
    if (tensor) {
        tensor->kind = levels ? TD_RAGGED : TD_DENSE;
        tensor->levels = levels;
    }
    return TD_OK;
}

td_status td_shape_like_input(td_call *call) {
    const td_tensor *input = td_input(call, 0);
    td_set_output(call, 0, input->dtype, &input->shape);
    return TD_OK;
}
