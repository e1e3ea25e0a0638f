/* The layers of hybrid decoders that ONNX Runtime had before the standard did. They expand into the
 * standard's ops of the same names. */
#include "compute/ops/contrib/contrib.h"

#define CONV_EXTENSIONS                                                                            \
    "channels_last|input_channel_offset|input_channels|state_length|state_update_capacity|"        \
    "state_window"

enum { OUTPUT, PRESENT_STATE };

static td_status check_conv(const td_node *node, td_error *error) {
    if (td_attr_int(node->attrs, "ndim") != 1)
        return TD_FAIL(error, TD_UNSUPPORTED, "only an ndim of 1 is supported");
    if (td_attr_int(node->attrs, "state_channels_last") > 0)
        return TD_FAIL(error, TD_UNSUPPORTED, "the attribute state_channels_last is not supported");
    return td_refuse_lacking(node, error);
}

static void expand_conv(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_attr *attrs =
        td_attrs_without(builder, node, "ndim|state_channels_last|" CONV_EXTENSIONS);
    td_emit_many(builder, "CausalConvWithState", attrs, node->inputs, node->input_count, outputs,
                 PRESENT_STATE + 1);
}

static void expand_linear_attention(td_builder *builder, const td_node *node, td_value **outputs) {
    td_emit_many(builder, "LinearAttention", td_attrs_without(builder, node, "state_window"),
                 node->inputs, node->input_count, outputs, PRESENT_STATE + 1);
}

#define FLOATS(name, flags)                                                                        \
    { name, TD_FLOATS, TD_SAME_DTYPE | (flags) }

static const td_op ops[] = {
    {"com.microsoft.CausalConvWithState",
     .inputs = {{"input", TD_FLOATS},
                FLOATS("weight", 0),
                FLOATS("bias", TD_OPTIONAL),
                FLOATS("past_state", TD_OPTIONAL)},
     .outputs = {{"output"}, {"present_state"}, {"state_update", 0, TD_OPTIONAL}},
     .attrs = {{TD_STRING("activation", "none"), .choices = "none|silu|swish"},
               {TD_INT("dilation", 1), .range = TD_POSITIVE},
               {TD_INT("ndim", 1)},
               {TD_INT("state_channels_last", -1)},
               {TD_INT("channels_last", 0)},
               {TD_INT("input_channel_offset", 0)},
               {TD_INT("input_channels", 0)},
               {TD_INT("state_length", 0)},
               {TD_INT("state_update_capacity", 0)},
               {TD_INT("state_window", 0)}},
     .check = check_conv, .expand = expand_conv, .details = CONV_EXTENSIONS},
    {"com.microsoft.LinearAttention",
     .inputs = {{"query", TD_FLOATS},
                FLOATS("key", 0),
                FLOATS("value", 0),
                FLOATS("past_state", TD_OPTIONAL),
                FLOATS("decay", TD_OPTIONAL),
                FLOATS("beta", TD_OPTIONAL)},
     .outputs = {{"output"}, {"present_state"}},
     .attrs = {{TD_REQUIRED_ATTR("q_num_heads", TD_ATTR_INT), TD_POSITIVE},
               {TD_REQUIRED_ATTR("kv_num_heads", TD_ATTR_INT), TD_POSITIVE},
               {TD_STRING("update_rule", "gated_delta"),
                .choices = "linear|gated|delta|gated_delta"},
               {TD_FLOAT("scale", 0)},
               {TD_INT("chunk_size", 64)},
               {TD_INT("state_window", 0)}},
     .expand = expand_linear_attention, TD_LACKS("state_window")},
};
TD_REGISTER_OPS(ops);
