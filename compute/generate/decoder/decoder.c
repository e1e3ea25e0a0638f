#include "compute/generate/decoder/decoder.h"

#include "compute/generate/decoder/sliding_cache.h"
#include "compute/generate/decoder/whole_run.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/builder/value_list.h"
#include "compute/passes/passes.h"
#include "compute/plan/cache/cache.h"

#include <string.h>

/* Each row has a copy of the side values that the step graph reads. */
#define MOST_ROW_INPUT_ELEMENTS 65536

static void *kept_copy(td_builder *builder, td_decoder *decoder, const void *items, size_t count,
                       size_t size) {
    void *copy = td_arena_copy(&decoder->arena, items, count, size, builder->error);
    td_build_check(builder, copy ? TD_OK : TD_RESOURCE_EXHAUSTED);
    return copy;
}

/* ---- The inputs of the step graph ---- */

static bool is_fixed_parameter(const td_graph *graph, const td_value *value) {
    for (size_t i = 0; i < TD_FIXED_PARAMETERS; i++)
        if (graph->inputs[i] == value)
            return true;
    return false;
}

static void check_row_input(const td_trace *trace, const td_node *reader, const td_value *input) {
    const td_trace_parameter *parameter = td_trace_parameter_of(trace, input);
    if (!parameter)
        td_refuse_node(trace->builder, reader, "it draws random numbers");
    if (parameter->present)
        td_refuse_node(trace->builder, reader,
                       "it reads the cache, and no attention was found there");
    if (td_grows(parameter->value) || td_shape_count(&input->shape) > MOST_ROW_INPUT_ELEMENTS ||
        !td_dtype_in(input->dtype, TD_ALL_DTYPES))
        td_refuse_node(trace->builder, reader,
                       "it reads a mask or an encoder's output, and no attention was found there");
}

/* The fixed parameters, and then the side values that the step graph still reads. */
static td_value_list find_inputs(td_trace *trace, td_decoder *decoder) {
    td_builder *builder = trace->builder;
    const td_graph *graph = &builder->graph;
    bool *is_listed = td_build_alloc(builder, graph->value_count, sizeof(bool));
    td_row_input *row_inputs = td_build_alloc(builder, graph->input_count, sizeof *row_inputs);
    td_value_list inputs = {0};
    for (size_t i = 0; i < TD_FIXED_PARAMETERS; i++)
        td_value_list_append(builder, &inputs, graph->inputs[i]);
    for (size_t id = 0; id < graph->node_count; id++) {
        const td_node *node = graph->nodes[id];
        if (!td_node_is_static(node) || td_node_has_effects(node))
            td_refuse_node(builder, node, "it cannot be planned");
        for (size_t i = 0; i < node->input_count; i++) {
            td_value *input = node->inputs[i];
            if (!input || input->producer || input->constant || is_listed[input->id] ||
                is_fixed_parameter(graph, input))
                continue;
            check_row_input(trace, node, input);
            is_listed[input->id] = true;
            td_value_list_append(builder, &inputs, input);
            const size_t slot =
                td_side_slot(trace, td_trace_parameter_of(trace, input)->value, true);
            row_inputs[decoder->row_input_count++] =
                (td_row_input){slot, input->dtype, input->shape};
        }
    }
    decoder->row_inputs =
        kept_copy(builder, decoder, row_inputs, decoder->row_input_count, sizeof *row_inputs);
    return inputs;
}

/* Whether the value is the position plus a constant, and if so which. */
static bool follows_position(const td_graph *graph, const td_value *value, double *offset) {
    enum { MOST_OPS_BACK = 16 };
    for (int back = 0; back < MOST_OPS_BACK && value->producer; back++) {
        const td_node *node = value->producer;
        double term = 0;
        if (!td_node_is(node, "View") && !td_node_is(node, "Cast") && !td_node_is(node, "Clip") &&
            !(td_node_is(node, "Add") && td_is_scalar(node->inputs[1], &term)))
            return false;
        *offset += term;
        value = node->inputs[0];
    }
    return value == graph->inputs[TD_POSITION_PARAMETER];
}

