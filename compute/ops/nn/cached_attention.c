#include "compute/ops/nn/cached_attention.h"

#include "compute/core/call.h"

#include <string.h>

td_cached_layer td_cached_layer_of(const td_attr *attrs) {
    const int64_t *columns = td_attr_ints(attrs, "columns").items;
    return (td_cached_layer){.heads = td_attr_int(attrs, "heads"),
                             .key_heads = td_attr_int(attrs, "key_heads"),
                             .key_width = td_attr_int(attrs, "key_width"),
                             .value_width = td_attr_int(attrs, "value_width"),
                             .block_offset = td_attr_int(attrs, "block_offset"),
                             .mask = td_attr_int(attrs, "mask"),
                             .columns = {columns[0], columns[1], columns[2]},
                             .scale = td_attr_float(attrs, "scale"),
                             .cap = td_attr_float(attrs, "cap")};
}

td_value *td_emit_cached_attention(td_builder *builder, const td_cached_layer *layer,
                                   td_value *const *inputs) {
    const td_attr *attrs =
        TD_ATTRS(TD_INT("heads", layer->heads), TD_INT("key_heads", layer->key_heads),
                 TD_INT("key_width", layer->key_width), TD_INT("value_width", layer->value_width),
                 TD_INT("block_offset", layer->block_offset), TD_INT("mask", layer->mask),
                 TD_INTS("columns", layer->columns, TD_COUNT_OF(layer->columns)),
                 TD_FLOAT("scale", layer->scale), TD_FLOAT("cap", layer->cap));
    return td_emit(builder, "CachedAttention", attrs, inputs, TD_CACHED_V + 1);
}

/* Kernels compute on whole panels, and then ignore the lanes that hold nothing. Those are cleared,
 * since stray denormal numbers would slow the arithmetic down. */
void td_cache_write(const td_cached_layer *layer, float *const *blocks, int64_t position,
                    int64_t head, td_head_vector key, td_head_vector value) {
    const int64_t token = position % TD_BLOCK_TOKENS;
    float *keys = blocks[position / TD_BLOCK_TOKENS] + td_cached_head_offset(layer, head);
    if (token == 0)
        memset(keys, 0, (size_t)td_floats_per_cached_head(layer) * sizeof *keys);
    for (int64_t i = 0; i < layer->key_width; i++)
        keys[(i * TD_BLOCK_TOKENS) + token] = key.data[i * key.step];
    float *values = keys + (layer->key_width * TD_BLOCK_TOKENS) + (token * TD_PANEL_WIDTH);
    for (int64_t panel = 0; panel < layer->value_width; panel += TD_PANEL_WIDTH)
        for (int64_t i = 0; i < TD_MIN(TD_PANEL_WIDTH, layer->value_width - panel); i++)
            values[(panel * TD_BLOCK_TOKENS) + i] = value.data[(panel + i) * value.step];
}

static td_status cached_attention_shape(td_call *call) {
    td_shape shape = td_input(call, TD_CACHED_ROWS)->shape;
    shape.sizes[shape.rank - 1] =
        td_attr_int(call->attrs, "heads") * td_attr_int(call->attrs, "value_width");
    td_set_output(call, 0, TD_FLOAT32, &shape);
    return TD_OK;
}

#define FLOAT32 TD_ONLY(TD_FLOAT32)

static const td_op ops[] = {
    {"CachedAttention",
     .inputs = {{"rows", TD_ONLY(TD_UINT8)},
                {"Q", FLOAT32},
                {"K", FLOAT32, TD_OPTIONAL},
                {"V", FLOAT32, TD_OPTIONAL}},
     .outputs = {{"Y"}},
     .attrs = {{TD_REQUIRED_ATTR("heads", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("key_heads", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("key_width", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("value_width", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("block_offset", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("mask", TD_ATTR_INT)},
               {TD_REQUIRED_ATTR("columns", TD_ATTR_INTS)},
               {TD_FLOAT("scale", 1)},
               {TD_FLOAT("cap", 0)}},
     .dtype_slot = TD_CACHED_Q, .flags = TD_OP_INTERNAL, .shape = cached_attention_shape},
};
TD_REGISTER_OPS(ops);
