/* The layers of hybrid decoders that ONNX Runtime had before the standard did. They expand into the
 * standard's ops of the same names. */
#include "compute/ops/contrib/heads.h"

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

/* Repeats each head of a [batch, tokens, hidden], if it has fewer than `wanted` of that width. */
static td_value *with_heads(td_builder *builder, td_value *x, int64_t width, int64_t wanted) {
    const int64_t *sizes = x->shape.sizes, heads = sizes[2] / width;
    if (heads >= wanted)
        return x;
    TD_REQUIRE_SIZES(builder, heads > 0 && sizes[2] % width == 0 && wanted % heads == 0,
                     TD_SIZES(sizes[2], width),
                     "a hidden size of %" PRId64 ", in heads of %" PRId64 ", cannot serve %" PRId64
                     " value heads evenly",
                     sizes[2], width, wanted);
    const td_shape shape =
        td_checked_shape(builder, TD_SHAPE(sizes[0], sizes[1], heads, wanted / heads, width));
    x = td_reshape(builder, x, TD_SHAPE(sizes[0], sizes[1], heads, 1, width));
    return td_reshape(builder, td_broadcast_to(builder, x, shape),
                      TD_SHAPE(sizes[0], sizes[1], wanted * width));
}

/* Here kv_num_heads counts the heads of the values. The queries and the keys may have fewer. */
static void expand_linear_attention(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { QUERY, KEY };
    const int64_t query_heads = td_attr_int(node->attrs, "q_num_heads");
    const int64_t value_heads = td_attr_int(node->attrs, "kv_num_heads");
    td_value *inputs[TD_MAX_SLOTS] = {0};
    for (size_t i = 0; i < node->input_count; i++)
        inputs[i] = node->inputs[i];
    const int64_t width =
        td_head_width(builder, td_last_size(builder, node->inputs[QUERY]), query_heads);
    for (int i = QUERY; i <= KEY; i++) {
        td_require_rank(builder, node, i, 3);
        inputs[i] = with_heads(builder, node->inputs[i], width, value_heads);
    }
    const td_attr *attrs =
        TD_ATTRS(TD_INT("q_num_heads", TD_MAX(query_heads, value_heads)),
                 TD_INT("kv_num_heads", value_heads),
                 TD_STRING("update_rule", td_attr_string(node->attrs, "update_rule")),
                 TD_FLOAT("scale", td_attr_float(node->attrs, "scale")),
                 TD_INT("chunk_size", td_attr_int(node->attrs, "chunk_size")));
    td_emit_many(builder, "LinearAttention", attrs, inputs, node->input_count, outputs,
                 PRESENT_STATE + 1);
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