/* The model has no more positions than a table that they index has rows. */
static int64_t count_positions(const td_graph *graph) {
    double positions = (double)TD_MAX_ELEMENTS;
    for (size_t id = 0; id < graph->node_count; id++) {
        const td_node *node = graph->nodes[id];
        double offset = 0;
        if (td_node_is(node, "InRange") && follows_position(graph, node->inputs[0], &offset))
            positions = TD_MIN(positions, (double)td_attr_int(node->attrs, "high") + 1 - offset);
        else if (td_node_is(node, "Gather") && td_attr_int(node->attrs, "axis") == 0 &&
                 follows_position(graph, node->inputs[1], &offset))
            positions = TD_MIN(positions, (double)node->inputs[0]->shape.sizes[0] - offset);
    }
    return positions < (double)TD_MAX_ELEMENTS ? (int64_t)TD_MAX(positions, 0) : INT64_MAX;
}

/* ---- The body and the head ---- */

/* By value id: whether it differs from token to token. */
static bool *find_varying(td_builder *builder, td_value_list inputs) {
    const td_graph *graph = &builder->graph;
    bool *varies = td_build_alloc(builder, graph->value_count, sizeof(bool));
    for (size_t i = 0; i < inputs.count; i++)
        varies[inputs.items[i]->id] = true;
    for (size_t id = 0; id < graph->node_count; id++) {
        const td_node *node = graph->nodes[id];
        bool any = false;
        for (size_t i = 0; i < node->input_count; i++)
            any |= node->inputs[i] && varies[node->inputs[i]->id];
        for (size_t i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                varies[node->outputs[i]->id] = any;
    }
    return varies;
}

/* What the head reads of the body, which is all that the writes to the cache need. */
static td_value_list find_cut(td_builder *builder, td_value_list inputs) {
    const td_graph *graph = &builder->graph;
    bool *is_body = td_build_alloc(builder, graph->node_count, sizeof(bool));
    bool *unlisted = find_varying(builder, inputs);
    if (!unlisted[graph->outputs[0]->id] || !graph->outputs[0]->producer)
        td_refuse_node(builder, NULL, "the logits do not depend on the tokens");
    for (size_t id = graph->node_count; id-- > 0;) {
        const td_node *node = graph->nodes[id];
        is_body[id] |= td_node_is(node, "CachedAttention") && node->inputs[TD_CACHED_K];
        for (size_t i = 0; is_body[id] && i < node->input_count; i++)
            if (node->inputs[i] && node->inputs[i]->producer)
                is_body[node->inputs[i]->producer->id] = true;
    }
    td_value_list cut = {0};
    if (is_body[graph->outputs[0]->producer->id])
        td_value_list_append(builder, &cut, graph->outputs[0]);
    for (size_t id = 0; id < graph->node_count; id++)
        for (size_t i = 0; !is_body[id] && i < graph->nodes[id]->input_count; i++) {
            td_value *input = graph->nodes[id]->inputs[i];
            if (input && unlisted[input->id] &&
                (!input->producer || is_body[input->producer->id])) {
                unlisted[input->id] = false;
                td_value_list_append(builder, &cut, input);
            }
        }
    return cut;
}

static void make_parts(td_builder *builder, void *context) {
    td_decoder *decoder = context;
    const td_graph *graph = &builder->graph;
    td_trace trace;
    td_cache_layout *layout = &decoder->layout;
    td_trace_decoder(builder, &decoder->signature, &trace);
    td_set_outputs(builder, &trace.logits, 1);
    decoder->positions = TD_MIN(trace.positions, count_positions(graph));
    /* Whole runs need the positions too, so these come no sooner. */
    if (td_job_target(builder->job).backend != TD_CPU)
        td_build_fail(builder, TD_UNSUPPORTED, "the session is on a GPU");
    if (!td_model_is_optimized(decoder->signature.model))
        td_build_fail(builder, TD_UNSUPPORTED, "the graph was loaded not to be optimized");
    td_find_attention(&trace, layout);
    td_builder_tidy(builder);
    const td_value_list inputs = find_inputs(&trace, decoder);
    if (layout->block_floats == 0)
        td_refuse_node(builder, NULL, "the logits do not depend on the cache");
    layout->masks =
        kept_copy(builder, decoder, layout->masks, layout->mask_count, sizeof(td_mask_rule));
    layout->encoder_layers = kept_copy(builder, decoder, layout->encoder_layers,
                                       layout->encoder_layer_count, sizeof(td_encoder_layer));
    td_side_graph_make(&trace, &decoder->arena, &decoder->side);

    td_run_passes(builder, TD_SIMPLIFY);
    const td_value_list cut = find_cut(builder, inputs);
    const td_row_copy body = {graph, inputs.items, cut.items, inputs.count, cut.count};
    const td_row_copy head = {graph, cut.items, graph->outputs, cut.count, 1};
    td_build_check(builder, td_row_graph_make(builder->job, body, &decoder->parts[TD_BODY]));
    td_build_check(builder, td_row_graph_make(builder->job, head, &decoder->parts[TD_HEAD]));
}

/* ---- A decoder's life ---- */

static void clear_parts(td_decoder *decoder) {
    for (int part = 0; part < TD_DECODER_PARTS; part++)
        td_row_graph_clear(&decoder->parts[part]);
    td_side_graph_clear(&decoder->side);
}

static td_status try_stepping(td_job *job, td_decoder *decoder) {
    td_builder builder;
    td_builder_init(&builder, job);
    td_status status = td_build(&builder, make_parts, decoder);
    td_builder_clear(&builder);
    return status;
}

static td_status measure(td_job *job, td_signature *signature, const td_feed *feeds, size_t count) {
    td_tensor **by_input =
        td_alloc_zeroed(job->account, signature->input_count, sizeof(td_tensor *), &job->error);
    if (!by_input)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = td_signature_match_feeds(signature, feeds, count, by_input, &job->error);
    if (status == TD_OK)
        status = td_size_sliding_caches(job, signature, by_input);
    if (status == TD_OK)
        status = td_signature_measure(job, signature, by_input);
    td_free((void *)by_input);
    return status;
}

static td_status set_up(td_job *job, td_decoder *decoder, const td_feed *feeds, size_t feed_count) {
    td_signature *signature = &decoder->signature;
    TD_TRY(td_signature_read(signature->model, &decoder->arena, signature, &job->error));
    TD_TRY(measure(job, signature, feeds, feed_count));
    const td_status status = try_stepping(job, decoder);
    if (status == TD_OK || status == TD_RESOURCE_EXHAUSTED || status == job->stop)
        return status;
    clear_parts(decoder);
    decoder->layout = (td_cache_layout){0};
    const char *reason = job->error.message;
    decoder->obstacle = td_arena_string(&decoder->arena, reason, strlen(reason), &job->error);
    return decoder->obstacle ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

td_status td_decoder_create(td_job *job, td_model *model, const td_feed *feeds, size_t feed_count,
                            td_decoder **decoder) {
    td_decoder *made = td_alloc_zeroed(job->account, 1, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    made->arena.account = job->account;
    made->signature.model = td_model_retain(model);
    made->positions = INT64_MAX;
    td_status status = set_up(job, made, feeds, feed_count);
    if (status == TD_OK)
        *decoder = made;
    else
        td_decoder_destroy(made);
    return status;
}

void td_decoder_destroy(td_decoder *decoder) {
    if (!decoder)
        return;
    clear_parts(decoder);
    td_model_release(decoder->signature.model);
    td_arena_clear(&decoder->arena);
    td_free(decoder);
}

/* ---- Plans ---- */

typedef struct {
    const td_row_graph *graph;
    int64_t rows;
} wanted_plan;

static void emit_part(td_builder *builder, void *context) {
    const wanted_plan *wanted = context;
    td_row_graph_emit(builder, wanted->graph, wanted->rows);
}

td_status td_decoder_plan(td_job *job, const td_decoder *decoder, td_decoder_part part,
                          int64_t rows, td_plan **plan) {
    enum { FIRST_MARK = 2 }; /* The keys of the model's own runs go on with 0 or 1. */
    const td_loaded_graph *graph = td_model_graph(decoder->signature.model);
    td_key_writer writer;
    td_cache_key key;
    td_plan_key_begin(&writer, job, graph, NULL);
    td_key_add(&writer, FIRST_MARK + part);
    td_key_add(&writer, (uint64_t)rows);
    TD_TRY(td_key_finish(&writer, &key));
    wanted_plan wanted = {&decoder->parts[part], rows};
    return td_plan_cache_get(job, graph->root->plans, &key, emit_part, &wanted, plan);
}
