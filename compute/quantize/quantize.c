#include "compute/quantize/quantize.h"

#include "compute/quantize/computed.h"
#include "compute/quantize/rewire.h"
#include "compute/quantize/skip.h"

/* With fewer elements to a channel, as in a 3x3 depthwise filter, its scale undoes the gain. */
#define LEAST_DEPTH 16

/* A product with fewer, such as a classifier's head, is mostly the padding of its one panel. */
#define FEWEST_COLUMNS 16

/* A convolution with fewer reads pixels or samples. It is small, and its error reaches far. */
#define FEWEST_INPUT_CHANNELS 8

/* A product with so many columns gives a language model's logits. Nothing after it averages its
 * errors out, so it keeps 8 bits and float32 activations. */
#define LEAST_VOCABULARY 25000

typedef struct {
    td_draft *draft;
    const td_quantize_options *options;
    td_quantized *result;
} quantizer;

/* ---- Choosing a form ---- */

/* TD_NO_AXIS if the readers disagree, since some would then widen the whole weight in each run. */
static int channel_axis_of(const td_weight_uses *uses) {
    int axis = TD_NO_AXIS;
    for (size_t i = 0; i < uses->reader_count; i++) {
        const int own = uses->readers[i].channel_axis;
        if (own != TD_NO_AXIS && axis != TD_NO_AXIS && own != axis)
            return TD_NO_AXIS;
        axis = own == TD_NO_AXIS ? axis : own;
    }
    return axis;
}

static bool all_read(const td_weight_uses *uses, td_reading reading, int channel_axis) {
    for (size_t i = 0; i < uses->reader_count; i++)
        if (uses->readers[i].reading != reading || uses->readers[i].channel_axis != channel_axis)
            return false;
    return true;
}

static bool any_reads(const td_weight_uses *uses, td_reading reading) {
    for (size_t i = 0; i < uses->reader_count; i++)
        if (uses->readers[i].reading == reading)
            return true;
    return false;
}

/* A weight is stored once. So if its readers differ, it gets a form that they all widen. */
static td_form choose_form(td_dtype dtype, const td_source_weight *weight, int channel_axis) {
    const td_weight_uses *uses = &weight->uses;
    if (td_dtype_in(dtype, TD_HALVES))
        return dtype == TD_FLOAT16 ? TD_FORM_FLOAT16 : TD_FORM_BFLOAT16;
    if (any_reads(uses, TD_READS_IN_PRODUCT) &&
        weight->shape.sizes[channel_axis] >= LEAST_VOCABULARY)
        return TD_FORM_CHANNELS;
    if (all_read(uses, TD_READS_IN_PRODUCT, channel_axis))
        return dtype == TD_INT4 ? TD_FORM_NBITS : TD_FORM_PRODUCT;
    if (all_read(uses, TD_READS_IN_FILTERING, channel_axis))
        return TD_FORM_FILTER;
    return dtype == TD_INT4 && weight->shape.rank == 2 ? TD_FORM_BLOCKS : TD_FORM_CHANNELS;
}

/* False if the weight is to stay as it is. */
static bool choose_recipe(td_job *job, const td_quantize_options *options,
                          td_source_weight *weight) {
    const td_shape *shape = &weight->shape;
    int axis = channel_axis_of(&weight->uses);
    if (weight->uses.has_other_use || axis == TD_NO_AXIS ||
        td_skips_weight(job, options->skip, &weight->uses))
        return false;
    td_form form = choose_form(options->weights, weight, axis);
    weight->recipe = (td_recipe){form, axis, options->block};
    if (form == TD_FORM_FILTER && shape->sizes[1] < FEWEST_INPUT_CHANNELS)
        return false;
    if (any_reads(&weight->uses, TD_READS_IN_PRODUCT) && shape->sizes[axis] < FEWEST_COLUMNS)
        return false;
    return td_shape_count(shape) / shape->sizes[axis] >= LEAST_DEPTH;
}

