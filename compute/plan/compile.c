#include "compute/plan/compile.h"

#include "compute/graph/builder/driver.h"
#include "compute/passes/passes.h"
#include "compute/plan/check_updates.h"
#include "compute/plan/constants.h"
#include "compute/plan/recompute.h"
#include "compute/plan/schedule.h"

/* An output that is row-sparse leaves the plan as such, and is never made dense for it. */
static void keep_outputs_sparse(td_builder *builder) {
    td_graph *graph = &builder->graph;
    bool changed = false;
    for (size_t i = 0; i < graph->output_count; i++) {
        const td_node *node = td_produced_by(graph->outputs[i], "FromRows");
        if (!node)
            continue;
        td_builder_emit_for(builder, node, NULL);
        graph->outputs[i] = td_as_row_sparse(builder, node);
        changed = true;
    }
    if (changed)
        td_builder_tidy(builder);
}

/* The id of the first node of the backward pass that needs a node of a loss's chunk, or SIZE_MAX.
 * The sort keys of the later nodes of chunks hold the same. */
static size_t first_backward_reader(const td_node *node) {
    size_t first = SIZE_MAX;
    for (size_t i = 0; i < node->output_count; i++)
        for (size_t k = 0; node->outputs[i] && k < node->outputs[i]->use_count; k++) {
            const td_node *reader = node->outputs[i]->uses[k].node;
            if (reader->phase != TD_FORWARD)
                first = TD_MIN(first, reader->sort_key);
        }
    return first;
}

/* Delays each chunk of a loss until its gradient is computed, so that its logits live only briefly.
 * Whatever reads the loss is delayed with it, and effects keep their order. */
static void move_loss_chunks_to_gradients(td_builder *builder) {
    const td_graph *graph = &builder->graph;
    bool has_chunks = false;
    for (size_t i = graph->node_count; i-- > 0;)
        if (graph->nodes[i]->phase == TD_LOSS_CHUNK) {
            graph->nodes[i]->sort_key = first_backward_reader(graph->nodes[i]);
            has_chunks = true;
        }
    if (!has_chunks)
        return;
    for (size_t i = 0, last_effect = 0; i < graph->node_count; i++) {
        td_node *node = graph->nodes[i];
        node->sort_key = node->sort_key == SIZE_MAX ? i : node->sort_key;
        for (size_t k = 0; k < td_node_operand_count(node); k++)
            if (node->inputs[k] && node->inputs[k]->producer)
                node->sort_key = TD_MAX(node->sort_key, node->inputs[k]->producer->sort_key);
        if (td_node_has_effects(node))
            last_effect = node->sort_key = TD_MAX(node->sort_key, last_effect);
    }
    td_builder_tidy(builder);
}

/* Brings each urgent node forward, with all that it needs and the effects that come before it. An
 * urgent node's sort key is its index, and any other node's is that of the first urgent node that
 * must follow it, or else the largest. */
static void move_urgent_nodes_forward(td_builder *builder) {
    const td_graph *graph = &builder->graph;
    size_t end = graph->node_count, next_effect = SIZE_MAX;
    while (end > 0 && !(graph->nodes[end - 1]->op->flags & TD_OP_URGENT))
        end--;
    if (end == 0)
        return;
    for (size_t i = 0; i < graph->node_count; i++)
        graph->nodes[i]->sort_key = graph->nodes[i]->op->flags & TD_OP_URGENT ? i : SIZE_MAX;
    for (size_t i = end; i-- > 0;) {
        td_node *node = graph->nodes[i];
        if (td_node_has_effects(node)) {
            node->sort_key = TD_MIN(node->sort_key, next_effect);
            next_effect = node->sort_key;
        }
        for (size_t k = 0; k < td_node_operand_count(node); k++) {
            td_node *needed = node->inputs[k] ? node->inputs[k]->producer : NULL;
            if (needed)
                needed->sort_key = TD_MIN(needed->sort_key, node->sort_key);
        }
    }
    td_builder_tidy(builder);
}

void td_compile_rewrite(td_builder *builder, bool optimize) {
    if (optimize)
        td_run_passes(builder, TD_SIMPLIFY);
    while (td_expand_late(builder)) {
        td_builder_tidy(builder);
        if (optimize)
            td_run_passes(builder, TD_SIMPLIFY);
    }
    keep_outputs_sparse(builder);
    td_check_updates_are_finite(builder);
    if (optimize)
        td_run_passes(builder, TD_FUSE);
    move_loss_chunks_to_gradients(builder);
    move_urgent_nodes_forward(builder);
}

void td_compile(td_builder *builder, bool optimize, const td_plan_sharing *sharing,
                td_schedule *schedule) {
    if (!builder->is_rewritten)
        td_compile_rewrite(builder, optimize);
    td_compile_constants(builder, sharing);
    size_t saved_bytes = td_recompute_activations(builder, builder->recompute_level);
    td_compile_schedule(builder, optimize, schedule);
    schedule->saved_bytes = saved_bytes;
    schedule->is_cached = sharing != NULL;
    if (sharing && td_target_placement(&builder->target) == TD_ON_DEVICE) {
        schedule->stream_slots = td_build_alloc(builder, 1, sizeof(td_stream_slots));
        schedule->stream_slots->account = sharing->table->account;
    }
}
