/* Products on cuBLAS. What it cannot describe, such as integers, goes to a plain kernel.
 *
 * A product's loops become one column-major GEMM, a batch of them, and the terms: batch loops that
 * do not move in the result, and so are summed. A batch of one loop is one strided call. A deeper
 * one is one call with lists of addresses if those are aligned, and otherwise a strided call along
 * its longest loop for each point of the others. Each term is a further call that accumulates,
 * unless there are enough of them to be worth packing into the depth. */
#include "compute/ops/math/product.h"
#include "compute/core/rounding.h"
#include "compute/cuda/blas.h"
#include "compute/cuda/kernels/kernel.h"

#include <assert.h>
#include <limits.h>

#define MOST_CALLS 256 /* to cuBLAS, for one product */
#define FEWEST_PACKED_TERMS 4
#define MOST_PACKED ((int64_t)1 << 28) /* elements of one operand */
#define WORKSPACE_ALIGNMENT 256
/* The most is what NVIDIA advises for Hopper. It mainly holds partial copies of the result. */
#define LEAST_WORKSPACE ((int64_t)4 << 20)
#define MOST_WORKSPACE ((int64_t)32 << 20)
#define WORKSPACE_PER_OUTPUT 64
/* cuBLAS cannot see the addresses in a list, and takes it that they are so aligned. */
#define LISTED_ALIGNMENT 16

/* An operand as a column-major matrix, or the transpose of one. */
typedef struct {
    int operand;
    cublasOperation_t operation;
    int leading;
} matrix;

/* result [m, n] = left [m, k] * right [k, n], for each of `batch`, summed over `terms`. */
typedef struct {
    int m, n, k;
    matrix left, right, result;
    td_grid batch, terms;
} gemm;

/* Drops a loop of one step, and merges it with the grid's last if all operands walk them as one. */
static void append_loop(td_grid *grid, const td_loops *loops, int loop) {
    const td_access *of = loops->operands;
    int64_t size = loops->sizes[loop];
    bool merges = grid->rank > 0;
    for (int operand = TD_A; operand <= TD_Y && merges; operand++)
        merges = grid->strides[operand][grid->rank - 1] == of[operand].strides[loop] * size;
    if (size == 1)
        return;
    if (merges)
        size *= grid->sizes[--grid->rank];
    td_grid_append(grid, size, of[TD_A].strides[loop], of[TD_B].strides[loop],
                   of[TD_Y].strides[loop]);
}

static void split_batch(const td_loops *loops, td_grid *batch, td_grid *terms) {
    for (int loop = loops->fixed; loop < loops->count; loop++)
        append_loop(loops->operands[TD_Y].strides[loop] ? batch : terms, loops, loop);
}

/* Whether the operand is stored with its columns along the loop `down`, as cuBLAS wants it. */
static bool describe_as(const td_loops *loops, int operand, int down, int across,
                        cublasOperation_t operation, matrix *described) {
    int64_t height = loops->sizes[down];
    int64_t leading = loops->sizes[across] == 1 ? height : loops->operands[operand].strides[across];
    *described = (matrix){operand, operation, (int)TD_MIN(leading, INT_MAX)};
    return td_loops_are_adjacent(loops, operand, down) && leading >= height && leading <= INT_MAX;
}

static bool describe(const td_loops *loops, int operand, int down, int across, matrix *described) {
    return describe_as(loops, operand, down, across, CUBLAS_OP_N, described) ||
           describe_as(loops, operand, across, down, CUBLAS_OP_T, described);
}

/* `m` is the loop along which the result is adjacent. */
static bool arrange_along(const td_loops *loops, int m, gemm *shape) {
    int n = TD_ROWS + TD_COLUMNS - m;
    shape->m = (int)loops->sizes[m];
    shape->n = (int)loops->sizes[n];
    shape->k = (int)loops->sizes[TD_DEPTH];
    return describe_as(loops, TD_Y, m, n, CUBLAS_OP_N, &shape->result) &&
           describe(loops, m == TD_ROWS ? TD_A : TD_B, m, TD_DEPTH, &shape->left) &&
           describe(loops, m == TD_ROWS ? TD_B : TD_A, TD_DEPTH, n, &shape->right);
}

/* False if cuBLAS cannot compute it. */
static bool arrange(const td_loops *loops, gemm *shape) {
    *shape = (gemm){0};
    if (td_loops_are_empty(loops))
        return false;
    for (int loop = 0; loop < loops->fixed; loop++)
        if (loops->sizes[loop] > INT_MAX)
            return false;
    split_batch(loops, &shape->batch, &shape->terms);
    return td_grid_count(&shape->batch) <= INT_MAX &&
           (arrange_along(loops, TD_COLUMNS, shape) || arrange_along(loops, TD_ROWS, shape));
}

