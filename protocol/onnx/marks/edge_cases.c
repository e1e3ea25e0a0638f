/* Repairs the edge cases in which the exporter's nodes differ from PyTorch's op: the gradient of a
 * clamp at its bounds, attention for a query whose keys are all masked, and label smoothing. */
#include "protocol/onnx/marks/export.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Whether a value is a constant of rank 0, or a cast of one. */
static bool is_scalar_constant(const td_onnx_editor *editor, const char *name) {
    enum { MOST_CASTS = 4 };
    for (int casts = 0; casts <= MOST_CASTS; casts++) {
        const td_literal *literal = td_editor_literal(editor, name);
        if (literal)
            return literal->shape.rank == 0;
        const td_node_desc *producer = td_editor_producer(editor, name);
        if (td_desc_is(producer, "Constant"))
            return td_attr_find(producer->attrs, "value_float") ||
                   td_attr_find(producer->attrs, "value_int");
        if (!td_desc_is(producer, "Cast") && !td_desc_is(producer, "CastLike"))
            return false;
        name = td_desc_input(producer, 0);
    }
    return false;
}

/* A clamp to numbers gives no gradient to a value at a bound. Clip does the same, whereas the Max
 * and Min that it is exported as would give half. */
static td_status restore_clamp(td_onnx_editor *editor, const td_fx_call *call) {
    for (size_t i = 0; i < call->nodes.count; i++) {
        td_node_desc *node = td_call_node_at(call, i);
        bool is_upper = td_desc_is(node, "Min");
        const char *bound = td_desc_input(node, 1);
        if (!(is_upper || td_desc_is(node, "Max")) || node->inputs.count != 2 ||
            !is_scalar_constant(editor, bound))
            continue;
        node->op = "Clip";
        if (is_upper) {
            TD_TRY(td_editor_set_input(editor, node, 1, ""));
            TD_TRY(td_editor_set_input(editor, node, 2, bound));
        }
    }
    return TD_OK;
}

static td_status emit_number_like(td_onnx_editor *editor, const td_node_desc *origin, double number,
                                  const char *like, const char **output) {
    const char *operands[] = {"", like};
    TD_TRY(td_editor_emit(editor, origin, "Constant", (td_strings){0},
                          TD_ATTRS(TD_FLOAT("value_float", number)), &operands[0]));
    return td_editor_emit(editor, origin, "CastLike", (td_strings){operands, 2}, NULL, output);
}

static td_status zero_nans(td_onnx_editor *editor, td_node_desc *reader) {
    enum { CONDITION, ZERO, WEIGHTS, OPERANDS };
    const char *operands[OPERANDS] = {[WEIGHTS] = td_desc_input(reader, 0)};
    TD_TRY(td_editor_emit(editor, reader, "IsNaN", (td_strings){&operands[WEIGHTS], 1}, NULL,
                          &operands[CONDITION]));
    TD_TRY(emit_number_like(editor, reader, 0, operands[WEIGHTS], &operands[ZERO]));
    return td_editor_insert(editor, reader, 0, "Where", (td_strings){operands, OPERANDS}, NULL);
}

/* The exporter turns a mask of booleans into 0 and the lowest finite number, which gives equal
 * weights to a query that sees no key. Inference keeps that, as ONNX Runtime does, and in a
 * trainer the number becomes -inf. */
static td_status make_mask_infinite(td_onnx_editor *editor, td_node_desc *where) {
    enum { MASKED = 2 };
    const char *offset[] = {"", td_desc_input(where, MASKED)};
    const char *terms[] = {td_desc_input(where, MASKED), ""};
    TD_TRY(td_editor_emit(
        editor, where, "Constant", (td_strings){0},
        TD_ATTRS(TD_FLOAT("value_float", 0), TD_FLOAT("training_float", -INFINITY)), &offset[0]));
    TD_TRY(td_editor_emit(editor, where, "CastLike", (td_strings){offset, 2}, NULL, &terms[1]));
    return td_editor_insert(editor, where, MASKED, "Add", (td_strings){terms, 2}, NULL);
}

