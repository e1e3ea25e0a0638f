#include "compute/generate/decoder/trace.h"

#include "compute/core/schema.h"
#include "compute/generate/decoder/sliding_cache.h"
#include "compute/graph/builder/branches.h"
#include "compute/graph/builder/driver.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/nn/cached_attention.h"

#include <string.h>

/* A size that they give is affine if their operands are. */
#define KEEP_SIZES_AFFINE                                                                          \
    "Add|Cast|Concat|Gather|Identity|Reshape|Slice|Split|Squeeze|Sub|Unsqueeze"

/* The size of their result may not be affine, even if all that they are given is. */
#define CUT_OR_DIVIDE_SIZES "AveragePool|Conv|If|Loop|LpPool|MaxPool|Resize|Scan|Slice|Split"

/* These may go from position_ids into the step graph. Passes then see how a rotary embedding's
 * angles are made, and a table of position embeddings is read as it is stored. */
#define GO_INTO_STEP                                                                               \
    "Add|Cast|Concat|Cos|Gather|Identity|MatMul|Mul|Reshape|Sin|Squeeze|Transpose|Unsqueeze|"      \
    "com.microsoft.GatherBlockQuantized"

/* What these do follows from the shape of their result, so their sizes may be side values. */
#define SIZED_BY_RESULT "Expand|Reshape|Tile"

/* In float16 these round all that they read and give. The cache in blocks is float32, so that would
 * only cost time, and they are given float32 instead. */
#define ROUND_FOR_THE_CACHE "com.microsoft.GroupQueryAttention|com.microsoft.RotaryEmbedding"

/* A node of the loaded graph, with its operands and room for its outputs. */
typedef struct {
    td_trace *trace;
    const td_node *node;
    td_trace_value **operands, **outputs;
    size_t count; /* of operands */
    unsigned depends;
} visit;

void td_refuse_node(td_builder *builder, const td_node *node, const char *reason) {
    td_error_set(builder->error, "%s", reason);
    if (node)
        td_node_blame(node, builder->error);
    td_build_abort(builder, TD_UNSUPPORTED);
}

static td_trace_value *new_value(td_trace *trace, td_trace_value contents) {
    td_trace_value *value = td_build_alloc(trace->builder, 1, sizeof *value);
    *value = contents;
    return value;
}

static td_trace_value *static_value(td_trace *trace, td_value *value) {
    return new_value(trace, (td_trace_value){.probes = {value, value}, .in_step = value});
}

static bool is_side(const td_trace_value *value) {
    return value->depends && !(value->depends & TD_ON_TOKENS);
}

/* ---- Parameters ---- */

static td_value *parameter(td_builder *builder, td_dtype dtype, td_shape shape) {
    return td_parameter(builder, &(td_tensor){.dtype = dtype, .shape = shape});
}

/* A parameter has no producer, so its `position` is free to hold its place among the inputs. */
static void add_parameter(td_trace *trace, td_trace_value *value) {
    td_builder *builder = trace->builder;
    const size_t place = builder->graph.input_count;
    if (place >= trace->parameter_capacity) {
        td_trace_parameter *larger = td_build_alloc(builder, 2 * place, sizeof *larger);
        for (size_t i = 0; i < trace->parameter_capacity; i++)
            larger[i] = trace->parameters[i];
        trace->parameters = larger;
        trace->parameter_capacity = 2 * place;
    }
    value->in_step = parameter(builder, value->probes[0]->dtype, value->probes[0]->shape);
    value->in_step->position = place;
    trace->parameters[place].value = value;
}

const td_trace_parameter *td_trace_parameter_of(const td_trace *trace, const td_value *value) {
    if (value->producer || value->constant || value->position >= trace->parameter_capacity)
        return NULL;
    const td_trace_parameter *found = &trace->parameters[value->position];
    return found->value && found->value->in_step == value ? found : NULL;
}

static td_value *in_step(td_trace *trace, td_trace_value *value) {
    if (!value->in_step)
        add_parameter(trace, value);
    return value->in_step;
}

/* ---- Emitting a node ---- */

