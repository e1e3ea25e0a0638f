/* The ops of compute/ops/optimizers/optimizer.h. Their factors stay on the device, so the host
 * never waits for a gradient's norm. */
#include "compute/ops/optimizers/optimizer.h"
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
                           td_error_sink_for(call)};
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

static td_status check_finite(td_call *call) {
    size_t count = call->input_count / 2;
    for (size_t next = 0; next < count;) {
        td_finite_work work = {.first_variable = (int64_t)next, .errors = td_error_sink_for(call)};
        for (; next < count && work.list.count < TD_TENSORS_PER_LAUNCH; next++) {
            const td_tensor *after = td_input(call, next), *before = td_input(call, count + next);
            if (before->dtype == after->dtype && td_shape_equal(&before->shape, &after->shape))
                work.old[work.list.count] = td_elements_of(before);
            add_gradient(&work.list, after, TD_UPDATE_TILE);
        }
        TD_LAUNCH(call, td_launch_finite, &work);
    }
    return TD_OK;
}

static td_status prepare_update(td_call *call, void *state) {
    *(td_update_settings *)state = td_update_settings_of(call);
    return TD_OK;
}

static td_update_inputs inputs_of(td_call *call) {
    return td_update_inputs_of(call, call->state);
}

/* A check is an update without outputs. */
static bool is_trial(const td_call *call) {
    return call->output_count == 0;
}

/* Leaves each state in its output, to be updated there, and the rule at the workspace's start. */
static td_status begin_update(td_call *call, const td_update_inputs *in) {
    for (size_t i = 0; i < call->output_count; i++)
        TD_TRY(td_cuda_copy(call->job, td_output(call, i)->data, td_input(call, i)->data,
                            td_tensor_bytes(td_input(call, i))));
    td_rule_work work = {.settings = in->settings,
                         .learning_rate = in->factors[TD_LEARNING_RATE]->data,
                         .scale = in->factors[TD_GRADIENT_SCALE]->data,
                         .norm = in->factors[TD_GRADIENT_NORM]->data,
                         .step = in->factors[TD_STEP_NUMBER]->data,
                         .is_trial = is_trial(call),
                         .repeats =
                             td_most_repeats(&in->settings, in->ids ? td_tensor_count(in->ids) : 1),
                         .rule = call->workspace};
    TD_LAUNCH(call, td_launch_rule, &work);
    return TD_OK;
}

static td_parameter_elements elements_of_parameter(const td_call *call, const td_update_inputs *in,
                                                   size_t parameter) {
    td_tensor *const *operands = is_trial(call) ? call->inputs : call->outputs;
    operands += parameter * in->operands_each;
    td_parameter_elements elements = {0};
    for (int i = 0; i < in->settings.states; i++)
        elements.states[i] = td_elements_of(operands[i]);
    if (in->settings.has_master)
        elements.half = td_elements_of(operands[in->settings.states]);
    return elements;
}

static size_t rule_workspace(td_call *call) {
    (void)call;
    return RULE_BYTES;
}

static td_status update_or_try(td_call *call) {
    td_update_inputs in = inputs_of(call);
    TD_TRY(begin_update(call, &in));
    for (size_t next = 0; next < in.parameter_count;) {
        td_update_work work = {call->workspace, .first_parameter = (int64_t)next};
        if (is_trial(call))
            work.errors = td_error_sink_for(call);
        for (; next < in.parameter_count && work.list.count < TD_TENSORS_PER_LAUNCH; next++) {
            work.parameters[work.list.count] = elements_of_parameter(call, &in, next);
            add_gradient(&work.list, in.gradients[next], TD_UPDATE_TILE);
        }
        TD_LAUNCH(call, td_launch_update, &work);
    }
    return TD_OK;
}

static size_t rows_workspace(td_call *call) {
    return RULE_BYTES + td_cuda_sort_workspace(inputs_of(call).gradients[0]);
}

static td_status update_rows(td_call *call) {
    td_update_inputs in = inputs_of(call);
    TD_TRY(begin_update(call, &in));
    td_update_rows_work work = {call->workspace, .table = elements_of_parameter(call, &in, 0)};
    TD_TRY(td_cuda_sort_rows(call, in.ids, in.gradients[0], in.operands[TD_WEIGHTS]->shape.sizes[0],
                             TD_FOLD_SUM, (char *)call->workspace + RULE_BYTES, &work.rows));
    TD_LAUNCH(call, td_launch_update_rows, &work);
    return TD_OK;
}

static td_status try_rows(td_call *call) {
    td_update_inputs in = inputs_of(call);
    TD_TRY(begin_update(call, &in));
    const td_shape *shape = &in.gradients[0]->shape;
    td_try_rows_work work = {.rule = call->workspace,
                             .ids = in.ids->data,
                             .rows = td_elements_of(in.gradients[0]),
                             .count = shape->sizes[0],
                             .width = td_shape_product(shape, 1, shape->rank),
                             .height = in.operands[TD_WEIGHTS]->shape.sizes[0],
                             .table = elements_of_parameter(call, &in, 0),
                             .errors = td_error_sink_for(call)};
    TD_LAUNCH(call, td_launch_try_rows, &work);
    return TD_OK;
}

#define UPDATE_KERNEL(op, run, workspace_bytes)                                                    \
    TD_CUDA_KERNEL(op, TD_ONLY(TD_FLOAT64), run, .workspace = workspace_bytes,                     \
                   TD_PREPARE(prepare_update, td_update_settings))

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("GradientNorm", TD_ONLY(TD_FLOAT64), gradient_norm, .workspace = norm_workspace),
    TD_CUDA_KERNEL("CheckFinite", TD_ALL_DTYPES, check_finite),
    UPDATE_KERNEL("CheckUpdate", update_or_try, rule_workspace),
    UPDATE_KERNEL("CheckUpdateRows", try_rows, rule_workspace),
    UPDATE_KERNEL("OptimizerUpdate", update_or_try, rule_workspace),
    UPDATE_KERNEL("OptimizerUpdateRows", update_rows, rows_workspace),
};
TD_REGISTER_CUDA_KERNELS(kernels);
