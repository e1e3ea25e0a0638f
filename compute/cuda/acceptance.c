/* Tells from the range of an operand that came from the host that a kernel will refuse none of it.
 * The request then need not wait to hear so. When in doubt, the kernel's own check decides. */
#include "compute/cuda/stream.h"
#include "compute/graph/graph.h"

#include <string.h>

static bool indexes(td_integer_range range, int64_t size, bool from_end) {
    return range.least >= (from_end ? -size : 0) && range.most < size;
}

static bool gather_accepts(td_call *call, td_integer_range range) {
    const td_shape *shape = &td_input(call, 0)->shape;
    int64_t axis = td_attr_int(call->attrs, "axis");
    return indexes(range, shape->sizes[axis < 0 ? axis + shape->rank : axis], true);
}

static bool element_ids_accept(td_call *call, td_integer_range range) {
    return indexes(range,
                   td_attr_ints(call->attrs, "shape").items[td_attr_int(call->attrs, "axis")],
                   td_attr_int(call->attrs, "from_end"));
}

static bool tuple_ids_accept(td_call *call, td_integer_range range) {
    td_ints sizes = td_attr_ints(call->attrs, "shape");
    for (size_t axis = (size_t)td_attr_int(call->attrs, "batch_dims"); axis < sizes.count; axis++)
        if (!indexes(range, sizes.items[axis], true))
            return false;
    return true;
}

static bool labels_accept(td_call *call, td_integer_range range) {
    return indexes(range, td_attr_int(call->attrs, "classes"), false);
}

/* Dividing by -1 can overflow. */
static bool division_accepts(td_call *call, td_integer_range range) {
    (void)call;
    return range.least > 0 || range.most < -1;
}

static bool power_accepts(td_call *call, td_integer_range range) {
    (void)call;
    return range.least >= 0;
}

static const struct {
    const char *op;
    size_t checked; /* the input */
    bool (*accepts)(td_call *call, td_integer_range range);
} rules[] = {
    {"Gather", 1, gather_accepts},     {"ElementIds", 0, element_ids_accept},
    {"TupleIds", 0, tuple_ids_accept}, {"CheckLabels", 0, labels_accept},
    {"Div", 1, division_accepts},      {"Mod", 1, division_accepts},
    {"Pow", 1, power_accepts},
};

/* Ids lie within their `shape`, whatever the indices that they were made from. */
static td_integer_range range_of_ids(const td_value *value) {
    while (value->producer && (value->producer->op->flags & TD_OP_VIEW))
        value = value->producer->inputs[0];
    const td_node *maker = td_produced_by(value, "ElementIds");
    if (!maker && !(maker = td_produced_by(value, "TupleIds")))
        return (td_integer_range){0};
    td_ints sizes = td_attr_ints(maker->attrs, "shape");
    int64_t count = 1;
    for (size_t axis = 0; axis < sizes.count; axis++)
        count *= sizes.items[axis];
    return (td_integer_range){true, 0, count - 1};
}

static td_integer_range range_of(td_call *call, size_t input) {
    const td_storage *storage = td_input(call, input)->storage;
    if (storage && storage->on_device && storage->on_device->range.is_known)
        return storage->on_device->range;
    return range_of_ids(call->node->inputs[input]);
}

bool td_cuda_will_accept(td_call *call) {
    for (size_t i = 0; i < TD_COUNT_OF(rules); i++)
        if (strcmp(rules[i].op, call->op->name) == 0) {
            td_integer_range range = range_of(call, rules[i].checked);
            return range.is_known && rules[i].accepts(call, range);
        }
    return false;
}
