/* PyTorch's default exporter writes nodes for inference. What else the op did in training is still
 * in each node's metadata, and is put back here. */
#include "protocol/onnx/marks/marks.h"

#include <stdlib.h>
#include <string.h>

static void add_int(td_onnx_mutable_node *node, const char *name, int64_t value) {
    if (!td_attr_find(node->attrs, name))
        node->attrs[node->attr_count++] = (td_attr)TD_INT(name, value);
}

static bool is_true(const td_fx_call *call, size_t position, const char *keyword) {
    return strcmp(td_fx_argument(call, position, keyword), "True") == 0;
}

/* Without running statistics, the exporter computes the batch's own with other nodes, and those
 * train correctly as they are. */
static void mark_batch_norm(const td_fx_call *call, td_onnx_mutable_node *node) {
    bool has_statistics = td_fx_operand(td_fx_argument(call, 3, "running_mean")) != NULL;
    if (has_statistics && (is_true(call, 5, "training") || strstr(call->op, "with_update"))) {
        add_int(node, "trains", 1);
        add_int(node, "unbiased", 1);
    }
}

static void mark_embedding(const td_fx_call *call, td_onnx_mutable_node *node) {
    const char *text = td_fx_argument(call, 2, "padding_idx");
    char *end;
    long long row = strtoll(text, &end, 10);
    if (end != text && row >= 0)
        add_int(node, "padding_idx", row);
    if (is_true(call, 3, "scale_grad_by_freq"))
        add_int(node, "scale_grad_by_freq", 1);
}

static bool is_embedding_bag(const td_fx_call *call) {
    return td_fx_is_among(call->op, "embedding_bag _embedding_bag");
}

/* The exporter gives attention a Dropout only if the call has a rate, but leaves it turned off. */
static bool drops_in_training(const td_fx_call *call) {
    if (td_fx_is_among(call->op, "dropout native_dropout"))
        return is_true(call, 2, "train");
    if (td_fx_is_among(call->op, "lstm gru"))
        return is_true(call, 6, "train");
    return strcmp(call->op, "scaled_dot_product_attention") == 0;
}

/* Along a dimension, `max` and `min` give the gradient to one element. Without a dimension, and as
 * `amax`, they share it among equal elements. */
static bool chooses_one_extreme(const td_fx_call *call) {
    if (is_embedding_bag(call))
        return true;
    return td_fx_is_among(call->op, "max min") &&
           strcmp(td_fx_argument(call, 1, "dim"), "None") != 0;
}

static void restore_training_attrs(const td_fx_call *call, td_onnx_mutable_node *node) {
    if (strcmp(node->op, "Identity") == 0 && td_fx_is_among(call->op, "detach detach_copy"))
        node->op = "StopGradient";
    else if (strcmp(node->op, "BatchNormalization") == 0 && td_fx_is_batch_norm(call))
        mark_batch_norm(call, node);
    else if (strcmp(node->op, "Gather") == 0 && strcmp(call->op, "embedding") == 0)
        mark_embedding(call, node);
    else if (strcmp(node->op, "Gather") == 0 && is_embedding_bag(call))
        add_int(node, "scale_grad_by_freq", is_true(call, 3, "scale_grad_by_freq"));
    else if (strcmp(node->op, "Dropout") == 0 && drops_in_training(call))
        add_int(node, "trains", 1);
    else if (td_fx_is_among(node->op, "ReduceMax ReduceMin") && chooses_one_extreme(call))
        add_int(node, "first_wins", 1);
}

/* Nothing is repaired in a subgraph, but what was erased there must not go unnoticed. */
static void note_nested(td_onnx_importer *importer, const td_fx_call *call,
                        const td_onnx_mutable_node *node) {
    importer->nested_detach.is_found |= strcmp(call->op, "detach") == 0;
    for (size_t i = 0; i < call->operands.count; i++)
        importer->nested_detach.is_expected |=
            td_fx_is_named_after(call->operands.items[i], "detach");
    if (td_fx_attention_dropout(call) > 0) {
        importer->nested_dropout.is_expected = true;
        importer->nested_dropout.is_found |= strcmp(node->op, "Dropout") == 0;
    }
}

/* The nodes of the outermost graph that have the same text share one call. */
static td_status find_call(td_onnx_importer *importer, const char *text, td_fx_call **call) {
    bool is_outermost = importer->depth == 1;
    *call = is_outermost ? td_map_get(&importer->calls_by_text, text) : NULL;
    if (*call)
        return TD_OK;
    *call = td_arena_alloc(importer->arena, 1, sizeof **call, importer->error);
    if (!*call)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(td_fx_parse_call(importer, text, *call));
    return is_outermost ? td_map_put(&importer->calls_by_text, text, *call, importer->error)
                        : TD_OK;
}

td_status td_onnx_mark_node(td_onnx_importer *importer, const Td__Onnx__Node *message,
                            td_onnx_mutable_node *node, td_fx_call **call) {
    Td__Onnx__Entry *const *entries = message->metadata;
    size_t count = message->n_metadata;
    td_onnx_bytes bytes = td_onnx_metadata(entries, count, "pkg.torch.onnx.fx_node");
    *call = NULL;
    if (bytes.len == 0 || !importer->repairs)
        return TD_OK;
    const char *text;
    TD_TRY(td_onnx_text(importer, bytes, &text));
    TD_TRY(find_call(importer, text, call));
    (*call)->scopes = td_onnx_metadata(entries, count, "pkg.torch.onnx.name_scopes");
    if (td_onnx_metadata(entries, count, "pkg.onnxscript.rewriter.rule_name").len > 0)
        (*call)->is_rewritten = true;
    if (importer->depth > 1)
        note_nested(importer, *call, node);
    restore_training_attrs(*call, node);
    return TD_OK;
}
