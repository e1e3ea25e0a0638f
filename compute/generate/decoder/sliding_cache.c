#include "compute/generate/decoder/sliding_cache.h"

#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/builder/float16.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/contrib/heads.h"

/* ---- Caches of a fixed size ---- */

static bool slides(const td_node *node) {
    return td_node_is(node, "com.microsoft.GroupQueryAttention") &&
           td_attr_int(node->attrs, "sliding_window_cache");
}

void td_emit_without_sliding(td_builder *builder, const td_node *node, td_value *const *operands,
                             td_value **outputs) {
    if (!slides(node)) {
        td_emit_unrounded(builder, node, operands, outputs);
        return;
    }
    td_attr attrs[TD_MAX_ATTRS + 1] = {0};
    for (size_t i = 0; node->attrs[i].name; i++) {
        attrs[i] = node->attrs[i];
        if (td_is_one_of(attrs[i].name, "sliding_window_cache"))
            attrs[i].integer = 0;
    }
    td_node growing = *node;
    growing.attrs = attrs;
    const td_graph *graph = &builder->graph;
    const size_t first = graph->node_count;
    td_emit_unrounded(builder, &growing, operands, outputs);
    for (size_t i = first; i < graph->node_count; i++)
        graph->nodes[i]->origin = node;
}

typedef struct {
    td_signature *signature;
    td_tensor *const *feeds;
} first_run;

/* Sizes follow from the elements of a mask, and never from those of the tokens or the feeds. */
static td_value *first_input(td_builder *builder, const first_run *run, size_t index) {
    const td_decoder_input *input = &run->signature->inputs[index];
    if (input->role == TD_FED)
        return td_parameter(builder, run->feeds[index]);
    const td_token_span token = {(const int64_t[]){0}, 0, 1};
    td_tensor *made = NULL;
    td_build_check(builder, td_make_decoder_input(builder->job, input, token, &made));
    td_value *constant = td_constant_taken(builder, made);
    return input->role == TD_TOKEN_IDS ? td_parameter(builder, made) : constant;
}

static void note_window(td_builder *builder, td_signature *signature, const td_node *node,
                        td_value *const *outputs) {
    enum { PAST_KEY = 3, PRESENT_KEY = 1 };
    for (size_t i = 0; i < 2 && PRESENT_KEY + i < node->output_count; i++) {
        const td_value *past = node->inputs[PAST_KEY + i], *present = outputs[PRESENT_KEY + i];
        if (!past || past->id >= signature->input_count || !present || !present->sized)
            continue;
        td_shape shape = present->shape;
        shape.sizes[TD_TOKEN_AXIS] = TD_MAX(1, td_attr_int(node->attrs, "local_window_size"));
        td_build_check(builder, td_shape_check(&shape, builder->error));
        signature->inputs[past->id].window_shape = shape;
    }
}

static void size_first_run(td_builder *builder, void *context) {
    const first_run *run = context;
    const td_loaded_graph *graph = td_model_graph(run->signature->model);
    td_value **values = td_build_alloc(builder, graph->ir.value_count, sizeof(td_value *));
    builder->random = td_parameter(builder, &(td_tensor){.dtype = TD_INT64, .shape = TD_SHAPE(2)});
    for (size_t i = 0; i < run->signature->input_count; i++)
        values[i] = first_input(builder, run, i);
    for (size_t i = 0; i < graph->variable_count; i++)
        values[graph->variables[i]->id] =
            td_decoder_variable(builder, run->signature, graph->variables[i]->name);
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        const size_t count = td_node_operand_count(node);
        td_value **operands =
            td_build_alloc(builder, count + node->output_count, sizeof(td_value *));
        td_value **outputs = operands + count;
        for (size_t k = 0; k < count; k++)
            operands[k] = node->inputs[k] ? values[node->inputs[k]->id] : NULL;
        td_emit_without_sliding(builder, node, operands, outputs);
        if (slides(node))
            note_window(builder, run->signature, node, outputs);
        for (size_t k = 0; k < node->output_count; k++)
            if (node->outputs[k])
                values[node->outputs[k]->id] = outputs[k];
    }
}

td_status td_size_sliding_caches(td_job *job, td_signature *signature, td_tensor *const *feeds) {
    const td_graph *graph = &td_model_graph(signature->model)->ir;
    bool has_any = false;
    for (size_t i = 0; i < graph->node_count; i++)
        has_any |= slides(graph->nodes[i]);
    if (!has_any)
        return TD_OK;
    td_builder builder;
    td_builder_init(&builder, job);
    td_status status = td_build(&builder, size_first_run, &(first_run){signature, feeds});
    td_builder_clear(&builder);
    return status;
}

/* ---- Slices ---- */

int64_t td_tokens_kept_by(td_builder *builder, const td_node *slice, const td_shape *longer) {
    enum { DATA, STARTS, ENDS, AXES, STEPS };
    const td_shape *shape = &slice->inputs[DATA]->shape;
    const td_ints starts = td_sizing_ints(builder, slice, STARTS);
    const td_ints ends = td_sizing_ints(builder, slice, ENDS);
    const td_ints axes = td_sizing_ints(builder, slice, AXES);
    const td_ints steps = td_sizing_ints(builder, slice, STEPS);
    for (size_t i = 0; i < starts.count; i++) {
        const int axis =
            td_build_axis(builder, axes.count ? axes.items[i] : (int64_t)i, shape->rank);
        const int64_t start = starts.items[i];
        const bool reaches_end =
            ends.items[i] >= INT32_MAX && (!steps.count || steps.items[i] == 1);
        if (shape->sizes[axis] == longer->sizes[axis] || (reaches_end && start == 0))
            continue;
        const bool is_window =
            reaches_end && start < 0 && start >= -TD_MAX_ELEMENTS && starts.count == 1;
        return is_window ? -start : -1;
    }
    return 0;
}