static int64_t library_bytes(const gemm *shape) {
    int64_t outputs = (int64_t)shape->m * shape->n * td_grid_count(&shape->batch);
    return TD_MIN(TD_MAX(outputs * WORKSPACE_PER_OUTPUT, LEAST_WORKSPACE), MOST_WORKSPACE);
}

size_t td_cuda_multiplication_workspace(const td_loops *loops) {
    gemm shape;
    if (!arrange(loops, &shape))
        return 0;
    size_t addresses = shape.batch.rank > 1 ? 3 * (size_t)td_grid_count(&shape.batch) : 0;
    return WORKSPACE_ALIGNMENT + (size_t)library_bytes(&shape) + (addresses * sizeof(void *));
}

static td_elements start_of(const td_multiplication *product, int operand) {
    return td_elements_from(product->operands[operand], product->loops.operands[operand].offset);
}

static td_status multiply_plainly(td_call *call, const td_multiplication *product) {
    const td_loops *loops = &product->loops;
    td_product_work work = {start_of(product, TD_A),
                            start_of(product, TD_B),
                            start_of(product, TD_Y),
                            .depth = td_loops_are_empty(loops) ? 0 : loops->sizes[TD_DEPTH],
                            .a_step = loops->operands[TD_A].strides[TD_DEPTH],
                            .b_step = loops->operands[TD_B].strides[TD_DEPTH],
                            .accumulate = product->accumulate};
    split_batch(loops, &work.outputs, &work.terms);
    append_loop(&work.outputs, loops, TD_ROWS);
    append_loop(&work.outputs, loops, TD_COLUMNS);
    TD_LAUNCH(call, td_launch_product, &work);
    return TD_OK;
}

/* Moves the operands to one point of a grid. */
static void advance(td_elements *operands, const td_grid *grid, int64_t index) {
    for (int axis = grid->rank - 1; axis >= 0; axis--) {
        int64_t step = index % grid->sizes[axis];
        for (int operand = TD_A; operand <= TD_Y; operand++)
            operands[operand] =
                td_elements_from(operands[operand], step * grid->strides[operand][axis]);
        index /= grid->sizes[axis];
    }
}

static bool can_list(const gemm *shape, const td_elements *operands) {
    uint64_t size = td_dtype_size(operands[TD_Y].dtype), bits = 0;
    for (int operand = TD_A; operand <= TD_Y; operand++) {
        bits |= (uintptr_t)operands[operand].data;
        for (int axis = 0; axis < shape->batch.rank; axis++)
            bits |= (uint64_t)shape->batch.strides[operand][axis] * size;
        for (int axis = 0; axis < shape->terms.rank; axis++)
            bits |= (uint64_t)shape->terms.strides[operand][axis] * size;
    }
    return shape->batch.rank > 1 && bits % LISTED_ALIGNMENT == 0;
}

/* Leaves the longest loop of the batch, which one strided call covers, and returns the others. */
static td_grid keep_longest(td_grid *batch) {
    td_grid all = *batch, others = {0};
    int longest = 0;
    for (int axis = 1; axis < all.rank; axis++)
        longest = all.sizes[axis] > all.sizes[longest] ? axis : longest;
    *batch = (td_grid){0};
    for (int axis = 0; axis < all.rank; axis++)
        td_grid_append(axis == longest ? batch : &others, all.sizes[axis], all.strides[TD_A][axis],
                       all.strides[TD_B][axis], all.strides[TD_Y][axis]);
    return others;
}

static td_status list_addresses(td_call *call, const gemm *shape, const td_elements *operands,
                                char **addresses) {
    td_addresses_work work = {addresses, .batch = shape->batch};
    for (int operand = TD_A; operand <= TD_Y; operand++) {
        work.bases[operand] = operands[operand].data;
        for (int axis = 0; axis < work.batch.rank; axis++)
            work.batch.strides[operand][axis] *= (int64_t)td_dtype_size(operands[operand].dtype);
    }
    TD_LAUNCH(call, td_launch_addresses, &work);
    return TD_OK;
}

