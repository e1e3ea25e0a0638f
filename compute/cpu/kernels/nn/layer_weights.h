/* W and R of a RecurrentLayer (compute/ops/recurrent/recurrent.h), behind one product whatever they
 * are stored as. Nothing here allocates, and any worker may multiply. */
#pragma once

#include "compute/core/call.h"
#include "compute/cpu/gemm.h"
#include "compute/cpu/integer_gemm.h"
#include "compute/ops/recurrent/recurrent.h"

/* One direction's matrix, in panels, and its bias. It borrows from the call. */
typedef struct {
    int64_t depth, columns;
    size_t bytes;
    const float *bias;
    td_narrow floats;         /* also for float32; without elements if the layer is quantized */
    td_integer_gemm integers; /* for such a layer: all but A and C */
} td_layer_weights;

/* The hooks of the kernel. `position` is TD_LAYER_W or TD_LAYER_R. */
bool td_layer_weights_are_supported(td_call *call);
td_format td_layer_weights_format(td_call *call, size_t position, bool quantized);
size_t td_layer_weights_workspace(td_call *call, size_t position, bool quantized);

/* Fills in `weights` for each direction. An input that is not packed yet is packed first. */
TD_MUST_USE td_status td_layer_weights_open(td_call *call, size_t position, bool quantized,
                                            void *workspace, td_layer_weights *weights);

/* Columns [first, end) of a product, and where they go. The first is at a panel's edge. */
typedef struct {
    int64_t first, end;
    float *c;
} td_layer_columns;

typedef struct {
    const td_layer_weights *weights;
    const float *a;
    int64_t rows, a_stride, c_stride;
    bool is_cold; /* the weights are not likely to be in this core's cache */
    td_layer_columns parts[TD_LSTM];
    int part_count;
} td_layer_product;

/* C = A times the weights, plus their bias. It uses this much of `scratch`, which is aligned. */
#define TD_LAYER_SCRATCH_BYTES ((size_t)11 << 17)
void td_layer_multiply(td_isa isa, const td_layer_product *product, void *scratch);
