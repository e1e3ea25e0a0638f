#include "compute/plan/compile.h"

#include "compute/exec/executor/capture.h"
#include "compute/exec/executor/on_device.h"
#include "compute/graph/builder/driver.h"
#include "compute/passes/passes.h"
#include "compute/plan/check_updates.h"

td_status td_plan_create(td_job *job, td_plan **plan) {
    td_plan *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_plan){.references = 1};
    td_builder_init(&made->built, job);
    *plan = made;
    return TD_OK;
}

td_plan *td_plan_retain(td_plan *plan) {
    atomic_fetch_add_explicit(&plan->references, 1, memory_order_relaxed);
    return plan;
}

void td_plan_release(td_plan *plan) {
    if (!plan || atomic_fetch_sub(&plan->references, 1) != 1)
        return;
    td_captures_clear(plan->schedule.captures);
    td_derived_release(plan);
    td_builder_clear(&plan->built);
    td_free(plan);
}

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

/* Brings each urgent node forward, with all that it needs and the effects that come before it. */
static void hasten_urgent_nodes(td_builder *builder) {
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
        if (td_node_has_effects(node))
            node->sort_key = next_effect = TD_MIN(node->sort_key, next_effect);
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
    hasten_urgent_nodes(builder);
}

void td_compile(td_builder *builder, bool optimize, const td_plan_sharing *sharing,
                td_schedule *schedule) {
    td_compile_rewrite(builder, optimize);
    td_compile_constants(builder, sharing);
    td_compile_schedule(builder, optimize, schedule);
    if (sharing && builder->job->stream)
        td_captures_allow(builder, schedule, sharing->derived->account);
}

const td_kernel *td_kernel_for(td_builder *builder, const td_node *node) {
    const td_kernel *kernel = NULL;
    if (td_node_is_static(node) && !(node->op->flags & TD_OP_VIEW)) {
        td_call call = td_node_call(builder, node);
        td_build_check(builder, td_target_choose_kernel(&builder->target, &call, &kernel));
    }
    return kernel;
}
