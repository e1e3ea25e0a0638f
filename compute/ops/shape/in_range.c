#include "compute/ops/shape/in_range.h"

#include "compute/ops/common/elementwise.h"

td_value *td_in_range(td_builder *builder, td_value *x, const char *name, int64_t low,
                      int64_t high) {
    const td_attr *attrs =
        TD_ATTRS(TD_STRING("name", name), TD_INT("low", low), TD_INT("high", high));
    return TD_OP_WITH(builder, "InRange", attrs, x);
}

static td_status in_range_shape(td_call *call) {
    td_set_output(call, 0, TD_INT64, &td_input(call, 0)->shape);
    return TD_OK;
}

/* A target without the kernel checks the elements as indices, which spares it a trip to the host.
 * Its message does not name them. */
static void expand_in_range(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    if (td_target_has_kernel(&builder->target, "InRange", x->dtype))
        return;
    const int64_t low = td_attr_int(node->attrs, "low");
    const int64_t size = TD_MAX(td_attr_int(node->attrs, "high") - low + 1, 0);
    td_value *list = td_reshape(builder, x, TD_SHAPE(td_shape_count(&x->shape)));
    td_value *ids = TD_OP_WITH(builder, "ElementIds",
                               TD_ATTRS(TD_INTS("shape", &size, 1), TD_INT("from_end", 0)),
                               td_plus(builder, td_cast(builder, list, TD_INT64), -(double)low));
    outputs[0] = td_reshape(builder, td_plus(builder, ids, (double)low), x->shape);
}

static const td_op ops[] = {
    {"InRange", .inputs = {{"x", TD_INDICES}}, .outputs = {{"y"}},
     .attrs = {{TD_REQUIRED_ATTR("name", TD_ATTR_STRING)},
               {TD_REQUIRED_ATTR("low", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("high", TD_ATTR_INT)}},
     .flags = TD_OP_INTERNAL, .shape = in_range_shape, .expand = expand_in_range},
};
TD_REGISTER_OPS(ops);
