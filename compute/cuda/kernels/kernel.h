/* What the host halves of kernels share.
 *
 * A kernel's `prepare` reads the attributes and the operands' types, and calls no CUDA function.
 * Its `run` adds the operands' addresses to make a description from launch.h, and queues that on
 * its stream's `current` CUDA stream. It never waits, allocates or polls, so it can be recorded. */
#pragma once

#include "compute/core/kernel.h"
#include "compute/cuda/operand_error.h"
#include "compute/cuda/transfer.h"
#include "compute/ops/common/epilogue.h"
#include "compute/ops/common/loops.h"
#include "compute/ops/shape/strided.h"

#define TD_REGISTER_CUDA_KERNELS(array) TD_REGISTER(td_cuda_tables, array)
/* A row of such an array. */
#define TD_CUDA_KERNEL(op, dtypes, ...)                                                            \
    { op, dtypes, __VA_ARGS__, .backend = TD_CUDA }

/* Queues a launcher's work, or returns from the calling function. */
#define TD_LAUNCH(call, launcher, work)                                                            \
    do {                                                                                           \
        TD_TRY(td_cuda_enter((call)->job));                                                        \
        TD_CUDA_TRY((call)->error, launcher, work, td_cuda_stream_of((call)->job)->current);       \
    } while (0)

static inline td_elements td_elements_of(const td_tensor *tensor) {
    return tensor ? (td_elements){tensor->data, tensor->dtype} : (td_elements){0};
}

/* The elements from `first` on. */
static inline td_elements td_elements_from(td_elements all, int64_t first) {
    if (all.data)
        all.data = (char *)all.data + (first * (int64_t)td_dtype_size(all.dtype));
    return all;
}

/* Adds an innermost loop, with its stride in each of three operands. */
static inline void td_grid_append(td_grid *grid, int64_t size, int64_t first, int64_t second,
                                  int64_t third) {
    grid->strides[0][grid->rank] = first;
    grid->strides[1][grid->rank] = second;
    grid->strides[2][grid->rank] = third;
    grid->sizes[grid->rank++] = size;
}

/* movement.c */
TD_MUST_USE td_status td_cuda_move(td_call *call, td_elements to, td_elements from,
                                   td_strided copy);
/* Sets each element to the one at `element`, or without that to zero. */
TD_MUST_USE td_status td_cuda_fill(td_call *call, td_tensor *tensor, const void *element);

/* elementwise.c: applies compute/ops/common/epilogue.h to the call's output, in place. */
typedef struct {
    const td_tensor *scale, *shift, *residual; /* any may be NULL */
} td_epilogue_operands;
/* Fills a zeroed `epilogue` from the operands' types, and keeps no pointer to them. */
void td_cuda_prepare_epilogue(const td_call *call, td_epilogue_operands given,
                              td_activation activation, td_chain_work *epilogue);
TD_MUST_USE td_status td_cuda_run_epilogue(td_call *call, td_epilogue_operands given,
                                           const td_chain_work *epilogue);

/* product.c: the loops of compute/ops/math/product.h, over operands of one dtype. */
typedef struct {
    td_loops loops;
    td_elements operands[3];
    bool accumulate;
    void *workspace;
} td_multiplication;
size_t td_cuda_multiplication_workspace(const td_loops *loops);
TD_MUST_USE td_status td_cuda_multiply(td_call *call, const td_multiplication *product);

/* sparse.c: sorts the ids of a call's rows, for a table of `height`, and prepares their folding.
 * `room` is aligned to 16 bytes, and the workspace's size is a multiple of that. */
size_t td_cuda_sort_workspace(const td_tensor *values);
TD_MUST_USE td_status td_cuda_sort_rows(td_call *call, const td_tensor *ids,
                                        const td_tensor *values, int64_t height, td_fold fold,
                                        void *room, td_sorted_rows *rows);