static td_status call_library(td_call *call, cublasHandle_t handle, const gemm *shape,
                              const td_elements *operands, bool accumulate, char **addresses) {
    static const cudaDataType types[] = {[TD_FLOAT16] = CUDA_R_16F,
                                         [TD_BFLOAT16] = CUDA_R_16BF,
                                         [TD_FLOAT32] = CUDA_R_32F,
                                         [TD_FLOAT64] = CUDA_R_64F};
    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    cudaDataType type = types[operands[TD_Y].dtype];
    bool is_double = type == CUDA_R_64F;
    const void *alpha = is_double ? (const void *)&doubles[1] : &floats[1];
    const void *beta = is_double ? (const void *)&doubles[accumulate] : &floats[accumulate];
    cublasComputeType_t precision = is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
    if (type == CUDA_R_32F && call->job->stream->tf32)
        precision = CUBLAS_COMPUTE_32F_FAST_TF32;
    int count = (int)td_grid_count(&shape->batch), left = shape->left.operand,
        right = shape->right.operand;

    if (shape->batch.rank == 0) {
        TD_BLAS_TRY(call->error, cublasGemmEx, handle, shape->left.operation,
                    shape->right.operation, shape->m, shape->n, shape->k, alpha,
                    operands[left].data, type, shape->left.leading, operands[right].data, type,
                    shape->right.leading, beta, operands[TD_Y].data, type, shape->result.leading,
                    precision, CUBLAS_GEMM_DEFAULT);
    } else if (shape->batch.rank == 1) {
        TD_BLAS_TRY(call->error, cublasGemmStridedBatchedEx, handle, shape->left.operation,
                    shape->right.operation, shape->m, shape->n, shape->k, alpha,
                    operands[left].data, type, shape->left.leading, shape->batch.strides[left][0],
                    operands[right].data, type, shape->right.leading,
                    shape->batch.strides[right][0], beta, operands[TD_Y].data, type,
                    shape->result.leading, shape->batch.strides[TD_Y][0], count, precision,
                    CUBLAS_GEMM_DEFAULT);
    } else {
        TD_TRY(list_addresses(call, shape, operands, addresses));
        void **lists = (void **)addresses;
        TD_BLAS_TRY(call->error, cublasGemmBatchedEx, handle, shape->left.operation,
                    shape->right.operation, shape->m, shape->n, shape->k, alpha,
                    (const void *const *)lists + ((size_t)left * count), type, shape->left.leading,
                    (const void *const *)lists + ((size_t)right * count), type,
                    shape->right.leading, beta, lists + ((size_t)TD_Y * count), type,
                    shape->result.leading, count, precision, CUBLAS_GEMM_DEFAULT);
    }
    return TD_OK;
}

/* One call for each term, at each point of `outer`: the batch loops that `shape` leaves out. */
static td_status queue_calls(td_call *call, cublasHandle_t handle, const td_multiplication *product,
                             const gemm *shape, const td_grid *outer, size_t workspace_bytes) {
    /* The workspace is the step's own, so a recording keeps it. Setting the stream discards it. */
    char *workspace = product->workspace;
    workspace += -(uintptr_t)workspace % WORKSPACE_ALIGNMENT;
    TD_TRY(td_cuda_enter(call->job));
    TD_BLAS_TRY(call->error, cublasSetStream, handle, td_cuda_stream_of(call->job)->current);
    TD_BLAS_TRY(call->error, cublasSetWorkspace, handle, workspace, workspace_bytes);
    int64_t terms = td_grid_count(&shape->terms), count = td_grid_count(outer) * terms;
    for (int64_t i = 0; i < count; i++) {
        td_elements operands[] = {start_of(product, TD_A), start_of(product, TD_B),
                                  start_of(product, TD_Y)};
        advance(operands, outer, i / terms);
        advance(operands, &shape->terms, i % terms);
        TD_TRY(call_library(call, handle, shape, operands, product->accumulate || i % terms > 0,
                            (char **)(workspace + workspace_bytes)));
    }
    return TD_OK;
}

td_status td_cuda_multiply(td_call *call, const td_multiplication *product) {
    td_elements starts[] = {start_of(product, TD_A), start_of(product, TD_B),
                            start_of(product, TD_Y)};
    gemm shape;
    if (!td_dtype_in(starts[TD_Y].dtype, TD_FLOATS) || !arrange(&product->loops, &shape))
        return multiply_plainly(call, product);
    size_t workspace_bytes = (size_t)library_bytes(&shape);
    td_grid outer = can_list(&shape, starts) ? (td_grid){0} : keep_longest(&shape.batch);
    if (td_grid_count(&outer) > MOST_CALLS / td_grid_count(&shape.terms))
        return multiply_plainly(call, product);

    int device = call->job->stream->device;
    cublasHandle_t handle = td_blas_borrow(device);
    td_status status = queue_calls(call, handle, product, &shape, &outer, workspace_bytes);
    td_blas_return(device, handle);
    return status;
}