static bool holds_float_scalar(const td_onnx_editor *editor, const char *name) {
    const td_literal *literal = td_editor_literal(editor, name);
    return literal && literal->shape.rank == 0 && td_dtype_in(literal->dtype, TD_FLOATS);
}

/* A query whose keys are all masked gets zeros in PyTorch. The exporter turns such a row's
 * NaNs into zeros for a mask of booleans, and leaves them for one of floats. */
static td_status restore_masked_rows(td_onnx_editor *editor, const td_fx_call *call) {
    enum { MASK = 3 };
    if (!td_fx_operand(td_fx_argument(call, MASK, "attn_mask")))
        return TD_OK;
    for (size_t i = 0; i < call->nodes.count; i++) {
        td_node_desc *node = td_call_node_at(call, i);
        if (td_desc_is(node, "Where") && holds_float_scalar(editor, td_desc_input(node, 2)))
            TD_TRY(make_mask_infinite(editor, node));
        if ((td_desc_is(node, "MatMul") || td_desc_is(node, "Dropout")) &&
            td_desc_is(td_editor_producer(editor, td_desc_input(node, 0)), "Softmax"))
            return zero_nans(editor, node);
    }
    return TD_OK;
}

/* Emits `x` times a number, in the dtype of `x`. */
static td_status emit_scaled(td_onnx_editor *editor, const td_node_desc *origin, const char *x,
                             double factor, const char **product) {
    const char *operands[] = {"", x};
    TD_TRY(emit_number_like(editor, origin, factor, x, &operands[0]));
    return td_editor_emit(editor, origin, "Mul", (td_strings){operands, 2}, NULL, product);
}

/* The exporter leaves label smoothing out. It is the same as moving each log-probability towards
 * the mean of all the classes'. */
static td_status restore_label_smoothing(td_torch_export *export, const td_fx_call *call) {
    enum { CLASS_WEIGHTS = 2, SMOOTHING = 5 };
    static const int64_t class_axis = 1;
    double smoothing = strtod(td_fx_argument(call, SMOOTHING, "label_smoothing"), NULL);
    if (!(smoothing > 0))
        return TD_OK;
    td_onnx_editor *editor = export->editor;
    td_node_desc *node = td_call_node_at(call, call->nodes.count - 1);
    const char *scores = td_desc_input(node, 0);
    if (!td_desc_is(node, "SoftmaxCrossEntropyLoss") || !*scores || node->outputs.count != 1 ||
        *td_desc_input(node, CLASS_WEIGHTS))
        return td_export_mark_lost(
            export, call, call->name,
            "the exporter left its label_smoothing out; compute the smoothed "
            "loss from log_softmax instead");
    const char *logs_and_axes[2], *mean, *terms[2];
    TD_TRY(td_editor_emit(editor, node, "LogSoftmax", (td_strings){&scores, 1},
                          TD_ATTRS(TD_INT("axis", class_axis)), &logs_and_axes[0]));
    TD_TRY(td_editor_emit(editor, node, "Constant", (td_strings){0},
                          TD_ATTRS(TD_INTS("value_ints", &class_axis, 1)), &logs_and_axes[1]));
    TD_TRY(td_editor_emit(editor, node, "ReduceMean", (td_strings){logs_and_axes, 2}, NULL, &mean));
    TD_TRY(emit_scaled(editor, node, logs_and_axes[0], 1 - smoothing, &terms[0]));
    TD_TRY(emit_scaled(editor, node, mean, smoothing, &terms[1]));
    node->op = "NegativeLogLikelihoodLoss";
    return td_editor_insert(editor, node, 0, "Add", (td_strings){terms, 2}, NULL);
}

td_status td_export_restore_edge_cases(td_torch_export *export, const td_fx_call *call) {
    if (td_fx_is_among(call->op, "clamp clamp_min clamp_max"))
        return restore_clamp(export->editor, call);
    if (strcmp(call->op, "scaled_dot_product_attention") == 0)
        return restore_masked_rows(export->editor, call);
    if (strcmp(call->op, "cross_entropy_loss") == 0)
        return restore_label_smoothing(export, call);
    return TD_OK;
}