static bool is_sizing(const visit *v, size_t position) {
    return position < v->node->input_count && (td_input_slot(v->node, position)->flags & TD_SIZING);
}

static td_value **emit(const visit *v, td_value **operands) {
    td_builder *builder = v->trace->builder;
    td_value **outputs = td_build_alloc(builder, v->node->output_count, sizeof(td_value *));
    td_emit_without_sliding(builder, v->node, operands, outputs);
    for (size_t i = 0; i < v->node->output_count; i++)
        if (outputs[i] && (!outputs[i]->sized || outputs[i]->levels))
            td_refuse_node(builder, v->node, "the shape of its result depends on data");
    return outputs;
}

static td_value **probe_operands(const visit *v, int probe) {
    td_value **operands = td_build_alloc(v->trace->builder, v->count, sizeof(td_value *));
    for (size_t i = 0; i < v->count; i++)
        operands[i] = v->operands[i] ? v->operands[i]->probes[probe] : NULL;
    return operands;
}

static td_value **step_operands(const visit *v) {
    td_value **operands = probe_operands(v, 0);
    for (size_t i = 0; i < v->count; i++)
        if (v->operands[i] && !is_sizing(v, i))
            operands[i] = in_step(v->trace, v->operands[i]);
    return operands;
}

static void set_outputs(const visit *v, td_value **first, td_value **second, td_value **step) {
    for (size_t i = 0; i < v->node->output_count; i++)
        if (v->node->outputs[i])
            v->outputs[i] = new_value(v->trace, (td_trace_value){.depends = v->depends,
                                                                 .probes = {first[i], second[i]},
                                                                 .in_step = step ? step[i] : NULL});
}

/* ---- Nodes that do not read the tokens ---- */

static bool have_same_elements(const td_trace_value *value) {
    const td_value *a = value->probes[0], *b = value->probes[1];
    return a && b && td_is_readable_constant(a) && td_is_readable_constant(b) && !td_grows(value) &&
           memcmp(a->constant->data, b->constant->data, td_tensor_bytes(a->constant)) == 0;
}

/* Affine sizes that two probes agree on are the same for every length. */
static td_trace_value *as_affine(td_trace *trace, td_trace_value *value) {
    value->is_affine = true;
    return have_same_elements(value) ? static_value(trace, value->probes[0]) : value;
}

static bool keeps_sizes_affine(const visit *v) {
    for (size_t i = 0; i < v->count; i++) {
        const bool is_index = is_sizing(v, i) || (i > 0 && td_node_is(v->node, "Gather"));
        if (v->operands[i] && v->operands[i]->depends && (is_index || !v->operands[i]->is_affine))
            return false;
    }
    return td_is_one_of(v->node->op->name, KEEP_SIZES_AFFINE);
}

static bool counts_up_by_one(const visit *v, const td_trace_value *range) {
    const int64_t first = td_shape_count(&range->probes[0]->shape);
    const td_trace_value *step = v->operands[2];
    double delta = 0;
    return step && !step->depends && td_is_scalar(step->probes[0], &delta) && delta == 1 &&
           first > 0 && td_shape_count(&range->probes[1]->shape) >= first;
}

static bool makes_uneven(const visit *v, const td_trace_value *output) {
    bool has_varying_sizes = false;
    for (size_t i = 0; i < v->count; i++) {
        const td_trace_value *operand = v->operands[i];
        if (!operand || !operand->depends)
            continue;
        if (operand->is_uneven || (is_sizing(v, i) && !operand->is_affine))
            return true;
        has_varying_sizes |= is_sizing(v, i) || td_grows(operand);
    }
    if (td_node_is(v->node, "Range"))
        return !counts_up_by_one(v, output);
    return has_varying_sizes && td_is_one_of(v->node->op->name, CUT_OR_DIVIDE_SIZES);
}

static bool goes_into_step(const visit *v) {
    for (size_t i = 0; i < v->count; i++) {
        const td_trace_value *operand = v->operands[i];
        if (operand && operand->depends &&
            (!operand->in_step || td_trace_parameter_of(v->trace, operand->in_step) ||
             is_sizing(v, i)))
            return false;
    }
    return td_is_one_of(v->node->op->name, GO_INTO_STEP) &&
           !(td_node_is(v->node, "Gather") && td_attr_int(v->node->attrs, "axis") != 0);
}

