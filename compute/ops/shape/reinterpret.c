/* Ops that pass a value on as another type. */
#include "compute/core/call.h"
#include "compute/ops/common/expansion.h"

static td_status bit_cast_shape(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    int64_t number = td_attr_int(call->attrs, "to");
    td_dtype dtype = td_dtype_from_onnx(number);
    if (dtype == TD_NO_DTYPE)
        return TD_FAIL(call->error, TD_UNSUPPORTED,
                       "to is %" PRId64 ", which is not the ONNX number of a supported dtype",
                       number);
    if (td_dtype_bits(dtype) != td_dtype_bits(x->dtype))
        return TD_FAIL(call->error, TD_INVALID_TYPE, "%s and %s differ in width",
                       td_dtype_name(x->dtype), td_dtype_name(dtype));
    td_set_output(call, 0, dtype, &x->shape);
    return TD_OK;
}

/* There is no optional type here: an optional value is an input that a node may leave out. */
static void expand_has_element(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = td_scalar(builder, TD_BOOL, node->inputs[0] != NULL);
}

static void expand_get_element(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = TD_OP(builder, "Identity", node->inputs[0]);
}

static const td_op ops[] = {
    {"BitCast", .inputs = {{"input", TD_STORED_DTYPES, TD_NO_GRADIENT}}, .outputs = {{"output"}},
     .attrs = {{TD_REQUIRED_ATTR("to", TD_ATTR_INT)}}, .shape = bit_cast_shape},
    {"OptionalHasElement",
     .inputs = {{"input", TD_STORED_DTYPES, TD_OPTIONAL | TD_SHAPE_ONLY, TD_ANY_KIND}},
     .outputs = {{"output"}}, .flags = TD_OP_FORWARDS, .expand = expand_has_element},
    {"OptionalGetElement", .inputs = {{"input", TD_STORED_DTYPES, .kinds = TD_ANY_KIND}},
     .outputs = {{"output"}}, .flags = TD_OP_FORWARDS, .expand = expand_get_element},
};
TD_REGISTER_OPS(ops);
