/* int4 and uint4 are only for storage, and the one kernel that reads or writes their elements is
 * that of CastNibbles. A cast to or from them becomes that op, which no pass takes for an
 * element-wise one. Any other op with TD_OP_UNPACKS runs on bytes, between two such casts. */
#include "compute/graph/builder/internal.h"

static bool casts_to_nibbles(const td_node *node) {
    return td_node_is(node, "Cast") &&
           td_dtype_in(td_dtype_from_onnx(td_attr_int(node->attrs, "to")), TD_NIBBLES);
}

bool td_node_must_unpack(const td_node *node, td_dtype first_input) {
    return td_dtype_in(first_input, TD_NIBBLES) || casts_to_nibbles(node);
}

/* The standard rounds a float that becomes a 4-bit integer, and truncates for any other. */
static td_value *cast(td_builder *builder, const td_node *node) {
    td_value *x = node->inputs[0];
    if (td_dtype_in(x->dtype, TD_FLOATS))
        x = TD_OP(builder, "Round", x);
    return TD_OP_WITH(builder, "CastNibbles",
                      TD_ATTRS(TD_INT("to", td_attr_int(node->attrs, "to"))), x);
}

td_value *td_emit_unpacked(td_builder *builder, const td_node *node) {
    if (td_node_is(node, "Cast"))
        return cast(builder, node);
    td_dtype packed = node->inputs[0]->dtype;
    td_value **inputs = td_build_alloc(builder, node->input_count, sizeof(td_value *));
    for (size_t i = 0; i < node->input_count; i++) {
        td_value *input = node->inputs[i];
        inputs[i] =
            input && input->dtype == packed ? td_cast(builder, input, td_unpacked(packed)) : input;
    }
    td_value *result = td_emit(builder, node->op->name, node->attrs, inputs, node->input_count);
    return td_cast(builder, result, packed);
}
