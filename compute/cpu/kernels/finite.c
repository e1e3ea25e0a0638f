/* The checks that refuse a run, before its commit, for a value that is not finite: the loss and
 * the gradients, what the optimizer would write, and the new values of other variables. */
#include "compute/core/kernel.h"
#include "compute/cpu/update.h"
#include "compute/ops/update_bound.h"

#include <string.h>

/* ---- Gradients ---- */

typedef struct {
    const td_optimizer_routines *loops;
    td_tiling tiles;
    double *sums; /* by tile */
} norm_work;

static void norm_tile(void *context, int64_t tile, void *scratch) {
    const norm_work *work = context;
    td_tile part = td_tile_at(&work->tiles, tile);
    const td_tensor *gradient = work->tiles.tensors[part.tensor];
    const void *data = td_element_at(gradient, part.first);
    double sum = NAN;
    if (gradient->dtype == TD_FLOAT32)
        sum = work->loops->sum_of_squares(data, part.count);
    /* The squares of finite float32 numbers may overflow too, but not in double. */
    if (!isfinite(sum)) {
        double *wide = scratch;
        td_convert(wide, TD_FLOAT64, data, gradient->dtype, (size_t)part.count);
        sum = 0;
        for (int64_t i = 0; i < part.count; i++)
            sum += wide[i] * wide[i];
    }
    work->sums[tile] = sum;
}

static size_t norm_workspace(td_call *call) {
    int64_t tiles = 0;
    for (size_t i = 1; i < call->input_count; i++)
        tiles += td_tile_count(td_input(call, i));
    return td_tiling_workspace(call) + ((size_t)tiles * sizeof(double));
}

static td_status gradient_norm(td_call *call) {
    double loss = td_tensor_double(td_input(call, 0), 0);
    if (!isfinite(loss))
        return TD_REFUSE(call, "the loss is not finite (%g), so the step was not taken", loss);
    norm_work work = {.loops = td_optimizer_loops(td_job_isa(call->job)),
                      .tiles =
                          td_cut_into_tiles(call, td_all_inputs(call) + 1, call->input_count - 1),
                      .sums = (void *)((char *)call->workspace + td_tiling_workspace(call))};
    const int64_t *first_tiles = work.tiles.first_tiles;
    TD_TRY(td_parallel(call->job, first_tiles[work.tiles.count], norm_tile, &work));
    double total = 0;
    for (size_t i = 0; i < work.tiles.count; i++) {
        for (int64_t tile = first_tiles[i]; tile < first_tiles[i + 1]; tile++)
            total += work.sums[tile];
        if (!isfinite(total))
            return TD_REFUSE(call, "the gradient of '%s' is not finite, so the step was not taken",
                             td_attr_strings(call->attrs, "names").items[i]);
    }
    *(double *)td_output(call, 0)->data = sqrt(total);
    return TD_OK;
}

/* ---- Old and new values ---- */

#define NO_FAULT SIZE_MAX

/* Tiles run in any order, and the first fault among the call's inputs is the one to report. */
static void note_fault(atomic_size_t *first, size_t input) {
    size_t known = *first;
    while (input < known && !atomic_compare_exchange_weak(first, &known, input))
        continue;
}

/* Compares at most a tile of elements, with room for twice as many doubles. Without `before`, no
 * value that is not finite is excused. */
