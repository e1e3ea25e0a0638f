/* DynamicQuantizeLSTM: an LSTM whose weights are bytes, stored transposed, and whose products round
 * their other operand to bytes too. ONNX Runtime takes one scale for all the rows of that operand.
 * Here each row has its own, which is closer to the float layer, and keeps the sequences of a batch
 * independent. */
#include "compute/ops/common/expansion.h"
#include "compute/ops/recurrent/recurrent.h"

static void expand_lstm(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_dtype codes = node->inputs[TD_LAYER_W]->dtype;
    const size_t others[] = {TD_LAYER_R, TD_LAYER_W_ZERO, TD_LAYER_R_ZERO};
    for (size_t i = 0; i < TD_COUNT_OF(others); i++)
        if (node->inputs[others[i]]->dtype != codes)
            td_build_fail(builder, TD_INVALID_TYPE, "%s is %s, but W is %s",
                          node->op->inputs[others[i]].name,
                          td_dtype_name(node->inputs[others[i]]->dtype), td_dtype_name(codes));
    td_emit_recurrent_layer(builder, node, TD_LSTM, true, outputs);
}

#define BYTES TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8)
#define OPTIONAL_FLOATS TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE

static const td_op ops[] = {
    {"com.microsoft.DynamicQuantizeLSTM",
     .inputs = {{"X", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64)},
                {"W", BYTES},
                {"R", BYTES},
                {"B", OPTIONAL_FLOATS},
                {"sequence_lens", TD_INDICES, TD_OPTIONAL},
                {"initial_h", OPTIONAL_FLOATS},
                {"initial_c", OPTIONAL_FLOATS},
                {"P", OPTIONAL_FLOATS},
                {"W_scale", TD_ONLY(TD_FLOAT32)},
                {"W_zero_point", BYTES},
                {"R_scale", TD_ONLY(TD_FLOAT32)},
                {"R_zero_point", BYTES}},
     .outputs = {{"Y", .flags = TD_OPTIONAL},
                 {"Y_h", .flags = TD_OPTIONAL},
                 {"Y_c", .flags = TD_OPTIONAL}},
     .attrs = {TD_RECURRENT_ATTRS, {TD_INT("input_forget", 0), .range = TD_FLAG}},
     .expand = expand_lstm},
};
TD_REGISTER_OPS(ops);
