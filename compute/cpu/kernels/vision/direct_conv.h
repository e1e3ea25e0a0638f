/* The direct float32 convolution, which the kernels of all the convolutions build on. It is called
 * on a job's thread, and borrows all its operands. How it is cut into tiles never changes a
 * result's bits. */
#pragma once

#include "compute/core/kernel.h"
#include "compute/cpu/gemm.h"
#include "compute/ops/vision/conv.h"

/* Where a filter's elements are. */
typedef struct {
    const float *first;
    int64_t group_stride, input_stride, output_stride, tap_strides[TD_WINDOW_AXES];
} td_filter;

/* A plain tensor as the filter of `conv`. */
td_filter td_filter_of(const td_conv *conv, const float *elements);

/* A packed filter is, for each group in turn, in the format TD_PANELS_FIRST. Groups for which
 * td_runs_along_channels holds are packed as if they were one. */
int64_t td_filter_packed_count(const td_conv *conv);
TD_MUST_USE td_status td_filter_pack(td_job *job, const td_conv *conv, const td_filter *filter,
                                     float *packed);

/* Groups are multiplied one by one, so a filter that is packed whole is of use only if no panel
 * spans two. */
bool td_groups_suit_panels(const td_conv *conv);

/* Finds the panels of a tensor, which are made in `workspace` if it is plain. */
size_t td_filter_workspace(const td_conv *conv, const td_tensor *filter);
TD_MUST_USE td_status td_filter_in_panels(td_job *job, const td_conv *conv, const td_tensor *filter,
                                          void *workspace, const float **panels);

typedef struct {
    td_conv conv;
    const float *x, *packed_filter;
    const td_narrow *narrow_filter; /* which is read if there is no `packed_filter` */
    float *y;
    td_epilogue epilogue;

    /* If `scattered`, outputs are this many pixels apart in `y` and in the residual. */
    bool scattered;
    int64_t image_step, steps[TD_WINDOW_AXES];
} td_convolution;

TD_MUST_USE td_status td_convolve(td_job *job, const td_convolution *convolution);

/* The state of a kernel whose inputs start with images and a filter, as Convolve's do. */
typedef struct {
    td_conv conv;
    td_activation activation;
} td_conv_state;

td_status td_prepare_conv(td_call *call, void *state);
#define TD_PREPARE_CONV TD_PREPARE(td_prepare_conv, td_conv_state)

/* The epilogue of a call of one of the ops of compute/ops/vision/conv.h. */
td_epilogue td_conv_epilogue(td_call *call, td_activation activation);
