/* The kernel of NarrowConvolve, on direct_conv.h. Its tiles widen the filter a few panels at a
 * time. The filter of a depthwise convolution is small, and is widened whole, in the workspace. */
#include "compute/cpu/kernels/quantized/narrow_operand.h"
#include "compute/cpu/kernels/vision/direct_conv.h"
#include "compute/cpu/vector/narrow_gemm.h"
#include "compute/cpu/vector/vision/depthwise.h"
#include "compute/ops/quantized/narrow.h"

static const td_narrow_layout layout = {.column_axis = 0};

#define FILTER_OF(call)                                                                            \
    ((const td_tensor *[]){td_input(call, TD_CONV_FILTER), td_input(call, TD_FILTER_SCALE),        \
                           td_input(call, TD_FILTER_ZERO_POINT)})

static bool has_whole_panels(td_call *call) {
    const td_tensor *filter = td_input(call, TD_CONV_FILTER);
    td_conv conv = td_conv_of(call->attrs, &td_input(call, TD_CONV_X)->shape, &filter->shape);
    return td_tensor_count(filter) > 0 && td_groups_suit_panels(&conv);
}

static td_format filter_format(td_call *call, size_t input) {
    return input == TD_CONV_FILTER
               ? td_narrow_format(&layout, TD_WEIGHT_CODES, td_input(call, input))
               : TD_PLAIN;
}

static size_t convolve_workspace(td_call *call) {
    const td_conv *conv = &((const td_conv_state *)call->state)->conv;
    size_t widened = td_runs_along_channels(conv) ? (size_t)td_filter_packed_count(conv) : 0;
    return td_narrow_workspace(&layout, FILTER_OF(call)) + (widened * sizeof(float));
}

static td_status convolve(td_call *call) {
    const td_conv_state *state = call->state;
    const td_conv *conv = &state->conv;
    td_narrow filter;
    TD_TRY(td_narrow_of(call->job, &layout, FILTER_OF(call), call->workspace, &filter));
    td_convolution convolution = {.conv = *conv,
                                  .x = td_input(call, TD_CONV_X)->data,
                                  .narrow_filter = &filter,
                                  .y = td_output(call, 0)->data,
                                  .epilogue = td_conv_epilogue(call, state->activation)};
    if (td_runs_along_channels(conv)) {
        float *panels =
            (float *)((char *)call->workspace + td_narrow_workspace(&layout, FILTER_OF(call)));
        td_narrow_gemm_loops(td_job_isa(call->job))
            ->widen(panels, &(td_narrow_part){&filter},
                    td_window_taps(&conv->window) * conv->inputs, conv->groups * conv->outputs);
        convolution.packed_filter = panels;
    }
    return td_convolve(call->job, &convolution);
}

static const td_kernel kernels[] = {
    {"NarrowConvolve", TD_ONLY(TD_FLOAT32), convolve, .supports = has_whole_panels,
     .format = filter_format, TD_PREPARE_CONV, .workspace = convolve_workspace},
};
TD_REGISTER_KERNELS(kernels);