/* ---- Replacing ---- */

static td_status encode_and_rewire(const quantizer *state, const td_source_weight *weight,
                                   td_tensor *tensor, bool *is_replaced) {
    td_job *job = state->draft->job;
    td_tensor *plain = NULL;
    td_codes codes;
    TD_TRY(td_tensor_to_host(job, tensor, &plain));
    td_status status = td_encode_weight(job, plain, weight->recipe, &codes);
    *is_replaced = status == TD_OK && codes.codes;
    if (*is_replaced)
        status = td_rewire_weight(state->draft, weight, codes);
    td_tensor_release(codes.codes);
    td_tensor_release(codes.scales);
    td_tensor_release(plain);
    return status;
}

static td_status visit_tensor(const quantizer *state, const td_computed_weights *computed,
                              const td_value *value, td_tensor *tensor) {
    if (!tensor || !td_may_be_weight(tensor))
        return TD_OK;
    td_draft *draft = state->draft;
    td_draft_graph *graph = computed->graph;
    td_source_weight weight = {graph, value->name, tensor->shape};
    TD_TRY(td_find_readers(draft, graph, value, tensor->shape.rank, &weight.uses));
    if (!choose_recipe(draft->job, state->options, &weight) ||
        td_feeds_constant(computed, &weight.uses))
        return TD_OK;
    bool is_replaced = false;
    TD_TRY(encode_and_rewire(state, &weight, tensor, &is_replaced));
    if (!is_replaced)
        return TD_OK;
    if (value->producer && !td_constant_of(value->producer))
        td_note_replaced(computed, value);
    else
        TD_TRY(td_draft_remove(draft, graph, value));
    return td_draft_append(draft, &state->result->replaced, &state->result->replaced_count,
                           &weight.name, sizeof weight.name);
}

static td_status visit_computed(const quantizer *state, const td_computed_weights *computed) {
    const td_graph *ir = &computed->graph->loaded->ir;
    for (size_t i = 0; i < ir->node_count; i++) {
        const td_node *node = ir->nodes[i];
        for (size_t k = 0; k < node->output_count; k++) {
            td_tensor *tensor = NULL;
            if (node->outputs[k])
                TD_TRY(td_evaluate_weight(computed, node->outputs[k], &tensor));
            td_status status = visit_tensor(state, computed, node->outputs[k], tensor);
            td_tensor_release(tensor);
            TD_TRY(status);
        }
    }
    return td_remove_computations(computed);
}

static td_status visit_stored(const quantizer *state, const td_computed_weights *computed) {
    const td_loaded_graph *loaded = computed->graph->loaded;
    for (size_t i = 0; i < loaded->variable_count; i++)
        TD_TRY(
            visit_tensor(state, computed, loaded->variables[i], state->draft->variables[i].value));
    for (size_t i = 0; i < loaded->ir.node_count; i++) {
        const td_node *node = loaded->ir.nodes[i];
        if (td_constant_of(node) && !td_draft_has_removed(node))
            TD_TRY(visit_tensor(state, computed, node->outputs[0], td_constant_of(node)));
    }
    return TD_OK;
}

td_status td_quantize_draft(td_draft *draft, const td_quantize_options *options,
                            td_quantized *result) {
    *result = (td_quantized){.source_bytes = td_draft_bytes(draft)};
    TD_TRY(td_check_globs(draft, options->skip));
    const quantizer state = {draft, options, result};
    td_draft_graph *graph;
    STAILQ_FOREACH (graph, &draft->graphs, link) {
        td_computed_weights computed;
        TD_TRY(td_find_computed_weights(draft, graph, options->skip, &computed));
        TD_TRY(visit_computed(&state, &computed));
        TD_TRY(visit_stored(&state, &computed));
    }
    TD_TRY(td_draft_finish(draft, &result->desc));
    result->bytes = td_draft_bytes(draft);
    return TD_OK;
}
