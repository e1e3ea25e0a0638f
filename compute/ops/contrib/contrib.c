#include "compute/ops/contrib/contrib.h"

#include "compute/core/schema.h"
#include "compute/ops/shape/in_range.h"
#include "compute/ops/vision/window.h"

#include <string.h>

static bool is_set(const td_attr *attr) {
    return attr->type == TD_ATTR_STRING ? strcmp(attr->string, "NONE") != 0 : attr->integer != 0;
}

td_status td_refuse_lacking(const td_node *node, td_error *error) {
    const char *lacking = node->op->details;
    for (size_t i = 0; i < node->input_count; i++) {
        const char *name = td_input_slot(node, i)->name;
        if (node->inputs[i] && td_is_one_of(name, lacking))
            return TD_FAIL(error, TD_UNSUPPORTED, "the input %s is not supported", name);
    }
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (td_is_one_of(attr->name, lacking) && is_set(attr))
            return TD_FAIL(error, TD_UNSUPPORTED, "the attribute %s is not supported", attr->name);
    return TD_OK;
}

void td_require_together(td_builder *builder, const td_node *node, int first, int second) {
    TD_REQUIRE(builder, !node->inputs[first] == !node->inputs[second],
               "%s and %s must be given together", node->op->inputs[first].name,
               node->op->inputs[second].name);
}

const td_attr *td_attrs_without(td_builder *builder, const td_node *node, const char *names) {
    td_attr *kept = td_build_alloc(builder, TD_MAX_ATTRS + 1, sizeof *kept), *next = kept;
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (!td_is_one_of(attr->name, names))
            *next++ = *attr;
    return kept;
}

int64_t td_last_size(td_builder *builder, const td_value *x) {
    TD_REQUIRE(builder, x->shape.rank > 0, "a scalar has no last axis");
    return x->shape.sizes[x->shape.rank - 1];
}

td_value *td_first_elements(td_builder *builder, td_value *x, td_shape shape) {
    if (td_shape_equal(&x->shape, &shape))
        return x;
    td_value *list = td_reshape(builder, x, TD_SHAPE(td_shape_count(&x->shape)));
    return td_reshape(builder, td_slice(builder, list, 0, 0, td_shape_count(&shape)), shape);
}

td_value *td_add_bias(td_builder *builder, td_value *x, const td_node *node, int position) {
    if (!node->inputs[position])
        return x;
    td_require_shape(builder, node, position, TD_SHAPE(td_last_size(builder, x)));
    return TD_OP(builder, "Add", x, td_cast(builder, node->inputs[position], x->dtype));
}

td_value *td_from_node_layout(td_builder *builder, const td_node *node, td_value *x) {
    TD_REQUIRE(builder, x->shape.rank >= 3, "an image has rank %d and needs rank 3 or more",
               x->shape.rank);
    return td_attr_int(node->attrs, "channels_last") ? td_channels_first(builder, x) : x;
}

td_value *td_to_node_layout(td_builder *builder, const td_node *node, td_value *x) {
    return td_attr_int(node->attrs, "channels_last") ? td_channels_last(builder, x) : x;
}

td_value *td_input_in_range(td_builder *builder, const td_node *node, int position, int64_t low,
                            int64_t high) {
    return td_in_range(builder, node->inputs[position], node->op->inputs[position].name, low, high);
}