static bool reads_shape(const td_node *node) {
    return td_node_is(node, "Shape") || td_node_is(node, "Size");
}

/* What all the operands that depend on anything follow, if they agree. */
static size_t commonly_followed(const visit *v) {
    const td_trace_value *last = NULL;
    for (size_t i = 0; i < v->count; i++) {
        if (!v->operands[i] || !v->operands[i]->depends)
            continue;
        if (last && last->follows != v->operands[i]->follows)
            return TD_FOLLOWS_SEVERAL;
        last = v->operands[i];
    }
    return last ? last->follows : TD_FOLLOWS_SEVERAL;
}

static void describe_side_output(const visit *v, td_trace_value **output) {
    const size_t follows = commonly_followed(v);
    (*output)->follows = follows;
    (*output)->flips_at = td_flip_position(v->node, probe_operands(v, 0), probe_operands(v, 1));
    (*output)->is_maximum = td_node_is(v->node, "ReduceMax");
    /* Long RoPE (see below) with both tables in one: the greatest position says which half. */
    if ((*output)->flips_at > 0 && v->operands[0]->is_maximum)
        v->trace->positions = TD_MIN(v->trace->positions, (*output)->flips_at);
    (*output)->is_uneven = !reads_shape(v->node) && makes_uneven(v, *output);
    if (reads_shape(v->node) ? !v->operands[0]->is_uneven : keeps_sizes_affine(v))
        *output = as_affine(v->trace, *output);
    if (!(*output)->depends && follows == TD_FOLLOWS_SEVERAL &&
        td_is_one_of(v->node->op->name, "Add|Sub"))
        v->trace->equates_lengths = v->node;
}

static void visit_side_node(const visit *v) {
    td_value **first = emit(v, probe_operands(v, 0));
    if (v->depends)
        set_outputs(v, first, emit(v, probe_operands(v, 1)),
                    goes_into_step(v) ? emit(v, step_operands(v)) : NULL);
    else
        set_outputs(v, first, first, first);
    td_builder *builder = v->trace->builder;
    td_side_node *side = td_build_alloc(builder, 1, sizeof *side);
    *side =
        (td_side_node){v->node, v->operands,
                       td_build_alloc(builder, v->node->output_count, sizeof(td_trace_value *))};
    for (size_t i = 0; i < v->node->output_count; i++)
        side->outputs[i] = v->outputs[i];
    TAILQ_INSERT_TAIL(&v->trace->side_nodes, side, link);
    for (size_t i = 0; v->depends && i < v->node->output_count; i++)
        if (v->outputs[i])
            describe_side_output(v, &v->outputs[i]);
}

/* Long RoPE has one table of angles for short sequences, and another for those that are longer.
 * Which one a token gets then depends on the tokens after it, and a cache that was made with the
 * first is useless with the second. So the positions end where the choice would change. */
static void settle_choice_of_tables(const visit *v) {
    if (!td_is_one_of(v->node->op->name, "If|Where") || v->node->output_count == 0)
        return;
    const td_trace_value *condition = v->operands[0];
    if (!condition || condition->flips_at == 0 || condition->probes[0]->shape.rank > 1)
        return;
    for (size_t i = 1; i < v->count; i++)
        if (v->operands[i] && v->operands[i]->depends)
            return;
    td_value *chosen = emit(v, probe_operands(v, 0))[0];
    if (!chosen || !td_dtype_in(chosen->dtype, TD_FLOATS) || td_shape_count(&chosen->shape) < 2)
        return;
    v->trace->positions = TD_MIN(v->trace->positions, condition->flips_at);
    v->operands[0] = static_value(v->trace, condition->probes[0]);
}

/* ---- Nodes that read the tokens ---- */

