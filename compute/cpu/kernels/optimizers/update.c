#include "compute/cpu/kernels/optimizers/update.h"

#include "compute/ops/optimizers/update_bound.h"

size_t td_tiling_workspace(td_call *call) {
    return (call->input_count + 1) * sizeof(int64_t);
}

td_tiling td_cut_into_tiles(td_call *call, td_tensor *const *tensors, size_t count) {
    int64_t *first_tiles = call->workspace;
    first_tiles[0] = 0;
    for (size_t i = 0; i < count; i++)
        first_tiles[i + 1] = first_tiles[i] + td_tile_count(tensors[i]);
    return (td_tiling){tensors, count, first_tiles};
}

td_tile td_tile_at(const td_tiling *tiles, int64_t tile) {
    size_t low = 0;
    size_t high = tiles->count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (tiles->first_tiles[middle] <= tile)
            low = middle;
        else
            high = middle;
    }
    int64_t first = (tile - tiles->first_tiles[low]) * TD_UPDATE_TILE_ELEMENTS;
    int64_t left = td_tensor_count(tiles->tensors[low]) - first;
    return (td_tile){low, first, TD_MIN(left, TD_UPDATE_TILE_ELEMENTS)};
}

td_status td_prepare_update(td_call *call, void *state) {
    td_update_settings *settings = state;
    *settings = td_update_settings_of(call);
    return TD_OK;
}

td_optimizer_step td_optimizer_step_of(td_call *call) {
    td_update_inputs in = td_update_inputs_of(call, call->state);
    double learning_rate = td_tensor_double(in.factors[TD_LEARNING_RATE], 0);
    double scale = td_tensor_double(in.factors[TD_GRADIENT_SCALE], 0);
    int64_t number = td_tensor_int(in.factors[TD_STEP_NUMBER], 0);
    return (td_optimizer_step){
        .in = in,
        .rule = td_update_rule_for(&in.settings, learning_rate, scale, TD_MAX(number, 1)),
        .is_due = number > 0,
        .loops = td_optimizer_loops(td_job_isa(call->job)),
        .converter = td_vector_convert(td_job_isa(call->job))};
}

static void update_doubles(const td_update_rule *rule, double *const *states,
                           const double *gradient, int64_t count) {
    double *w = states[TD_WEIGHTS], *m = states[TD_FIRST_MOMENT], *v = states[TD_SECOND_MOMENT];
    for (int64_t i = 0; i < count; i++) {
        double g = (rule->scale * gradient[i]) + (rule->decay != 0 ? rule->decay * w[i] : 0);
        double direction = g;
        if (rule->states > TD_FIRST_MOMENT) {
            m[i] = (rule->first_keep * m[i]) + (rule->first_gain * g);
            direction = rule->nesterov ? g + (rule->first_keep * m[i]) : m[i];
        }
        if (rule->states > TD_SECOND_MOMENT) {
            double square = v[i] = (rule->second_keep * v[i]) + ((1 - rule->second_keep) * g * g);
            if (rule->states > TD_PEAK_MOMENT)
                square = states[TD_PEAK_MOMENT][i] = fmax(states[TD_PEAK_MOMENT][i], square);
            direction /= (rule->root_gain * sqrt(square)) + rule->epsilon;
        }
        w[i] = (rule->shrink * w[i]) - (rule->rate * direction);
    }
}

void td_update_runs(const td_optimizer_step *step, void *const *states, const void *gradient,
                    const td_update_run *runs, int64_t count, int64_t length) {
    if (!step->in.settings.is_double) {
        float *floats[TD_MAX_STATES] = {0};
        for (int i = 0; i < step->rule.states; i++)
            floats[i] = states[i];
        step->loops->update(&step->rule, floats, gradient, runs, count, length);
        return;
    }
    for (const td_update_run *run = runs; run < runs + count; run++) {
        double *doubles[TD_MAX_STATES] = {[TD_WEIGHTS] = (double *)states[TD_WEIGHTS] + run->state};
        for (int i = TD_FIRST_MOMENT; i < step->rule.states; i++)
            doubles[i] = (double *)states[i] + run->state;
        update_doubles(&step->rule, doubles, (const double *)gradient + run->gradient, length);
    }
}

void td_note_fault(atomic_size_t *first, size_t input) {
    size_t known = *first;
    while (input < known && !atomic_compare_exchange_weak(first, &known, input))
        continue;
}

bool td_any_stops_being_finite(const td_job *job, td_dtype dtype, const void *before,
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
