#include "compute/cuda/kernels/operand_range.h"

#include "compute/graph/graph.h"

/* ElementIds and TupleIds give ids within their `shape`, even from indices that are bad. */
td_integer_range td_range_from_producer(const td_call *call, size_t input) {
    if (!call->node)
        return (td_integer_range){0};
    const td_value *value = call->node->inputs[input];
    while (value->producer && (value->producer->op->flags & TD_OP_VIEW))
        value = value->producer->inputs[0];
    const td_node *producer = td_produced_by(value, "ElementIds");
    if (!producer)
        producer = td_produced_by(value, "TupleIds");
    if (!producer)
        return (td_integer_range){0};
    td_ints sizes = td_attr_ints(producer->attrs, "shape");
    int64_t count = 1;
    for (size_t axis = 0; axis < sizes.count; axis++)
        count *= sizes.items[axis];
    return (td_integer_range){.is_known = true, .least = 0, .most = count - 1};
}

td_integer_range td_range_of_input(td_call *call, size_t input, td_integer_range from_producer) {
    const td_storage *storage = td_input(call, input)->storage;
    if (storage && storage->on_device && storage->on_device->range.is_known)
        return storage->on_device->range;
    return from_producer;
}