static void visit_shape(visit *v) {
    const size_t follows = v->operands[0]->follows;
    v->depends = follows == TD_FOLLOWS_ENCODER ? TD_ON_FEEDS : TD_ON_POSITION;
    set_outputs(v, emit(v, probe_operands(v, 0)), emit(v, probe_operands(v, 1)), NULL);
    v->outputs[0]->is_shape = true;
    v->outputs[0]->follows = follows;
    v->outputs[0] = as_affine(v->trace, v->outputs[0]);
}

/* The first growing operand on the tokens, or else any that grows, or NULL. */
static const td_trace_value *growing_operand(const visit *v) {
    const td_trace_value *found = NULL;
    for (size_t i = v->count; i-- > 0;)
        if (v->operands[i] && td_grows(v->operands[i]) && (!found || !is_side(v->operands[i])))
            found = v->operands[i];
    return found;
}

static size_t length_followed(const td_trace_value *growing) {
    if (!is_side(growing))
        return growing->follows;
    return growing->depends & TD_ON_POSITION ? TD_FOLLOWS_POSITION : TD_FOLLOWS_ENCODER;
}

static bool has_side_sizes(const visit *v) {
    for (size_t i = 0; i < v->count; i++)
        if (v->operands[i] && v->operands[i]->depends && is_sizing(v, i))
            return true;
    return false;
}

/* A slice along a growing axis may do nothing in the probes, and yet cut a longer value. The one
 * that is understood is a sliding window's, which keeps the last tokens for the next run. On a past
 * it does nothing, provided that the run before kept no more. */
static void visit_window_slice(const visit *v) {
    td_trace_value *data = v->operands[0];
    td_node sized = *v->node;
    sized.inputs = probe_operands(v, 0);
    const int64_t kept = td_tokens_kept_by(v->trace->builder, &sized, &data->probes[1]->shape);
    if (kept < 0)
        td_refuse_node(v->trace->builder, v->node, "it takes a part of the cache");
    if (kept > 0 && data->input) {
        data->most_read = data->most_read > 0 ? TD_MIN(data->most_read, kept) : kept;
        v->outputs[0] = data;
    } else if (kept > 0) {
        v->outputs[0] = new_value(v->trace, *data);
        v->outputs[0]->kept = kept;
    }
}

/* The op finds its tokens' place in the cache from `seqlens_k`. Here that is a constant, which
 * leaves the masks constant too, and the position is given apart. */
static td_value **group_query_operands(const visit *v) {
    td_builder *builder = v->trace->builder;
    const td_slot *slots = v->node->op->inputs;
    const int lengths = td_slot_find(slots, "seqlens_k"), ids = td_slot_find(slots, "position_ids");
    for (int probe = 0; probe < TD_PROBES; probe++) {
        double length = 0;
        if (!td_is_scalar(v->operands[lengths]->probes[probe], &length) ||
            length != (double)td_probe_pasts[probe])
            td_refuse_node(builder, v->node, "its seqlens_k is not the length of the past");
    }
    td_value **operands = step_operands(v);
    operands[lengths] = v->operands[lengths]->probes[0];
    if (!operands[ids])
        operands[ids] = builder->graph.inputs[TD_POSITION_PARAMETER];
    return operands;
}

static td_value **emit_into_step(const visit *v, td_value **operands) {
    td_builder *builder = v->trace->builder;
    if (!td_is_one_of(v->node->op->name, ROUND_FOR_THE_CACHE) || !operands[0] ||
        operands[0]->dtype != TD_FLOAT16)
        return emit(v, operands);
    for (size_t i = 0; i < v->count; i++)
        if (operands[i] && operands[i]->dtype == TD_FLOAT16)
            operands[i] = operands[i]->unrounded ? operands[i]->unrounded
                                                 : td_cast(builder, operands[i], TD_FLOAT32);
    td_value **outputs = emit(v, operands);
    for (size_t i = 0; i < v->node->output_count; i++) {
        td_value *wide = outputs[i];
        if (!wide)
            continue;
        outputs[i] = td_cast(builder, wide, TD_FLOAT16);
        outputs[i]->unrounded = wide;
    }
    return outputs;
}

