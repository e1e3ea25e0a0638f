/* Turns a graph, whose nodes are already sorted, into steps, and gives each value a home.
 *
 * 1. Values are numbered again, so that those which passes dropped take no room in a run.
 * 2. Each node becomes a step, but for a view, whose output only names its input's memory. A node
 *    that can update variables in place is moved to the end, into the commit.
 * 3. A value lives from the step that writes it to the last that reads it, or a view of it.
 * 4. Temporaries, whose types and lifetimes are then known, share one arena (arena_layout.c).
 *
 *                          step 0   step 1   step 2 | commit    home
 *     x                    =====================    |           given
 *     w                    ================================     given
 *     a = MatMul(x, w)     ============             |           in the arena
 *     b = Reshape(a)                ===             |           viewed, in a
 *     c = Relu(b)                   =======================     in the arena, over a
 *     y = Add(c, x)                          ==============>    allocated, as an output
 *     w' = Sub(w, c)                                |   ===>    committed, over w
 */
#include "compute/plan/schedule.h"

#include "compute/core/device.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/arena_layout.h"

#define UNNUMBERED SIZE_MAX

typedef void value_visitor(td_value *value, void *context);

static void visit_list(td_value *const *values, size_t count, value_visitor *visit, void *context) {
    for (size_t i = 0; i < count; i++)
        if (values[i])
            visit(values[i], context);
}

static void visit_values(const td_graph *graph, value_visitor *visit, void *context) {
    visit_list(graph->inputs, graph->input_count, visit, context);
    for (size_t i = 0; i < graph->node_count; i++) {
        const td_node *node = graph->nodes[i];
        visit_list(node->inputs, td_node_operand_count(node), visit, context);
        visit_list(node->outputs, node->output_count, visit, context);
    }
    visit_list(graph->outputs, graph->output_count, visit, context);
    for (size_t i = 0; i < graph->update_count; i++)
        visit(graph->updates[i].value, context);
}

static void forget_id(td_value *value, void *context) {
    (void)context;
    value->id = UNNUMBERED;
}

static void assign_id(td_value *value, void *graph) {
    if (value->id == UNNUMBERED)
        value->id = ((td_graph *)graph)->value_count++;
}

static void note_stream(td_schedule *schedule, const td_tensor *constant) {
    if (!constant->storage || !constant->storage->on_device)
        return;
    const td_stream *stream = constant->storage->on_device->stream;
    if (!schedule->constants_stream)
        schedule->constants_stream = stream;
    schedule->has_constants_of_other_streams |= stream != schedule->constants_stream;
}

static void start_as_given(td_value *value, void *context) {
    td_schedule *schedule = context;
    schedule->homes[value->id] = (td_home){.kind = TD_GIVEN, .value = value, .base = value};
    if (value->constant)
        note_stream(schedule, value->constant);
}

static bool is_planned_view(const td_node *node) {
    return (node->op->flags & TD_OP_VIEW) && td_node_is_static(node);
}

static void start_outputs(td_schedule *schedule, const td_node *node) {
    td_home_kind kind = td_node_is_static(node) ? TD_IN_ARENA : TD_PRODUCED;
    if (is_planned_view(node))
        kind = TD_VIEWED;
    for (size_t i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        td_home *home = &schedule->homes[node->outputs[i]->id];
        home->kind = kind;
        if (kind == TD_VIEWED)
            home->base = schedule->homes[node->inputs[0]->id].base;
    }
}

/* Commits. */

/* Of one value. */
typedef struct {
    const td_value *target; /* of the update that takes it, if just one does */
    size_t takers;          /* updates and outputs */
    bool is_overwritten;    /* it is a variable that a commit step so far writes */
} commit_facts;

static bool overwrites(const td_node *node, size_t input) {
    return input < node->output_count && node->outputs[input];
}

/* Whether each output is only the update of the input in its own position, which is a variable. */
static bool only_updates_its_inputs(const commit_facts *facts, const td_node *node) {
    for (size_t i = 0; i < node->output_count; i++) {
        const td_value *output = node->outputs[i];
        if (!output)
            continue;
        if (output->use_count > 0 || facts[output->id].takers != 1 || i >= node->input_count ||
            facts[output->id].target != node->inputs[i] || node->inputs[i]->producer)
            return false;
    }
    return true;
}

static bool reads_overwritten(const td_schedule *schedule, const commit_facts *facts,
                              const td_value *input) {
    return input && facts[td_owning_home(schedule, input)->value->id].is_overwritten;
}

/* Whether a node can wait for the commit and write its variables in place. It must not read one
 * that an earlier commit step overwrites, nor read one of its own through a second operand. */
static bool can_commit(const td_schedule *schedule, commit_facts *facts, const td_node *node) {
    if (!(node->op->flags & TD_OP_IN_PLACE) || !td_node_is_static(node) ||
        node->output_count == 0 || !only_updates_its_inputs(facts, node))
        return false;
    for (size_t i = 0; i < node->input_count; i++)
        if (reads_overwritten(schedule, facts, node->inputs[i]))
            return false;
    for (size_t i = 0; i < node->input_count; i++)
        if (overwrites(node, i))
            facts[node->inputs[i]->id].is_overwritten = true;
    for (size_t i = 0; i < node->input_count; i++)
        if (!overwrites(node, i) && reads_overwritten(schedule, facts, node->inputs[i]))
            return false;
    return true;
}

