#include "compute/cuda/blas.h"

#include "compute/cuda/stream.h"

#include <pthread.h>

#define MOST_HANDLES 8
#define WARM_SIZE 64
#define WARM_BATCH 2
#define WARM_MATRIX_BYTES ((size_t)WARM_BATCH * WARM_SIZE * WARM_SIZE * sizeof(double))
#define WARM_WORKSPACE_BYTES ((size_t)4 << 20)

typedef struct {
    cublasHandle_t handles[MOST_HANDLES];
    int count; /* that are not lent */
} handle_pool;

static handle_pool pools[TD_MOST_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t returned = PTHREAD_COND_INITIALIZER;

cublasHandle_t td_blas_borrow(int device) {
    handle_pool *own = &pools[device];
    pthread_mutex_lock(&lock);
    while (own->count == 0)
        pthread_cond_wait(&returned, &lock);
    cublasHandle_t handle = own->handles[--own->count];
    pthread_mutex_unlock(&lock);
    return handle;
}

void td_blas_return(int device, cublasHandle_t handle) {
    handle_pool *own = &pools[device];
    pthread_mutex_lock(&lock);
    own->handles[own->count++] = handle;
    pthread_cond_broadcast(&returned);
    pthread_mutex_unlock(&lock);
}

typedef struct {
    cudaDataType type;
    cublasComputeType_t precision;
} arithmetic;

/* The forms of a forward and a backward pass, alone and in a batch, over zeros. */
static td_status multiply_each_way(cublasHandle_t handle, arithmetic kind, char *memory,
                                   td_error *error) {
    static const cublasOperation_t forms[][2] = {
        {CUBLAS_OP_N, CUBLAS_OP_N}, {CUBLAS_OP_T, CUBLAS_OP_N}, {CUBLAS_OP_N, CUBLAS_OP_T}};
    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    enum { ROWS = WARM_SIZE, COLUMNS = 8, STRIDE = WARM_SIZE * WARM_SIZE };
    bool is_double = kind.type == CUDA_R_64F;
    const void *alpha = is_double ? (const void *)&doubles[1] : &floats[1];
    const void *beta = is_double ? (const void *)&doubles[0] : &floats[0];
    void *result = memory + WARM_MATRIX_BYTES;
    for (size_t i = 0; i < TD_COUNT_OF(forms); i++) {
        TD_BLAS_TRY(error, cublasGemmEx, handle, forms[i][0], forms[i][1], ROWS, COLUMNS, ROWS,
                    alpha, memory, kind.type, ROWS, memory, kind.type, ROWS, beta, result,
                    kind.type, ROWS, kind.precision, CUBLAS_GEMM_DEFAULT);
        TD_BLAS_TRY(error, cublasGemmStridedBatchedEx, handle, forms[i][0], forms[i][1], ROWS,
                    COLUMNS, ROWS, alpha, memory, kind.type, ROWS, STRIDE, memory, kind.type, ROWS,
                    STRIDE, beta, result, kind.type, ROWS, STRIDE, WARM_BATCH, kind.precision,
                    CUBLAS_GEMM_DEFAULT);
    }
    return TD_OK;
}

/* cuBLAS loads its tables and kernels at the first product of each kind. */
static td_status warm(cublasHandle_t handle, cudaStream_t cuda_stream, char *memory,
                      td_error *error) {
    static const arithmetic kinds[] = {{CUDA_R_32F, CUBLAS_COMPUTE_32F},
                                       {CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32},
                                       {CUDA_R_16F, CUBLAS_COMPUTE_32F},
                                       {CUDA_R_16BF, CUBLAS_COMPUTE_32F},
                                       {CUDA_R_64F, CUBLAS_COMPUTE_64F}};
    TD_CUDA_TRY(error, cudaMemsetAsync, memory, 0, WARM_MATRIX_BYTES, cuda_stream);
    TD_BLAS_TRY(error, cublasSetStream, handle, cuda_stream);
    TD_BLAS_TRY(error, cublasSetWorkspace, handle, memory + (2 * WARM_MATRIX_BYTES),
                WARM_WORKSPACE_BYTES);
    for (size_t i = 0; i < TD_COUNT_OF(kinds); i++)
        TD_TRY(multiply_each_way(handle, kinds[i], memory, error));
    return TD_OK;
}

td_status td_blas_start(td_job *job, cudaMemPool_t pool) {
    td_error *error = &job->error;
    const td_cuda_stream *stream = td_cuda_stream_of(job);
    handle_pool *own = &pools[stream->base.device];
    int wanted = TD_MIN(td_pool_threads(job->pool), MOST_HANDLES); /* one for each worker */
    for (; own->count < wanted; own->count++) {
        cublasHandle_t *handle = &own->handles[own->count];
        if (!*handle)
            TD_BLAS_TRY(error, cublasCreate, handle);
        TD_BLAS_TRY(error, cublasSetMathMode, *handle,
                    CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    }
    void *memory = NULL;
    TD_CUDA_TRY(error, cudaMallocFromPoolAsync, &memory,
                (2 * WARM_MATRIX_BYTES) + WARM_WORKSPACE_BYTES, pool, stream->work);
    td_status status = TD_OK;
    for (int i = 0; i < own->count && status == TD_OK; i++)
        status = warm(own->handles[i], stream->work, memory, error);
    TD_CUDA_TRY(error, cudaFreeAsync, memory, stream->work);
    TD_CUDA_TRY(error, cudaStreamSynchronize, stream->work);
    return status;
}
