/* One short CUDA program, which makes the mistake that its argument names, or none. Without one it
 * prints 42, so each of the stand-in's rules is seen both to pass and to fail. */
#include "tests/gpu/standin/language.h"

#include <cublas_v2.h>
#if __has_include(<nccl.h>)
#include <nccl.h>
#endif

#include <cstdio>
#include <string>
#include <thread>

namespace {

std::string mistake;

struct arguments {
    float *data;
    int index;
    bool vector, diverges;
};

void add_up(arguments given) {
    if (given.diverges && threadIdx.x > 0)
        return;
    float sum = 1;
    for (int distance = warpSize / 2; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(~0U, sum, distance);
    if (given.vector)
        *(float4 *)(given.data + given.index) = {sum, 0, 0, 0};
    else if (threadIdx.x == 0)
        given.data[given.index] = sum;
}

/* These are kept reachable, as the stand-in has no calls that destroy them. */
cudaStream_t stream, other;
cudaEvent_t event;
cudaMemPool_t pool;
cublasHandle_t blas;
cudaGraphExec_t graph;
float *pinned, *numbers;
char *workspace;

void set_up() {
    cudaMemPoolProps properties = {cudaMemAllocationTypePinned};
    properties.location = {cudaMemLocationTypeDevice, mistake == "foreign memory"};
    cudaMemPoolCreate(&pool, &properties);
    cudaStreamCreateWithFlags(&stream, mistake == "blocking stream" ? 0 : cudaStreamNonBlocking);
    cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, mistake == "spinning event" ? 0 : cudaEventBlockingSync);
    cudaHostAlloc((void **)&pinned, 64, 0);
    cublasCreate(&blas);
    if (mistake != "reduced precision")
        cublasSetMathMode(blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    cudaMallocFromPoolAsync((void **)&workspace, 1024, pool, stream);
    cudaMallocFromPoolAsync((void **)&numbers, 8 * sizeof(float), pool, other);
    cudaEventRecord(event, other);
    if (mistake != "unjoined stream")
        cudaStreamWaitEvent(stream, event, 0);
}

/* numbers[0] = 32, and then numbers[4] = numbers[0] * numbers[5] + numbers[4]. */
void compute() {
    arguments given = {numbers, 0, true, mistake == "divergent barrier"};
    if (mistake == "misaligned vector")
        given.index = 1;
    if (mistake == "small overrun" || mistake == "large overrun")
        given = {numbers, mistake == "small overrun" ? 8 : 64};
    void *list[] = {&given};
    cudaLaunchKernel(add_up, dim3(mistake != "empty grid"), dim3(32), list,
                     mistake == "no shared memory" ? 0 : 8,
                     mistake == "default stream" ? nullptr : stream);
    given.data = nullptr; /* A launch has copied it. */

    float one = 1;
    cublasSetStream(blas, stream);
    cublasSetWorkspace(blas, workspace + (mistake == "misaligned workspace"), 512);
    if (mistake == "discarded workspace")
        cublasSetStream(blas, stream);
    cublasGemmEx(blas, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, mistake != "empty product", &one,
                 mistake == "host matrix" ? &one : numbers, CUDA_R_32F,
                 mistake != "leading dimension", numbers + 5, CUDA_R_32F, 1, &one, numbers + 4,
                 CUDA_R_32F, 1, mistake == "compute type" ? CUBLAS_COMPUTE_16F : CUBLAS_COMPUTE_32F,
                 CUBLAS_GEMM_DEFAULT);
}

void capture() {
    cudaGraph_t captured;
    void *more;
    cudaStreamBeginCapture(stream, mistake == "global capture" ? cudaStreamCaptureModeGlobal
                                                               : cudaStreamCaptureModeThreadLocal);
    compute();
    if (mistake == "allocation in capture")
        cudaMallocFromPoolAsync(&more, 4, pool, stream);
    if (mistake == "wait in capture")
        cudaEventSynchronize(event);
    if (mistake == "capture changes threads")
        std::thread([&] { cudaStreamEndCapture(stream, &captured); }).join();
    cudaStreamEndCapture(stream, &captured);
    cudaGraphInstantiate(&graph, captured, 0);
    cudaGraphDestroy(captured);
}

#ifdef NCCL_VERSION_CODE
void await_enqueued(ncclComm_t communicator) {
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
        ncclCommGetAsyncError(communicator, &state);
}

ncclComm_t join_alone() {
    setenv("NCCL_SOCKET_IFNAME", mistake == "nccl on any interface" ? "lo" : "=lo", true);
    setenv("NCCL_RAS_ENABLE", mistake == "nccl status service" ? "1" : "0", true);
    ncclUniqueId id;
    ncclComm_t communicator;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = mistake == "nccl blocking";
    ncclGetUniqueId(&id);
    ncclCommInitRankConfig(&communicator, 1, id, 0, &config);
    if (mistake != "nccl not ready")
        await_enqueued(communicator);
    return communicator;
}

/* Brings numbers[4] to the host by way of a sum over a group of one, into numbers[1]. */
void pass_through_group() {
    ncclComm_t communicator = join_alone();
    if (mistake == "nccl second group")
        join_alone();
    if (mistake == "nccl captured")
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    ncclAllReduce(mistake == "nccl host elements" ? pinned : numbers + 4, numbers + 1, 1,
                  ncclFloat32, ncclSum, communicator, stream);
    if (mistake == "nccl other thread")
        std::thread(await_enqueued, communicator).join();
    if (mistake != "nccl not polled")
        await_enqueued(communicator);
    cudaMemcpyAsync(pinned + 2, numbers + 1, sizeof(float), cudaMemcpyDeviceToHost, stream);
    cudaEventRecord(event, stream);
    if (mistake != "nccl aborted")
        cudaEventSynchronize(event);
    ncclCommAbort(communicator);
}
#else
void pass_through_group() {
    puts("no nccl.h");
    exit(0);
}
#endif

} // namespace

int main(int count, char **words) {
    mistake = count > 1 ? words[1] : "";
    set_up();
    float pageable[] = {10, 1};
    memcpy(pinned, pageable, sizeof pageable);
    cudaMemcpyAsync(numbers + 4, mistake == "pageable copy" ? pageable : pinned, sizeof pageable,
                    cudaMemcpyHostToDevice, stream);
    if (mistake == "buffer reused early")
        pinned[0] = 0;
    capture();
    if (mistake == "use after free" || mistake == "double free")
        cudaFreeAsync(numbers, stream);
    if (mistake == "double free")
        cudaFreeAsync(numbers, stream);
    if (mistake == "wrong device")
        cudaSetDevice(1);
    cudaGraphLaunch(graph, stream);
    if (mistake.rfind("nccl", 0) == 0)
        pass_through_group();
    else if (mistake != "use after free")
        cudaMemcpyAsync(pinned + 2, numbers + 4, sizeof(float), cudaMemcpyDeviceToHost, stream);
    cudaEventRecord(event, stream);
    if (mistake != "missing wait")
        cudaEventSynchronize(event);
    printf("%g\n", mistake == "host access" ? numbers[4] : pinned[2]);
}