/* Says for each node whether it is a commit step. */
static bool *find_commits(td_builder *builder, td_schedule *schedule) {
    const td_graph *graph = &builder->graph;
    bool *commits = td_build_alloc(builder, graph->node_count, sizeof *commits);
    if (graph->update_count == 0)
        return commits;
    commit_facts *facts = td_build_alloc(builder, graph->value_count, sizeof *facts);
    for (size_t i = 0; i < graph->output_count; i++)
        if (graph->outputs[i])
            facts[graph->outputs[i]->id].takers++;
    for (size_t i = 0; i < graph->update_count; i++) {
        facts[graph->updates[i].value->id].target = graph->updates[i].target;
        facts[graph->updates[i].value->id].takers++;
    }
    for (size_t i = 0; i < graph->node_count; i++) {
        const td_node *node = graph->nodes[i];
        commits[i] = can_commit(schedule, facts, node);
        for (size_t k = 0; commits[i] && k < node->output_count; k++)
            if (node->outputs[k]) {
                schedule->homes[node->outputs[k]->id].kind = TD_COMMITTED;
                schedule->homes[node->outputs[k]->id].base = node->inputs[k];
            }
    }
    return commits;
}

/* Steps. */

const td_kernel *td_kernel_for(td_builder *builder, const td_node *node) {
    const td_kernel *kernel = NULL;
    if (td_node_is_static(node) && !(node->op->flags & TD_OP_VIEW)) {
        td_call call = td_node_call(builder, node);
        td_build_check(builder, td_target_choose_kernel(&builder->target, &call, &kernel));
    }
    return kernel;
}

static void add_step(td_builder *builder, td_schedule *schedule, const td_node *node) {
    const td_kernel *kernel = td_kernel_for(builder, node);
    schedule->steps[schedule->step_count++] = (td_step){.node = node, .kernel = kernel};
    schedule->has_dynamic_steps |= !kernel;
    schedule->most_operands =
        TD_MAX(schedule->most_operands, td_node_operand_count(node) + node->output_count);
}

static void list_steps(td_builder *builder, td_schedule *schedule) {
    const td_graph *graph = &builder->graph;
    const bool *commits = find_commits(builder, schedule);
    schedule->steps = td_build_alloc(builder, graph->node_count, sizeof(td_step));
    for (size_t i = 0; i < graph->node_count; i++)
        if (!commits[i] && !is_planned_view(graph->nodes[i]))
            add_step(builder, schedule, graph->nodes[i]);
    schedule->first_commit = schedule->step_count;
    for (size_t i = 0; i < graph->node_count; i++)
        if (commits[i])
            add_step(builder, schedule, graph->nodes[i]);
}

/* Lifetimes. */

/* A value needs a tensor of its own if its reader may keep a reference to it. */
static void note_use(td_schedule *schedule, const td_value *value, size_t step, bool needs_tensor) {
    if (!value)
        return;
    td_home *owner = td_owning_home(schedule, value);
    schedule->homes[value->id].last_step = step;
    owner->last_step = step;
    if (!needs_tensor || owner->kind != TD_IN_ARENA)
        return;
    owner->kind = TD_ALLOCATED;
    size_t bytes = td_shape_bytes(&owner->value->shape, owner->value->dtype);
    schedule->allocated_bytes = TD_MIN(schedule->allocated_bytes + bytes, TD_MAX_WORKSPACE);
}

static void find_lifetimes(td_schedule *schedule) {
    const td_graph *graph = schedule->graph;
    for (size_t i = 0; i < schedule->step_count; i++) {
        const td_node *node = schedule->steps[i].node;
        for (size_t k = 0; k < td_node_operand_count(node); k++)
            note_use(schedule, node->inputs[k], i, !schedule->steps[i].kernel);
        for (size_t k = 0; k < node->output_count; k++)
            note_use(schedule, node->outputs[k], i, false);
    }
    for (size_t i = 0; i < graph->output_count; i++)
        note_use(schedule, graph->outputs[i], TD_END_OF_RUN, true);
    for (size_t i = 0; i < graph->update_count; i++)
        note_use(schedule, graph->updates[i].value, TD_END_OF_RUN, true);
}

void td_compile_schedule(td_builder *builder, bool optimized, td_schedule *schedule) {
    td_graph *graph = &builder->graph;
    graph->value_count = 0;
    visit_values(graph, forget_id, NULL);
    visit_values(graph, assign_id, graph);
    *schedule = (td_schedule){
        .graph = graph,
        .homes = td_build_alloc(builder, graph->value_count, sizeof(td_home)),
        .target = builder->target,
        .optimized = optimized,
    };
    visit_values(graph, start_as_given, schedule);
    for (size_t i = 0; i < graph->node_count; i++)
        start_outputs(schedule, graph->nodes[i]);
    list_steps(builder, schedule);
    find_lifetimes(schedule);
    td_lay_out_arena(builder, schedule);
}
