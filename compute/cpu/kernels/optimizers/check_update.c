/* Refuses an optimizer's update, before the commit, if it would leave a value that is not finite.
 *
 * The kernel shows that an update is safe in the cheapest of three ways that succeeds:
 *   1. from bounds on the magnitudes that are already known
 * (compute/ops/optimizers/update_bound.h);
 *   2. from bounds that it measures, a tile at a time;
 *   3. by a trial, which updates a copy of the tile and looks at the result.
 *
 * Nothing bounds SGD's momentum, or weights whose decay is added to the gradient, without reading
 * them. So the bound that was measured is kept in their storage's `magnitude_bound`, and each step
 * raises it by as much as the step could add. */
#include "compute/core/kernel.h"
#include "compute/cpu/kernels/optimizers/update.h"
#include "compute/graph/graph.h"
#include "compute/ops/optimizers/update_bound.h"

#include <string.h>

typedef struct {
    const td_job *job;
    td_optimizer_step step;
    td_magnitudes known;
    td_tiling tiles;         /* of dense gradients */
    td_magnitudes *measured; /* by tile */
    atomic_size_t fault;
} trial;

typedef struct {
    double operands[TD_MAX_OPERANDS][TD_UPDATE_TILE_ELEMENTS];
    double room[2 * TD_UPDATE_TILE_ELEMENTS];
} trial_scratch;
_Static_assert(sizeof(trial_scratch) <= TD_SCRATCH_BYTES, "a trial runs in a tile's scratch");

/* Updates a copy of at most a tile of one parameter's elements. */
static void try_run(trial *work, size_t parameter, td_update_run run, int64_t length,
                    trial_scratch *scratch) {
    const td_optimizer_step *step = &work->step;
    size_t first = parameter * step->in.operands_each;
    td_tensor *const *operands = step->in.operands + first;
    int states = step->rule.states;
    void *copies[TD_MAX_OPERANDS];
    for (int i = 0; i < TD_MAX_OPERANDS; i++)
        copies[i] = scratch->operands[i];
    for (int i = 0; i < states; i++)
        memcpy(copies[i], td_element_at(operands[i], run.state),
               (size_t)length * td_dtype_size(operands[i]->dtype));

    td_update_runs(step, copies, step->in.gradients[parameter]->data,
                   &(td_update_run){0, run.gradient}, 1, length);
    if (step->in.settings.has_master)
        step->converter->convert(copies[states], operands[states]->dtype, copies[TD_WEIGHTS],
                                 TD_FLOAT32, (size_t)length);

    for (size_t i = 0; i < step->in.operands_each; i++)
        if (td_any_stops_being_finite(work->job, operands[i]->dtype,
                                      td_element_at(operands[i], run.state), copies[i], length,
                                      scratch->room))
            td_note_fault(&work->fault, first + i);
}

static td_tensor *const *operands_of(const trial *work, size_t parameter) {
    return work->step.in.operands + (parameter * work->step.in.operands_each);
}

static bool is_safe(const trial *work, td_magnitudes most) {
    return td_update_stays_finite(&work->step.in.settings, &work->step.rule, most);
}

static bool has_momentum(const trial *work) {
    return work->step.rule.states == TD_SECOND_MOMENT;
}

static bool has_coupled_decay(const trial *work) {
    return work->step.rule.decay != 0;
}

static double recalled_bound(const td_tensor *state, double otherwise) {
    double bound = state->storage->magnitude_bound;
    return bound > 0 ? bound : otherwise;
}

static td_magnitudes recall(const trial *work, size_t parameter) {
    td_tensor *const *operands = operands_of(work, parameter);
    td_magnitudes most = work->known;
    if (has_momentum(work))
        most.first_moment = recalled_bound(operands[TD_FIRST_MOMENT], most.first_moment);
    if (has_coupled_decay(work))
        most.weight = recalled_bound(operands[TD_WEIGHTS], most.weight);
    return most;
}

/* A bound is kept only in storage that the trainer alone can change, which is so when the variable
 * and this run hold the only two references. */
static void keep_bound(const td_tensor *state, bool is_proved, double bound) {
    const double rounding = 1.0001;
    bool is_own = state->references <= 2 && state->storage->references == 1;
    state->storage->magnitude_bound = is_proved && is_own ? (bound * rounding) + FLT_MIN : 0;
}

/* The new bounds hold whether or not the step goes on to commit. */
static void remember(const trial *work, size_t parameter, td_magnitudes most) {
    td_tensor *const *operands = operands_of(work, parameter);
    td_update_terms terms = td_bound_terms(&work->step.rule, most);
    bool is_proved = is_safe(work, most);
    if (has_momentum(work))
        keep_bound(operands[TD_FIRST_MOMENT], is_proved, fmax(most.first_moment, terms.moment));
    if (has_coupled_decay(work))
        keep_bound(operands[TD_WEIGHTS], is_proved,
                   most.weight + (work->step.rule.rate * terms.direction));
}