static td_loops loops_of(const td_call *call) {
    td_loops loops = td_product_loops(call->attrs);
    return td_loops_are_empty(&loops) ? loops : td_product_merged(loops);
}

/* Dense copies of A and B, in which the loops that are summed over have become part of the depth.
 * One call to cuBLAS then takes the place of one for each term. */
typedef struct {
    td_loops loops;
    td_strided copies[2];
    size_t bytes[2]; /* 0 if the operands are better left as they are */
} packing;

/* Returns the elements in the copy of one operand. `own` is the loop that the other lacks. */
static int64_t pack_operand(const td_loops *loops, int operand, int own, packing *packed) {
    const int64_t *given = loops->operands[operand].strides, *y = loops->operands[TD_Y].strides;
    int order[TD_MAX_LOOPS], rank = 0;
    for (int loop = loops->fixed; loop < loops->count; loop++)
        if (y[loop] && given[loop])
            order[rank++] = loop;
    for (int loop = loops->fixed; loop < loops->count; loop++)
        if (!y[loop])
            order[rank++] = loop;
    order[rank++] = TD_DEPTH;
    order[rank++] = own;

    td_strided *copy = &packed->copies[operand];
    *copy = (td_strided){{rank}, .from.offset = loops->operands[operand].offset};
    td_access *access = &packed->loops.operands[operand];
    *access = (td_access){0};
    int64_t count = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        int loop = order[axis];
        copy->shape.sizes[axis] = loops->sizes[loop];
        copy->from.strides[axis] = given[loop];
        copy->to.strides[axis] = access->strides[loop] = count;
        if (__builtin_mul_overflow(count, loops->sizes[loop], &count))
            return INT64_MAX;
    }
    return count;
}

static packing plan_packing(td_call *call) {
    td_loops loops = loops_of(call);
    td_dtype dtype = td_input(call, TD_A)->dtype;
    packing packed = {loops}, unpacked = {loops};
    if (td_loops_are_empty(&loops) || !td_dtype_in(dtype, TD_FLOATS) || loops.count > TD_MAX_RANK)
        return unpacked;
    for (int operand = TD_A; operand <= TD_B; operand++) {
        int64_t count =
            pack_operand(&loops, operand, operand == TD_A ? TD_ROWS : TD_COLUMNS, &packed);
        if (count > MOST_PACKED)
            return unpacked;
        packed.bytes[operand] =
            (size_t)td_round_up(count * (int64_t)td_dtype_size(dtype), TD_ALIGNMENT);
    }
    int64_t terms = 1;
    for (int loop = loops.fixed; loop < loops.count; loop++)
        if (!loops.operands[TD_Y].strides[loop]) {
            terms *= loops.sizes[loop];
            packed.loops.sizes[loop] = 1;
        }
    packed.loops.sizes[TD_DEPTH] *= terms;
    return terms >= FEWEST_PACKED_TERMS ? packed : unpacked;
}

static td_status prepare_product(td_call *call, void *state) {
    packing *packed = state;
    *packed = plan_packing(call);
    return TD_OK;
}

static size_t product_workspace(td_call *call) {
    const packing *packed = call->state;
    return packed->bytes[TD_A] + packed->bytes[TD_B] +
           td_cuda_multiplication_workspace(&packed->loops);
}

static td_status run_product(td_call *call) {
    const packing *packed = call->state;
    td_multiplication product = {.loops = packed->loops,
                                 .operands = {td_elements_of(td_input(call, TD_A)),
                                              td_elements_of(td_input(call, TD_B)),
                                              td_elements_of(td_output(call, 0))},
                                 .workspace = call->workspace};
    if (td_loops_are_empty(&packed->loops))
        return td_cuda_fill(call, td_output(call, 0), NULL);
    for (int operand = TD_A; operand <= TD_B && packed->bytes[operand]; operand++) {
        td_elements given = product.operands[operand];
        product.operands[operand].data = product.workspace;
        TD_TRY(td_cuda_move(call, product.operands[operand], given, packed->copies[operand]));
        product.workspace = (char *)product.workspace + packed->bytes[operand];
    }
    return td_cuda_multiply(call, &product);
}

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("Product", TD_FLOATS | TD_INDICES | TD_ONLY(TD_UINT32) | TD_ONLY(TD_UINT64),
                   run_product, .workspace = product_workspace,
                   TD_PREPARE(prepare_product, packing), .supports = td_product_lacks_epilogue,
                   .traits = TD_PREFERS_FLOAT16),
};
TD_REGISTER_CUDA_KERNELS(kernels);
