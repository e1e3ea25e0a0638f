/* cuBLAS's general products, written from the column-major definitions in its manual. */
#include "tests/gpu/standin/machine.h"

#include <cublas_v2.h>

#include <algorithm>
#include <cstring>

struct cublasContext {
    int device;
    cudaStream_t stream = nullptr;
    void *workspace = nullptr;
    size_t workspace_bytes = 0;
    cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace standin {
namespace {

/* op(stored) is `rows` by `columns`. */
struct operand {
    const void *data; /* or, in a batch without a stride, a list of addresses on the device */
    cudaDataType type;
    int leading;
    long long stride;
    cublasOperation_t operation;
    int rows, columns;

    size_t element_bytes() const {
        if (type == CUDA_R_64F)
            return 8;
        return type == CUDA_R_32F ? 4 : 2;
    }
    size_t place(int row, int column) const {
        return operation == CUBLAS_OP_N ? row + (size_t)column * leading
                                        : column + (size_t)row * leading;
    }
};

template <class T> T read(const operand &of, const char *matrix, int row, int column) {
    size_t i = of.place(row, column);
    if (of.type == CUDA_R_64F)
        return (T)((const double *)matrix)[i];
    if (of.type == CUDA_R_32F)
        return ((const float *)matrix)[i];
    if (of.type == CUDA_R_16F)
        return __half2float(((const __half *)matrix)[i]);
    return __bfloat162float(((const __nv_bfloat16 *)matrix)[i]);
}

void write(const operand &of, char *matrix, size_t i, double value) {
    if (of.type == CUDA_R_64F)
        ((double *)matrix)[i] = value;
    else if (of.type == CUDA_R_32F)
        ((float *)matrix)[i] = (float)value;
    else if (of.type == CUDA_R_16F)
        ((__half *)matrix)[i] = __float2half_rn((float)value);
    else
        ((__nv_bfloat16 *)matrix)[i] = __float2bfloat16_rn((float)value);
}

/* TensorFloat-32 keeps 10 bits of the fraction. */
float to_tf32(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= ~0x1FFFU;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

struct product {
    operand a, b, c;
    int count;
    bool is_listed;
    cublasComputeType_t precision;
    double alpha, beta;

    char *member(const operand &of, int index) const {
        if (!is_listed)
            return (char *)of.data + (index * of.stride * of.element_bytes());
        char *listed = ((char *const *)of.data)[index];
        require((uintptr_t)listed % 16 == 0, "a listed matrix must be aligned to 16 bytes");
        return listed;
    }

    template <class T> T factor(const operand &of, const char *matrix, int row, int column) const {
        T value = read<T>(of, matrix, row, column);
        return precision == CUBLAS_COMPUTE_32F_FAST_TF32 ? to_tf32((float)value) : value;
    }

    template <class T> __attribute__((optimize("O3"))) void multiply(int index) const {
        const char *left = member(a, index), *right = member(b, index);
        char *result = member(c, index);
        size_t m = c.rows;
        std::vector<T> columns(m * a.columns), sums(m);
        for (size_t i = 0; i < columns.size(); i++)
            columns[i] = factor<T>(a, left, i % m, i / m);
        for (int j = 0; j < c.columns; j++) {
            T *__restrict sum = sums.data();
            std::fill_n(sum, m, 0);
            for (int k = 0; k < a.columns; k++) {
                const T weight = factor<T>(b, right, k, j), *column = columns.data() + (k * m);
                for (size_t i = 0; i < m; i++)
                    sum[i] += column[i] * weight;
            }
            for (size_t i = 0; i < m; i++)
                write(c, result, c.place(i, j),
                      (alpha * sum[i]) + (beta == 0 ? 0 : beta * read<T>(c, result, i, j)));
        }
    }
};

void check(const product &p, const operand &of) {
    require(of.rows > 0 && of.columns > 0 && p.count > 0, "cuBLAS was given an empty product");
    require(of.leading >= (of.operation == CUBLAS_OP_N ? of.rows : of.columns),
            "a leading dimension is less than the stored matrix's rows");
    require(of.type == p.c.type, "cuBLAS was given mixed types");
    size_t elements = ((p.count - 1) * of.stride) + of.place(of.rows - 1, of.columns - 1) + 1;
    require(is_device_memory(of.data, p.is_listed ? p.count * sizeof(void *)
                                                  : elements * of.element_bytes()),
            "a matrix is not within an allocation on the device");
}

cublasStatus_t submit(cublasHandle_t handle, product p, const void *alpha, const void *beta) {
    auto held = lock();
    bool is_double = p.c.type == CUDA_R_64F;
    require(handle->device == current_device(), "the handle is not of the current device");
    require(handle->workspace && is_device_memory(handle->workspace, handle->workspace_bytes),
            "cuBLAS has no workspace, which setting the stream discards");
    require(handle->math & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
            "partial sums may be rounded to 16 bits");
    require(p.precision == (is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F) ||
                (p.precision == CUBLAS_COMPUTE_32F_FAST_TF32 && p.c.type == CUDA_R_32F),
            "the compute type does not suit the matrices");
    for (const operand &of : {p.a, p.b, p.c})
        check(p, of);
    p.alpha = is_double ? *(const double *)alpha : *(const float *)alpha;
    p.beta = is_double ? *(const double *)beta : *(const float *)beta;
    trace(handle->stream && handle->stream->capture ? "capture" : "gemm");
    cudaError_t result = enqueue(handle->stream, [p, is_double, used = *handle] {
        memset(used.workspace, 0xFF, std::min<size_t>(used.workspace_bytes, 4096));
        for (int index = 0; index < p.count; index++)
            is_double ? p.multiply<double>(index) : p.multiply<float>(index);
    });
    return result == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

} // namespace
} // namespace standin

using namespace standin;

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    require_no_capture();
    trace("handle");
    *handle = new cublasContext{current_device()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetProperty(libraryPropertyType which, int *value) {
    *value = which == MAJOR_VERSION ? CUBLAS_VER_MAJOR : 0;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t) {
    return "the product failed";
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
    handle->math = math;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    handle->workspace = nullptr;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    require((uintptr_t)workspace % 256 == 0, "a workspace must be aligned to 256 bytes");
    handle->workspace = workspace;
    handle->workspace_bytes = bytes;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k,
                                          const void *alpha, const void *a, cudaDataType a_type,
                                          int lda, long long a_stride, const void *b,
                                          cudaDataType b_type, int ldb, long long b_stride,
                                          const void *beta, void *c, cudaDataType c_type, int ldc,
                                          long long c_stride, int count,
                                          cublasComputeType_t precision, cublasGemmAlgo_t) {
    return submit(handle,
                  {{a, a_type, lda, a_stride, transa, m, k},
                   {b, b_type, ldb, b_stride, transb, k, n},
                   {c, c_type, ldc, c_stride, CUBLAS_OP_N, m, n},
                   count,
                   false,
                   precision},
                  alpha, beta);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *a, cudaDataType a_type, int lda, const void *b,
                            cudaDataType b_type, int ldb, const void *beta, void *c,
                            cudaDataType c_type, int ldc, cublasComputeType_t precision,
                            cublasGemmAlgo_t algorithm) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b,
                                      b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, precision,
                                      algorithm);
}

cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                   cublasOperation_t transb, int m, int n, int k, const void *alpha,
                                   const void *const a[], cudaDataType a_type, int lda,
                                   const void *const b[], cudaDataType b_type, int ldb,
                                   const void *beta, void *const c[], cudaDataType c_type, int ldc,
                                   int count, cublasComputeType_t precision, cublasGemmAlgo_t) {
    return submit(handle,
                  {{a, a_type, lda, 0, transa, m, k},
                   {b, b_type, ldb, 0, transb, k, n},
                   {c, c_type, ldc, 0, CUBLAS_OP_N, m, n},
                   count,
                   true,
                   precision},
                  alpha, beta);
}