static bool stops_being_finite(const td_job *job, td_dtype dtype, const void *before,
                               const void *after, int64_t count, double *room) {
    const void *floats = after;
    if (td_dtype_in(dtype, TD_HALVES)) {
        td_vector_convert(td_job_isa(job))->convert(room, TD_FLOAT32, after, dtype, (size_t)count);
        floats = room;
    }
    if (dtype != TD_FLOAT64 &&
        isfinite(td_optimizer_loops(td_job_isa(job))->sum_of_squares(floats, count)))
        return false;
    double *new_values = room;
    double *old_values = room + count;
    td_convert(new_values, TD_FLOAT64, after, dtype, (size_t)count);
    bool all_finite = true;
    for (int64_t i = 0; i < count; i++)
        all_finite &= isfinite(new_values[i]) != 0;
    if (all_finite || !before)
        return !all_finite;
    td_convert(old_values, TD_FLOAT64, before, dtype, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        if (td_stops_being_finite(old_values[i], new_values[i]))
            return true;
    return false;
}

typedef struct {
    const td_job *job;
    td_tiling tiles; /* of the new values, which the old ones follow */
    atomic_size_t fault;
} comparison;

static void compare_tile(void *context, int64_t tile, void *scratch) {
    comparison *work = context;
    td_tile part = td_tile_at(&work->tiles, tile);
    const td_tensor *after = work->tiles.tensors[part.tensor];
    const td_tensor *before = work->tiles.tensors[work->tiles.count + part.tensor];
    bool is_alike = before->dtype == after->dtype && td_shape_equal(&before->shape, &after->shape);
    if (stops_being_finite(work->job, after->dtype,
                           is_alike ? td_element_at(before, part.first) : NULL,
                           td_element_at(after, part.first), part.count, scratch))
        note_fault(&work->fault, part.tensor);
}

static td_status check_finite(td_call *call) {
    size_t count = call->input_count / 2;
    comparison work = {call->job, td_cut_into_tiles(call, td_all_inputs(call), count), NO_FAULT};
    TD_TRY(td_parallel(call->job, work.tiles.first_tiles[count], compare_tile, &work));
    return work.fault == NO_FAULT ? TD_OK
                                  : td_refuse_new_value(call->error, call->attrs, work.fault);
}

/* ---- An optimizer's update ---- */

typedef struct {
    const td_job *job;
    td_optimizer_step step;
    td_magnitudes known;
    td_tiling tiles; /* of dense gradients */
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
        if (stops_being_finite(work->job, operands[i]->dtype, td_element_at(operands[i], run.state),
                               copies[i], length, scratch->room))
            note_fault(&work->fault, first + i);
}

static double norm_of(const trial *work, const td_tensor *tensor, td_tile part) {
    return sqrtf(work->step.loops->sum_of_squares(td_element_at(tensor, part.first), part.count));
}

/* SGD's momentum and a decay that is added to the gradient have no bound of their own. Measuring
 * them is still cheaper than a trial. */
static bool measures_as_safe(const trial *work, td_tile part) {
    const td_optimizer_step *step = &work->step;
    td_tensor *const *operands = step->in.operands + (part.tensor * step->in.operands_each);
    if (step->in.settings.is_double || step->in.settings.has_master)
        return false;
    td_magnitudes most = work->known;
    if (step->rule.states == TD_SECOND_MOMENT)
        most.first_moment = norm_of(work, operands[TD_FIRST_MOMENT], part);
    if (step->rule.decay != 0)
        most.weight = norm_of(work, operands[TD_WEIGHTS], part);
    return td_update_stays_finite(&step->in.settings, &step->rule, most);
}

static void try_tile(void *context, int64_t tile, void *scratch) {
    trial *work = context;
    td_tile part = td_tile_at(&work->tiles, tile);
    if (!measures_as_safe(work, part))
        try_run(work, part.tensor, (td_update_run){part.first, part.first}, part.count, scratch);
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

static td_status check_update(td_call *call) {
    trial work = {.job = call->job, .step = td_optimizer_step_of(call), .fault = NO_FAULT};
    const td_update_inputs *in = &work.step.in;
    int64_t rows = in->ids ? td_tensor_count(in->ids) : 1;
    int64_t repeats = td_most_repeats(&in->settings, rows);
    double norm = td_tensor_double(in->factors[TD_GRADIENT_NORM], 0);
    work.known = td_known_magnitudes(&in->settings, norm, repeats);
    if (!work.step.is_due || td_update_stays_finite(&in->settings, &work.step.rule, work.known))
        return TD_OK;

    if (in->ids) {
        /* If each row could be taken `repeats` times over, any mix of that many can. */
        work.step.rule.rate *= (double)repeats;
        int64_t grain = TD_UPDATE_TILE_ELEMENTS / TD_MAX(td_row_width(in->gradients[0]), 16);
        TD_TRY(td_parallel_ranges(call->job, rows, TD_MAX(grain, 1), try_rows, &work));
    } else {
        work.tiles = td_cut_into_tiles(call, in->gradients, in->parameter_count);
        TD_TRY(td_parallel(call->job, work.tiles.first_tiles[work.tiles.count], try_tile, &work));
    }
    if (work.fault == NO_FAULT)
        return TD_OK;
    return td_refuse_update(call->error, call->attrs, work.fault / in->operands_each,
                            (int)(work.fault % in->operands_each));
}

static const td_kernel kernels[] = {
    {"GradientNorm", TD_ONLY(TD_FLOAT64), gradient_norm, .workspace = norm_workspace},
    {"CheckFinite", TD_ALL_DTYPES, check_finite, .workspace = td_tiling_workspace},
    {"CheckUpdate", TD_ONLY(TD_FLOAT64), check_update, .workspace = td_tiling_workspace},
    {"CheckUpdateRows", TD_ONLY(TD_FLOAT64), check_update},
};
TD_REGISTER_KERNELS(kernels);
