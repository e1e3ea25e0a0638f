#include "compute/quantize/rewire.h"

enum { INPUT, WEIGHT, BIAS }; /* of Gemm and of Conv */

/* MatMulNBits may then quantize its input to int8, block by block. */
#define INT8_ACCURACY_LEVEL 4

typedef struct {
    td_draft *draft;
    const td_source_weight *weight;
    const char *codes, *scales; /* their names */
} rewiring;

static const char *output_of(const td_node *node) {
    return node->outputs[0]->name ? node->outputs[0]->name : "";
}

static td_status add_widening(const rewiring *state, td_draft_graph *graph, const char *output) {
    td_recipe recipe = state->weight->recipe;
    if (!state->scales)
        return td_draft_add_node(
            state->draft, graph,
            (td_new_node){"Cast", TD_NAMES(state->codes), output,
                          TD_ATTRS(TD_INT("to", td_dtype_to_onnx(TD_FLOAT32)))});
    bool in_blocks = recipe.form == TD_FORM_BLOCKS;
    const td_attr *attrs =
        TD_ATTRS(TD_INT("axis", in_blocks ? 1 - recipe.channel_axis : recipe.channel_axis),
                 TD_INT("block_size", in_blocks ? recipe.block : 0));
    td_strings inputs = TD_NAMES(state->codes, state->scales);
    return td_draft_add_node(state->draft, graph,
                             (td_new_node){"DequantizeLinear", inputs, output, attrs});
}

/* Each reader gets nodes of its own, in its own graph. If they were outside a subgraph that reads
 * the weight, they could not be fused into the reader, and would widen all of it in each run. */
static td_status read_widened(const rewiring *state, const td_reader *reader) {
    td_draft *draft = state->draft;
    const char *wide = NULL;
    TD_TRY(td_draft_new_name(draft, state->weight->name, "widened", &wide));
    TD_TRY(add_widening(state, reader->graph, wide));
    const char *read = wide;
    if (reader->is_transposed) {
        TD_TRY(td_draft_new_name(draft, state->weight->name, "transposed", &read));
        TD_TRY(td_draft_add_node(draft, reader->graph,
                                 (td_new_node){"Transpose", TD_NAMES(wide), read}));
    }
    td_draft_set_input(reader->node, reader->position, read);
    return TD_OK;
}

static td_status replace_product(const rewiring *state, const td_node *node, const char *output) {
    const td_source_weight *weight = state->weight;
    td_strings inputs = TD_NAMES(td_draft_input(node, INPUT), state->codes, state->scales);
    if (weight->recipe.form == TD_FORM_PRODUCT)
        return td_draft_replace_node(state->draft, node,
                                     (td_new_node){"DynamicMatMul", inputs, output});
    int columns = weight->recipe.channel_axis;
    const td_attr *attrs = TD_ATTRS(TD_INT("K", weight->shape.sizes[1 - columns]),
                                    TD_INT("N", weight->shape.sizes[columns]), TD_INT("bits", 4),
                                    TD_INT("block_size", weight->recipe.block),
                                    TD_INT("accuracy_level", INT8_ACCURACY_LEVEL));
    return td_draft_replace_node(state->draft, node,
                                 (td_new_node){"com.microsoft.MatMulNBits", inputs, output, attrs});
}

static td_status read_in_product(const rewiring *state, const td_reader *reader) {
    const td_node *node = reader->node;
    const char *bias = td_draft_input(node, BIAS), *product = NULL;
    if (!*bias)
        return replace_product(state, node, output_of(node));
    TD_TRY(td_draft_new_name(state->draft, output_of(node), "product", &product));
    TD_TRY(replace_product(state, node, product));
    return td_draft_add_node(state->draft, reader->graph,
                             (td_new_node){"Add", TD_NAMES(product, bias), output_of(node)});
}

static td_status read_in_convolution(const rewiring *state, const td_node *node) {
    td_strings inputs = TD_NAMES(td_draft_input(node, INPUT), state->codes, state->scales,
                                 td_draft_input(node, BIAS));
    return td_draft_replace_node(
        state->draft, node,
        (td_new_node){"DynamicConv", inputs, output_of(node), node->desc->attrs});
}

static td_status rewire_reader(const rewiring *state, const td_reader *reader) {
    switch (state->weight->recipe.form) {
    case TD_FORM_PRODUCT:
    case TD_FORM_NBITS:
        return read_in_product(state, reader);
    case TD_FORM_FILTER:
        return read_in_convolution(state, reader->node);
    default:
        return read_widened(state, reader);
    }
}

static td_status add_tensor(const rewiring *state, td_tensor *tensor, const char *suffix,
                            const char **name) {
    TD_TRY(td_draft_new_name(state->draft, state->weight->name, suffix, name));
    return td_draft_add_tensor(state->draft, state->weight->graph, *name, tensor);
}

td_status td_rewire_weight(td_draft *draft, const td_source_weight *weight, td_codes codes) {
    rewiring state = {draft, weight};
    TD_TRY(add_tensor(&state, codes.codes, "quantized", &state.codes));
    const char *origin = td_draft_origin(draft, weight->name);
    if (origin)
        TD_TRY(td_draft_add_mark(draft, (td_mark){state.codes, TD_MARK_ORIGIN, origin}));
    if (codes.scales)
        TD_TRY(add_tensor(&state, codes.scales, "scale", &state.scales));
    const td_weight_uses *uses = &weight->uses;
    for (size_t i = 0; i < uses->reader_count; i++) {
        TD_TRY(rewire_reader(&state, &uses->readers[i]));
        TD_TRY(td_job_poll(draft->job));
    }
    for (size_t i = 1; i < uses->alias_count; i++)
        TD_TRY(td_draft_remove(draft, uses->aliases[i].graph, uses->aliases[i].value));
    return TD_OK;
}
