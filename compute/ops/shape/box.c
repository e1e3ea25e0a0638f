#include "compute/ops/shape/box.h"

#include "compute/ops/shape/strided.h"

bool td_box_of(const td_node *node, td_box *box) {
    bool reads = td_node_is(node, "StridedRead");
    const td_shape *part = reads ? &node->outputs[0]->shape : &node->inputs[0]->shape;
    box->whole = reads ? node->inputs[0]->shape : node->outputs[0]->shape;
    if (part->rank != box->whole.rank || td_shape_count(part) == 0)
        return false;
    td_walk whole = td_walk_whole(&box->whole);
    td_ints strides = td_attr_ints(node->attrs, "strides");
    int64_t offset = td_attr_int(node->attrs, "offset");
    for (int axis = 0; axis < part->rank; axis++) {
        int64_t unit = whole.strides[axis],
                stride = part->sizes[axis] > 1 ? strides.items[axis] : unit;
        box->starts[axis] = offset / unit % box->whole.sizes[axis];
        box->steps[axis] = stride / unit;
        int64_t last = box->starts[axis] + ((part->sizes[axis] - 1) * box->steps[axis]);
        if (stride % unit != 0 || last < 0 || last >= box->whole.sizes[axis])
            return false;
    }
    return true;
}
