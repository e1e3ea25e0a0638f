/* Orders a graph's steps, and decides where each of its values lives. */
#include "compute/core/device.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/compile.h"
#include "compute/plan/offsets.h"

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

static void start_place(td_value *value, void *schedule) {
    const td_storage *storage = value->constant ? value->constant->storage : NULL;
    if (storage && storage->on_device &&
        storage->on_device->stream != ((td_schedule *)schedule)->stream)
        ((td_schedule *)schedule)->stream = NULL;
    ((td_schedule *)schedule)->places[value->id] =
        (td_place){.home = TD_GIVEN, .value = value, .base = value};
}

static void start_outputs(td_schedule *schedule, const td_node *node) {
    bool is_static = td_node_is_static(node);
    bool is_view = is_static && (node->op->flags & TD_OP_VIEW);
    for (size_t i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        td_place *place = &schedule->places[node->outputs[i]->id];
        place->home = is_view ? TD_VIEWED : is_static ? TD_IN_ARENA : TD_PRODUCED;
        if (is_view)
            place->base = schedule->places[node->inputs[0]->id].base;
    }
}

static td_place *memory_of(const td_schedule *schedule, const td_value *value) {
    td_place *place = &schedule->places[value->id];
    return place->home == TD_VIEWED ? &schedule->places[place->base->id] : place;
}

typedef struct {
    const td_value *target; /* of the one update that takes this value */
    size_t takers;          /* updates and outputs */
    bool overwritten;
} commit_facts;

/* Whether a node can wait for the commit and write its variables in place: nothing else may see its
 * outputs, and it may read no variable that is already overwritten by then. */
static bool can_commit(const td_schedule *schedule, commit_facts *facts, const td_node *node) {
    if (!(node->op->flags & TD_OP_IN_PLACE) || !td_node_is_static(node) || node->output_count == 0)
        return false;
    for (size_t i = 0; i < node->output_count; i++) {
        const td_value *output = node->outputs[i];
        if (output &&
            (output->use_count > 0 || facts[output->id].takers != 1 || i >= node->input_count ||
             facts[output->id].target != node->inputs[i] || node->inputs[i]->producer))
            return false;
    }
    bool clear = true;
    for (size_t i = 0; i < node->input_count; i++)
        clear &=
            !node->inputs[i] || !facts[memory_of(schedule, node->inputs[i])->value->id].overwritten;
    if (!clear)
        return false;
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            facts[node->inputs[i]->id].overwritten = true;
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && (i >= node->output_count || !node->outputs[i]))
            clear &= !facts[memory_of(schedule, node->inputs[i])->value->id].overwritten;
    return clear;
}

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
                schedule->places[node->outputs[k]->id].home = TD_COMMITTED;
                schedule->places[node->outputs[k]->id].base = node->inputs[k];
            }
    }
    return commits;
}

static void order_steps(td_builder *builder, td_schedule *schedule) {
    const td_graph *graph = &builder->graph;
    const bool *commits = find_commits(builder, schedule);
    schedule->steps = td_build_alloc(builder, graph->node_count, sizeof(td_step));
    for (int committing = 0; committing <= 1; committing++) {
        schedule->first_commit = schedule->step_count;
        for (size_t i = 0; i < graph->node_count; i++) {
            const td_node *node = graph->nodes[i];
            if (commits[i] != committing ||
                ((node->op->flags & TD_OP_VIEW) && td_node_is_static(node)))
                continue;
            schedule->steps[schedule->step_count++] = (td_step){node, td_kernel_for(builder, node)};
            schedule->most_operands =
                TD_MAX(schedule->most_operands, td_node_operand_count(node) + node->output_count);
        }
    }
}

static void note_use(td_schedule *schedule, const td_value *value, size_t step, bool leaves_plan) {
    if (!value)
        return;
    td_place *memory = memory_of(schedule, value);
    memory->last_step = schedule->places[value->id].last_step = step;
    if (leaves_plan && memory->home == TD_IN_ARENA)
        memory->home = TD_ALLOCATED;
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
        note_use(schedule, graph->outputs[i], SIZE_MAX, true);
    for (size_t i = 0; i < graph->update_count; i++)
        note_use(schedule, graph->updates[i].value, SIZE_MAX, true);
}