/* A bound for some float32 elements, which is infinite if one of them is NaN. */
static double norm_of(const trial *work, const td_tensor *tensor, td_tile part) {
    float sum = work->step.loops->sum_of_squares(td_element_at(tensor, part.first), part.count);
    return isnan(sum) ? INFINITY : sqrt((double)sum + FLT_MIN);
}

static void try_tile(void *context, int64_t tile, void *scratch) {
    trial *work = context;
    td_tile part = td_tile_at(&work->tiles, tile);
    td_tensor *const *operands = operands_of(work, part.tensor);
    bool can_measure = !work->step.in.settings.is_double && !work->step.in.settings.has_master;
    td_magnitudes most = work->known;
    if (can_measure && has_momentum(work))
        most.first_moment = norm_of(work, operands[TD_FIRST_MOMENT], part);
    if (can_measure && has_coupled_decay(work))
        most.weight = norm_of(work, operands[TD_WEIGHTS], part);
    work->measured[tile] = most;
    if (!is_safe(work, most))
        try_run(work, part.tensor, (td_update_run){part.first, part.first}, part.count, scratch);
}

static td_magnitudes as_measured(const trial *work, size_t parameter) {
    const int64_t *first_tiles = work->tiles.first_tiles;
    td_magnitudes most = {.gradient = work->known.gradient};
    for (int64_t tile = first_tiles[parameter]; tile < first_tiles[parameter + 1]; tile++) {
        most.first_moment = fmax(most.first_moment, work->measured[tile].first_moment);
        most.weight = fmax(most.weight, work->measured[tile].weight);
    }
    return most;
}

static size_t trial_workspace(td_call *call) {
    td_update_inputs in = td_update_inputs_of(call, call->state);
    int64_t tiles = 0;
    for (size_t i = 0; i < in.parameter_count; i++)
        tiles += td_tile_count(in.gradients[i]);
    return td_tiling_workspace(call) + ((size_t)tiles * sizeof(td_magnitudes));
}

static td_status check_dense(td_call *call, trial *work) {
    size_t count = work->step.in.parameter_count;
    bool is_cleared = true;
    for (size_t i = 0; i < count && is_cleared; i++)
        is_cleared = is_safe(work, recall(work, i));
    if (!is_cleared) {
        work->tiles = td_cut_into_tiles(call, work->step.in.gradients, count);
        work->measured = (void *)((char *)call->workspace + td_tiling_workspace(call));
        TD_TRY(td_parallel(call->job, work->tiles.first_tiles[count], try_tile, work));
    }
    for (size_t i = 0; i < count; i++)
        remember(work, i, is_cleared ? recall(work, i) : as_measured(work, i));
    return TD_OK;
}

static void try_rows(void *context, int64_t first, int64_t end, void *scratch) {
    trial *work = context;
    const int64_t *ids = work->step.in.ids->data;
    int64_t width = td_row_width(work->step.in.gradients[0]);
    for (int64_t row = first; row < end && ids[row] >= 0; row++)
        for (int64_t at = 0; at < width; at += TD_UPDATE_TILE_ELEMENTS)
            try_run(work, 0, (td_update_run){(ids[row] * width) + at, (row * width) + at},
                    TD_MIN(width - at, TD_UPDATE_TILE_ELEMENTS), scratch);
}

static td_status check_rows(td_call *call, trial *work, int64_t repeats) {
    const td_update_inputs *in = &work->step.in;
    in->operands[TD_WEIGHTS]->storage->magnitude_bound = 0;
    if (is_safe(work, work->known))
        return TD_OK;
    /* Up to `repeats` rows may have one id. If each is safe at that many times the rate, then so
     * is any mix of them. */
    work->step.rule.rate *= (double)repeats;
    int64_t grain = TD_UPDATE_TILE_ELEMENTS / TD_MAX(td_row_width(in->gradients[0]), 16);
    return td_parallel_ranges(call->job, td_tensor_count(in->ids), TD_MAX(grain, 1), try_rows,
                              work);
}

static td_status check_update(td_call *call) {
    trial work = {.job = call->job, .step = td_optimizer_step_of(call), .fault = TD_NO_FAULT_FOUND};
    const td_update_inputs *in = &work.step.in;
    if (!work.step.is_due)
        return TD_OK;
    int64_t repeats = td_most_repeats(&in->settings, in->ids ? td_tensor_count(in->ids) : 1);
    double norm = td_tensor_double(in->factors[TD_GRADIENT_NORM], 0);
    work.known = td_known_magnitudes(&in->settings, norm, repeats);
    TD_TRY(in->ids ? check_rows(call, &work, repeats) : check_dense(call, &work));
    if (work.fault == TD_NO_FAULT_FOUND)
        return TD_OK;
    return td_refuse_update(call->error, call->node->attrs, work.fault / in->operands_each,
                            (int)(work.fault % in->operands_each));
}

static const td_kernel kernels[] = {
    {"CheckUpdate", TD_ONLY(TD_FLOAT64), check_update, TD_PREPARE_UPDATE,
     .workspace = trial_workspace},
    {"CheckUpdateRows", TD_ONLY(TD_FLOAT64), check_update, TD_PREPARE_UPDATE},
};
TD_REGISTER_KERNELS(kernels);
