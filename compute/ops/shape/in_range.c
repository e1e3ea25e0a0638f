#include "compute/ops/shape/in_range.h"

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

static const td_op ops[] = {
    {"InRange", .inputs = {{"x", TD_INDICES}}, .outputs = {{"y"}},
     .attrs = {{TD_REQUIRED_ATTR("name", TD_ATTR_STRING)},
               {TD_REQUIRED_ATTR("low", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("high", TD_ATTR_INT)}},
     .flags = TD_OP_INTERNAL, .shape = in_range_shape},
};
TD_REGISTER_OPS(ops);
