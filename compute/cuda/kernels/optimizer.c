/* The ops of compute/ops/optimizer.h. Their factors stay on the device, so the host never waits for
 * a gradient's norm. */
#include "compute/ops/optimizer.h"
#include "compute/core/rounding.h"
#include "compute/cuda/kernels/kernel.h"

#define RULE_BYTES ((size_t)td_round_up(sizeof(td_update_rule), TD_ALIGNMENT))

static void add_gradient(td_gradient_list *list, const td_tensor *gradient, int64_t tile_size) {
    int place = list->count++;
    list->gradients[place] = td_elements_of(gradient);
    list->sizes[place] = td_tensor_count(gradient);
    list->first_tiles[place + 1] =
        list->first_tiles[place] + td_divide_up(list->sizes[place], tile_size);
}

static size_t norm_workspace(td_call *call) {
    int64_t tiles = 0;
    for (size_t i = 1; i < call->input_count; i++)
        tiles += td_divide_up(td_tensor_count(td_input(call, i)), TD_NORM_TILE);
    return (size_t)tiles * sizeof(td_tile_sum);
}

static td_status gradient_norm(td_call *call) {
    td_total_work total = {call->workspace, 0, td_input(call, 0)->data, td_output(call, 0)->data,
                           td_alarm_for(call)};
    for (size_t next = 1; next < call->input_count;) {
        td_squares_work work = {.first_gradient = (int64_t)next - 1,
                                .sums = (td_tile_sum *)call->workspace + total.count};
        while (next < call->input_count && work.list.count < TD_TENSORS_PER_LAUNCH)
            add_gradient(&work.list, td_input(call, next++), TD_NORM_TILE);
        TD_LAUNCH(call, td_launch_squares, &work);
        total.count += work.list.first_tiles[work.list.count];
    }
    TD_LAUNCH(call, td_launch_total, &total);
    return TD_OK;
}

/* Leaves each state in its output, to be updated there, and the rule at the workspace's start. */
static td_status begin_update(td_call *call) {
    for (size_t i = 0; i < call->output_count; i++)
        TD_TRY(td_cuda_copy(call->job, td_output(call, i)->data, td_input(call, i)->data,
                            td_tensor_bytes(td_input(call, i))));
    size_t factors = call->input_count - TD_FACTOR_COUNT;
    td_rule_work work = {td_update_settings_of(call),
                         td_input(call, factors + TD_LEARNING_RATE)->data,
                         td_input(call, factors + TD_GRADIENT_SCALE)->data,
                         td_input(call, factors + TD_STEP_NUMBER)->data, call->workspace};
    TD_LAUNCH(call, td_launch_rule, &work);
    return TD_OK;
}

static size_t update_workspace(td_call *call) {
    (void)call;
    return RULE_BYTES;
}

static bool is_double(const td_call *call, size_t output) {
    return td_output(call, output)->dtype == TD_FLOAT64;
}

static td_status update(td_call *call) {
    TD_TRY(begin_update(call));
    size_t states = (size_t)td_update_states(call->attrs), end = call->output_count / states;
    for (size_t next = 0; next < end;) {
        td_update_work work = {call->workspace};
        bool doubles = is_double(call, next * states);
        for (; next < end && work.list.count < TD_TENSORS_PER_LAUNCH &&
               is_double(call, next * states) == doubles;
             next++) {
            for (size_t i = 0; i < states; i++)
                work.states[work.list.count][i] =
                    td_elements_of(td_output(call, (next * states) + i));
            add_gradient(&work.list, td_input(call, call->output_count + next), TD_UPDATE_TILE);
        }
        TD_LAUNCH(call, td_launch_update, &work);
    }
    return TD_OK;
}

static size_t rows_workspace(td_call *call) {
    return RULE_BYTES + td_cuda_sort_workspace(td_input(call, call->output_count + 1));
}

static td_status update_rows(td_call *call) {
    TD_TRY(begin_update(call));
    td_update_rows_work work = {call->workspace};
    for (size_t i = 0; i < call->output_count; i++)
        work.states[i] = td_elements_of(td_output(call, i));
    TD_TRY(td_cuda_sort_rows(call, td_input(call, call->output_count),
                             td_input(call, call->output_count + 1),
                             td_output(call, TD_WEIGHTS)->shape.sizes[0], TD_FOLD_SUM,
                             (char *)call->workspace + RULE_BYTES, &work.rows));
    TD_LAUNCH(call, td_launch_update_rows, &work);
    return TD_OK;
}

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("GradientNorm", TD_ONLY(TD_FLOAT64), gradient_norm, .workspace = norm_workspace),
    TD_CUDA_KERNEL("OptimizerUpdate", TD_ONLY(TD_FLOAT64), update, .workspace = update_workspace),
    TD_CUDA_KERNEL("OptimizerUpdateRows", TD_ONLY(TD_FLOAT64), update_rows,
                   .workspace = rows_workspace),
};
TD_REGISTER_CUDA_KERNELS(kernels);