static void visit_step_node(const visit *v) {
    td_builder *builder = v->trace->builder;
    const td_trace_value *growing = growing_operand(v);
    const bool is_group_query = td_node_is(v->node, "com.microsoft.GroupQueryAttention");
    if (has_side_sizes(v) && !is_group_query && !td_is_one_of(v->node->op->name, SIZED_BY_RESULT))
        td_refuse_node(builder, v->node, "its sizes depend on the position or on data");
    if (v->node->capture_count > 0)
        td_refuse_node(builder, v->node, "it runs a subgraph that only a run can choose or count");
    td_value **first =
        emit_into_step(v, is_group_query ? group_query_operands(v) : step_operands(v));
    set_outputs(v, first, growing || has_side_sizes(v) ? emit(v, probe_operands(v, 1)) : first,
                first);
    for (size_t i = 0; i < v->node->output_count; i++) {
        if (!v->outputs[i] || !td_grows(v->outputs[i]))
            continue;
        if (!growing)
            td_refuse_node(builder, v->node, "its result grows with the position");
        v->outputs[i]->follows = length_followed(growing);
    }
    if (growing && td_node_is(v->node, "Slice"))
        visit_window_slice(v);
}

/* ---- The walk ---- */

static void walk(td_trace *trace, const td_loaded_graph *graph, td_trace_value **values);

static void visit_inlined(const visit *v, const td_loaded_graph *graph) {
    const td_node *node = v->node;
    td_trace_value **inner =
        td_build_alloc(v->trace->builder, graph->ir.value_count, sizeof(td_trace_value *));
    for (size_t i = 0; i < TD_MIN(graph->ir.input_count, node->input_count); i++)
        inner[graph->ir.inputs[i]->id] = v->operands[i];
    for (size_t i = 0; i < graph->capture_count; i++)
        inner[graph->captures[i]->id] = v->operands[node->input_count + graph->first_capture + i];
    walk(v->trace, graph, inner);
    for (size_t i = 0; i < node->output_count; i++)
        v->outputs[i] = inner[graph->ir.outputs[i]->id];
}

static bool only_passes_on(const visit *v) {
    return td_node_is(v->node, "Identity") || (td_node_is(v->node, "Concat") && v->count == 1);
}

static void visit_node(visit *v) {
    settle_choice_of_tables(v);
    const td_trace_value *first = v->count > 0 ? v->operands[0] : NULL;
    const td_loaded_graph *inlined =
        td_inlined_graph(v->node, first && !first->depends ? first->in_step : NULL);
    if (inlined) {
        visit_inlined(v, inlined);
        return;
    }
    if (first && only_passes_on(v)) {
        v->outputs[0] = v->operands[0];
        return;
    }
    for (size_t i = 0; i < v->count; i++) {
        if (v->operands[i] && v->operands[i]->kept)
            td_refuse_node(v->trace->builder, v->node, "it reads a part of the cache");
        /* CastLike reads only a dtype. */
        if (i == 1 && v->operands[i] && td_node_is(v->node, "CastLike"))
            v->operands[i] = static_value(
                v->trace, td_scalar(v->trace->builder, v->operands[i]->probes[0]->dtype, 0));
        v->depends |= v->operands[i] ? v->operands[i]->depends : 0;
    }
    if (!(v->depends & TD_ON_TOKENS))
        visit_side_node(v);
    else if (reads_shape(v->node))
        visit_shape(v);
    else
        visit_step_node(v);
}

/* `values` is by id. Loading has bounded how deep graphs nest. */
static void walk(td_trace *trace, const td_loaded_graph *graph, td_trace_value **values) {
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        visit v = {trace, node, .count = td_node_operand_count(node)};
        v.operands =
            td_build_alloc(trace->builder, v.count + node->output_count, sizeof(td_trace_value *));
        v.outputs = v.operands + v.count;
        for (size_t k = 0; k < v.count; k++)
            v.operands[k] = node->inputs[k] ? values[node->inputs[k]->id] : NULL;
        visit_node(&v);
        for (size_t k = 0; k < node->output_count; k++)
            if (node->outputs[k])
                values[node->outputs[k]->id] = v.outputs[k];
    }
}

/* ---- The graph's inputs ---- */