static size_t bytes_of(const td_value *value) {
    return (size_t)td_shape_count(&value->shape) * td_dtype_size(value->dtype);
}

typedef struct {
    td_schedule *schedule;
    td_offsets offsets;
    bool *vacated; /* by value id: its memory was given back, or passed on to an output */
} placer;

/* The arena value that output `position` may overwrite: this step is the last to read it, and reads
 * it through no other operand. */
static const td_place *reusable_input(const placer *p, size_t step, size_t position) {
    const td_node *node = p->schedule->steps[step].node;
    if (!(node->op->flags & TD_OP_IN_PLACE) || position >= node->input_count ||
        !node->inputs[position] || node->input_count > TD_MAX_SLOTS)
        return NULL;
    const td_place *input = memory_of(p->schedule, node->inputs[position]);
    const td_value *output = node->outputs[position];
    for (size_t i = 0; i < node->input_count; i++)
        if (i != position && node->inputs[i] && memory_of(p->schedule, node->inputs[i]) == input)
            return NULL;
    bool fits = input->home == TD_IN_ARENA && input->last_step == step &&
                input->value->dtype == output->dtype && bytes_of(input->value) == bytes_of(output);
    return fits ? input : NULL;
}

static void vacate_after(placer *p, size_t step, td_value *const *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const td_place *place = values[i] ? memory_of(p->schedule, values[i]) : NULL;
        if (!place || place->home != TD_IN_ARENA || place->last_step != step ||
            p->vacated[place->value->id])
            continue;
        p->vacated[place->value->id] = true;
        td_offsets_give_back(&p->offsets, place->offset, bytes_of(place->value));
    }
}

static void prepare_step(td_builder *builder, placer *p, td_step *step) {
    td_call call = td_node_call(builder, step->node);
    call.node = step->node;
    td_build_check(builder, td_kernel_prepare(step->kernel, &call, &builder->arena));
    step->state = call.state;
    if (step->kernel->backend != builder->target.backend)
        return; /* A kernel that a GPU falls back on brings its own workspace. */
    for (size_t i = 0; i < step->node->input_count; i++)
        step->is_open |= td_node_leaves_open(step->node, i);
    if (step->is_open)
        return;
    size_t bytes = td_kernel_workspace(step->kernel, &call);
    step->workspace = td_offsets_take(&p->offsets, bytes);
    td_offsets_give_back(&p->offsets, step->workspace, bytes);
}

static void place_step(td_builder *builder, placer *p, size_t index) {
    td_step *step = &p->schedule->steps[index];
    const td_node *node = step->node;
    for (size_t i = 0; i < node->output_count; i++) {
        td_place *place = node->outputs[i] ? &p->schedule->places[node->outputs[i]->id] : NULL;
        if (!place || place->home != TD_IN_ARENA)
            continue;
        const td_place *input = reusable_input(p, index, i);
        if (input)
            p->vacated[input->value->id] = true;
        place->offset =
            input ? input->offset : td_offsets_take(&p->offsets, bytes_of(place->value));
    }
    if (step->kernel)
        prepare_step(builder, p, step);
    vacate_after(p, index, node->inputs, td_node_operand_count(node));
    vacate_after(p, index, node->outputs, node->output_count);
}

void td_compile_schedule(td_builder *builder, bool optimized, td_schedule *schedule) {
    td_graph *graph = &builder->graph;
    graph->value_count = 0;
    visit_values(graph, forget_id, NULL);
    visit_values(graph, assign_id, graph);
    *schedule = (td_schedule){
        .graph = graph,
        .places = td_build_alloc(builder, graph->value_count, sizeof(td_place)),
        .target = builder->target,
        .optimized = optimized,
        .stream = builder->job->stream,
    };
    visit_values(graph, start_place, schedule);
    for (size_t i = 0; i < graph->node_count; i++)
        start_outputs(schedule, graph->nodes[i]);
    order_steps(builder, schedule);
    find_lifetimes(schedule);
    placer p = {schedule, .vacated = td_build_alloc(builder, graph->value_count, sizeof(bool))};
    for (size_t i = 0; i < schedule->step_count; i++)
        place_step(builder, &p, i);
    schedule->arena_bytes = p.offsets.size;
}
