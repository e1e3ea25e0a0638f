/* The ops that read a narrow weight (weights.h) as it is stored. Passes make them as they fuse, so
 * they have no gradients. Each has the weight's inputs and encoding, and gives float32.
 *
 *   NarrowProduct    One or more products of an A, each with a whole matrix as its B. Their results
 *                    are [rows, columns]. Each has a shift, and the rest of the epilogue
 *                    (compute/ops/common/epilogue.h) applies to the first.
 *                    A may be bfloat16, if the weights are.
 *   NarrowConvolve   A Convolve whose filter has one scale, or one for each output channel.
 *   GatherWeights    A Gather along axis 0, of the weight or of a matrix that is `transposed`. The
 *                    weight may be float32 too, so that one which a product has packed is
 *                    held once. */
#pragma once

#include "compute/ops/quantized/weights.h"
#include "compute/ops/vision/conv.h"

#define TD_MAX_NARROW_PRODUCTS 8

/* The inputs of NarrowProduct. Each product then has those of its weight, and a shift. */
enum { TD_NARROW_A, TD_NARROW_SCALE, TD_NARROW_RESIDUAL, TD_NARROW_FIRST_WEIGHT };
enum { TD_NARROW_SHIFT = TD_WEIGHT_INPUTS, TD_INPUTS_PER_NARROW_PRODUCT };

static inline size_t td_narrow_input(size_t product, int which) {
    return TD_NARROW_FIRST_WEIGHT + (product * TD_INPUTS_PER_NARROW_PRODUCT) + (size_t)which;
}

/* NarrowConvolve has these after the inputs of Convolve, and GatherWeights after a weight's. */
enum { TD_FILTER_SCALE = TD_CONV_RESIDUAL + 1, TD_FILTER_ZERO_POINT };
enum { TD_GATHERED_ROWS = TD_WEIGHT_INPUTS };
