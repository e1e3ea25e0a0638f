/* The float32 kernels of Convolve and ConvolveTransposed, on direct_conv.h.
 *
 * A transposed convolution of stride s has s phases along each axis. Each combination of phases is
 * a plain convolution with some of the taps, whose outputs are interleaved with the others'. */
#include "compute/core/kernel.h"
#include "compute/cpu/kernels/vision/direct_conv.h"

static td_convolution convolution_of(td_call *call) {
    const td_conv_state *state = call->state;
    return (td_convolution){.conv = state->conv,
                            .x = td_input(call, TD_CONV_X)->data,
                            .packed_filter = call->workspace,
                            .y = td_output(call, 0)->data,
                            .epilogue = td_conv_epilogue(call, state->activation)};
}

static td_format filter_format(td_call *call, size_t input) {
    td_conv conv = td_conv_of(call->attrs, &td_input(call, TD_CONV_X)->shape,
                              &td_input(call, TD_CONV_FILTER)->shape);
    return input == TD_CONV_FILTER && td_groups_suit_panels(&conv) ? TD_PANELS_FIRST : TD_PLAIN;
}

static size_t convolve_workspace(td_call *call) {
    const td_conv_state *state = call->state;
    return td_filter_workspace(&state->conv, td_input(call, TD_CONV_FILTER));
}

static td_status convolve(td_call *call) {
    td_convolution convolution = convolution_of(call);
    TD_TRY(td_filter_in_panels(call->job, &convolution.conv, td_input(call, TD_CONV_FILTER),
                               call->workspace, &convolution.packed_filter));
    return td_convolve(call->job, &convolution);
}

static size_t transposed_workspace(td_call *call) {
    const td_conv_state *state = call->state;
    td_conv conv = td_conv_with_channels_swapped(state->conv);
    return (size_t)td_filter_packed_count(&conv) * sizeof(float);
}

/* The greatest common divisor, and the factor that takes `a` to it modulo `b`. */
static int64_t extended_euclid(int64_t a, int64_t b, int64_t *factor) {
    *factor = 1;
    for (int64_t next_factor = 0; b != 0;) {
        int64_t rest = a % b, rest_factor = *factor - (a / b * next_factor);
        a = b;
        b = rest;
        *factor = next_factor;
        next_factor = rest_factor;
    }
    return a;
}

/* The results of a transposed convolution at `phase`, `phase + stride` and so on along an axis all
 * use the same taps. Taken backwards, those make a plain convolution of stride 1. */
typedef struct {
    td_window_axis axis;
    int64_t first_tap, tap_step;
} axis_phase;

static axis_phase phase_along(const td_window_axis *axis, int64_t phase) {
    int64_t inverse, common = extended_euclid(axis->dilation, axis->stride, &inverse);
    int64_t period = axis->stride / common, offset = (axis->before + phase) % axis->stride;
    axis_phase result = {.axis = {.input = axis->output,
                                  .output = td_divide_up(axis->input - phase, axis->stride),
                                  .stride = 1,
                                  .dilation = axis->dilation / common}};
    /* The first tap for which tap * dilation is `offset`, modulo the stride. */
    int64_t lowest = offset / common * ((inverse % period) + period) % period;
    if (offset % common != 0 || lowest >= axis->kernel)
        return result;
    result.axis.kernel = td_divide_up(axis->kernel - lowest, period);
    result.first_tap = lowest + ((result.axis.kernel - 1) * period);
    result.tap_step = result.axis.kernel > 1 ? -period : 0;
    result.axis.before =
        ((result.first_tap * axis->dilation) - axis->before - phase) / axis->stride;
    return result;
}

static td_status convolve_phase(td_call *call, const td_convolution *whole, int64_t phase) {
    td_convolution part = *whole;
    part.conv = td_conv_with_channels_swapped(whole->conv);
    td_filter filter = td_filter_of(&whole->conv, td_input(call, TD_CONV_FILTER)->data);
    filter.input_stride = filter.output_stride;
    filter.output_stride = td_window_taps(&whole->conv.window);
    int64_t first_pixel = 0;
    part.image_step = 1;
    for (int i = TD_WINDOW_AXES - 1; i >= 0; i--) {
        td_window_axis axis = whole->conv.window.axes[i];
        if (part.conv.inputs == 0)
            axis.kernel = 0;
        int64_t phases = TD_MIN(axis.stride, axis.input);
        axis_phase along = phase_along(&axis, phase % phases);
        part.conv.window.axes[i] = along.axis;
        filter.first += along.first_tap * filter.tap_strides[i];
        filter.tap_strides[i] *= along.tap_step;
        first_pixel += phase % phases * part.image_step;
        part.steps[i] = phases * part.image_step;
        part.image_step *= axis.input;
        part.scattered |= phases > 1;
        phase /= phases;
    }
    part.y += first_pixel * part.conv.groups * part.conv.outputs;
    part.epilogue = td_epilogue_at(whole->epilogue, first_pixel, 0);
    TD_TRY(td_filter_pack(call->job, &part.conv, &filter, call->workspace));
    return td_convolve(call->job, &part);
}

static td_status convolve_transposed(td_call *call) {
    td_convolution whole = convolution_of(call);
    int64_t phases = 1;
    for (int i = 0; i < TD_WINDOW_AXES; i++)
        phases *= TD_MIN(whole.conv.window.axes[i].stride, whole.conv.window.axes[i].input);
    for (int64_t phase = 0; phase < phases; phase++) {
        TD_TRY(convolve_phase(call, &whole, phase));
        TD_TRY(td_job_poll(call->job));
    }
    return TD_OK;
}

static const td_kernel kernels[] = {
    {"Convolve", TD_HALVES | TD_ONLY(TD_FLOAT32), convolve, .computes_in = TD_FLOAT32,
     .format = filter_format, TD_PREPARE_CONV, .workspace = convolve_workspace},
    {"ConvolveTransposed", TD_HALVES | TD_ONLY(TD_FLOAT32), convolve_transposed,
     .computes_in = TD_FLOAT32, TD_PREPARE_CONV, .workspace = transposed_workspace},
};
TD_REGISTER_KERNELS(kernels);
