/* Lays out the arena by playing the steps through once, with an allocator of offsets (offsets.c)
 * in place of real memory. Each step takes room for its outputs and then for its workspace. It then
 * gives back the workspace, and each value that it was the last to read.
 *
 *     offset ^
 *            |          [work]
 *            |          [ b ---------------- d ]   d = Add(b, c) runs in place, over b
 *            | [ a ----------]  [ c ---------- ]   c takes the room that a left
 *            +-----------------------------------> time
 *              step 0   step 1  step 2   step 3
 *
 * The arena is as large as the highest offset that was ever taken. A run allocates it in one piece,
 * and nothing for each step. */
#include "compute/plan/arena_layout.h"

#include "compute/graph/builder/driver.h"
#include "compute/plan/offsets.h"

typedef struct {
    td_builder *builder;
    td_schedule *schedule;
    td_offsets offsets;
    bool *vacated; /* by value id: its memory was given back, or passed on to an output */
} layout;

static size_t bytes_of(const td_value *value) {
    return td_shape_bytes(&value->shape, value->dtype);
}

/* The arena value that output `position` may overwrite: this step is the last to read it, and reads
 * it through no other operand. */
static const td_home *reusable_input(const td_schedule *schedule, size_t step, size_t position) {
    const td_node *node = schedule->steps[step].node;
    if (!(node->op->flags & TD_OP_IN_PLACE) || position >= node->input_count ||
        !node->inputs[position] || node->input_count > TD_MAX_SLOTS)
        return NULL;
    const td_home *input = td_owning_home(schedule, node->inputs[position]);
    const td_value *output = node->outputs[position];
    for (size_t i = 0; i < node->input_count; i++)
        if (i != position && node->inputs[i] && td_owning_home(schedule, node->inputs[i]) == input)
            return NULL;
    bool fits = input->kind == TD_IN_ARENA && input->last_step == step &&
                input->value->dtype == output->dtype && bytes_of(input->value) == bytes_of(output);
    return fits ? input : NULL;
}

static void take_outputs(layout *arena, size_t step) {
    const td_node *node = arena->schedule->steps[step].node;
    for (size_t i = 0; i < node->output_count; i++) {
        td_home *home = node->outputs[i] ? &arena->schedule->homes[node->outputs[i]->id] : NULL;
        if (!home || home->kind != TD_IN_ARENA)
            continue;
        const td_home *input = reusable_input(arena->schedule, step, i);
        if (input) {
            home->offset = input->offset;
            arena->vacated[input->value->id] = true;
        } else {
            home->offset = td_offsets_take(&arena->offsets, bytes_of(home->value));
        }
    }
}

/* The size of a workspace may depend on the prepared state, so this sees to both. */
static void prepare_kernel(layout *arena, td_step *step) {
    td_builder *builder = arena->builder;
    td_call call = td_node_call(builder, step->node);
    td_build_check(builder, td_kernel_prepare(step->kernel, &call, &builder->arena));
    step->state = call.state;
    if (step->kernel->backend != builder->target.backend)
        return; /* A kernel that a GPU falls back on brings its own workspace. */
    for (size_t i = 0; i < step->node->input_count; i++)
        step->sizes_workspace |= td_node_leaves_open(step->node, i);
    if (step->sizes_workspace)
        return;
    size_t bytes = td_kernel_workspace(step->kernel, &call);
    step->workspace = td_offsets_take(&arena->offsets, bytes);
    td_offsets_give_back(&arena->offsets, step->workspace, bytes);
}

static void give_back_dead(layout *arena, size_t step, td_value *const *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const td_home *home = values[i] ? td_owning_home(arena->schedule, values[i]) : NULL;
        if (!home || home->kind != TD_IN_ARENA || home->last_step != step ||
            arena->vacated[home->value->id])
            continue;
        arena->vacated[home->value->id] = true;
        td_offsets_give_back(&arena->offsets, home->offset, bytes_of(home->value));
    }
}

void td_lay_out_arena(td_builder *builder, td_schedule *schedule) {
    layout arena = {
        .builder = builder,
        .schedule = schedule,
        .vacated = td_build_alloc(builder, schedule->graph->value_count, sizeof(bool)),
    };
    for (size_t i = 0; i < schedule->step_count; i++) {
        td_step *step = &schedule->steps[i];
        take_outputs(&arena, i);
        if (step->kernel)
            prepare_kernel(&arena, step);
        give_back_dead(&arena, i, step->node->inputs, td_node_operand_count(step->node));
        give_back_dead(&arena, i, step->node->outputs, step->node->output_count);
    }
    schedule->arena_bytes = arena.offsets.size;
}