static td_value *like(td_builder *builder, size_t fixed_parameter, const td_value *model) {
    td_value *value = builder->graph.inputs[fixed_parameter];
    return td_cast(builder, td_reshape(builder, value, model->shape), model->dtype);
}

static td_trace_value *trace_input(td_trace *trace, size_t index) {
    td_builder *builder = trace->builder;
    const td_decoder_input *input = &trace->signature->inputs[index];
    td_trace_value *value = new_value(trace, (td_trace_value){.input = input, .follows = index});
    for (int probe = 0; probe < TD_PROBES; probe++)
        value->probes[probe] = td_probe_input(builder, input, probe);
    switch (input->role) {
    case TD_TOKEN_IDS:
        value->depends = TD_ON_TOKENS;
        value->in_step = like(builder, TD_TOKEN_PARAMETER, value->probes[0]);
        value->probes[0] = value->probes[1] = value->in_step;
        return value;
    case TD_PAST:
        value->depends = TD_ON_TOKENS;
        add_parameter(trace, value);
        return value;
    case TD_POSITIONS:
        value->in_step = like(builder, TD_POSITION_PARAMETER, value->probes[0]);
        value->depends = TD_ON_POSITION;
        return value;
    case TD_ATTENTION_MASK:
        value->depends = TD_ON_POSITION;
        return value;
    case TD_FED:
    case TD_ENCODER_PAST:
        value->depends = TD_ON_FEEDS;
        return value;
    default:
        return static_value(trace, value->probes[0]);
    }
}

static td_trace_value *output_named(const td_loaded_graph *graph, td_trace_value **values,
                                    const char *name) {
    return values[((const td_value *)td_map_get(&graph->names, name))->id];
}

static void pair_with_present(td_trace *trace, const td_trace_value *past,
                              td_trace_value *present) {
    trace->parameters[past->in_step->position].present = present;
    if (past->most_read > 0 && (present->kept == 0 || present->kept > past->most_read))
        td_refuse_node(trace->builder, NULL, "it reads less of a past than the present keeps");
    if (present->kept > 0 && trace->equates_lengths)
        td_refuse_node(trace->builder, trace->equates_lengths,
                       "it counts the tokens that the cache has dropped");
}

void td_trace_decoder(td_builder *builder, const td_signature *signature, td_trace *trace) {
    const td_loaded_graph *graph = td_model_graph(signature->model);
    *trace = (td_trace){.builder = builder, .signature = signature, .positions = INT64_MAX};
    TAILQ_INIT(&trace->side_nodes);
    parameter(builder, TD_INT64, TD_SHAPE(1, 1));
    parameter(builder, TD_INT64, TD_SHAPE(1, 1));
    parameter(builder, TD_UINT8, TD_SHAPE(sizeof(td_token_row)));
    builder->random = parameter(builder, TD_INT64, TD_SHAPE(2));

    td_trace_value **values =
        td_build_alloc(builder, graph->ir.value_count, sizeof(td_trace_value *));
    for (size_t i = 0; i < signature->input_count; i++)
        values[i] = trace_input(trace, i);
    for (size_t i = 0; i < graph->variable_count; i++)
        values[graph->variables[i]->id] =
            static_value(trace, td_decoder_variable(builder, signature, graph->variables[i]->name));
    walk(trace, graph, values);

    for (size_t i = 0; i < signature->input_count; i++)
        if (signature->inputs[i].role == TD_PAST)
            pair_with_present(trace, values[i],
                              output_named(graph, values, signature->inputs[i].present));
    const td_trace_value *logits = output_named(graph, values, TD_LOGITS);
    if (!logits || !(logits->depends & TD_ON_TOKENS) || logits->kept ||
        td_shape_count(&logits->in_step->shape) != signature->vocabulary)
        td_refuse_node(builder, NULL, "the logits are not those of the one token");
    td_value *wide = logits->in_step->unrounded ? logits->in_step->unrounded : logits->in_step;
    trace->logits =
        td_reshape(builder, td_cast(builder, wide, TD_FLOAT32), TD_SHAPE(signature->vocabulary));
}
