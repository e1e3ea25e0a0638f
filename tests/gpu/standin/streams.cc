/* Devices, errors, streams, events and graphs. */
#include "tests/gpu/standin/machine.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <unistd.h>

struct CUevent_st {
    int device;
    cudaStream_t stream = nullptr;
    uint64_t after = 0;
    std::chrono::milliseconds delay{};
    std::optional<std::chrono::steady_clock::time_point> first_query;
};

struct CUgraphExec_st {
    std::shared_ptr<const CUgraph_st> graph;
};

namespace standin {
namespace {

thread_local int device;
thread_local cudaError_t last_error;
thread_local const CUstream_st *running, *capturing;
cudaError_t fatal_fault;

thread_local bool stalled;

cudaError_t try_to_reach(cudaStream_t stream, uint64_t until) {
    auto held = lock();
    require_no_capture();
    require(!stream || !stream->capture, "a stream cannot be waited for while it is captured");
    return !stream || drain(stream, until) ? outcome() : cudaErrorNotReady;
}

cudaError_t reach(cudaStream_t stream, uint64_t until) {
    for (;;) {
        cudaError_t result = try_to_reach(stream, until);
        if (result != cudaErrorNotReady)
            return result;
        usleep(500);
    }
}

template <class T> T read_locked(const T &value) {
    auto held = lock();
    return value;
}

} // namespace

bool drain(cudaStream_t stream, uint64_t until) {
    const CUstream_st *outer = running;
    running = stream;
    stalled = false;
    while (stream->finished < until && !fatal_fault && !stalled) {
        stream->queue.front()();
        if (!stalled) {
            stream->queue.pop_front();
            stream->finished++;
        }
    }
    running = outer;
    if (!outer)
        seal_memory();
    return !stalled;
}

void stall() {
    stalled = true;
}

std::unique_lock<std::recursive_mutex> lock() {
    static std::recursive_mutex mutex;
    return std::unique_lock(mutex);
}

void violation(const char *rule) {
    fprintf(stderr, "CUDA stand-in: %s\n", rule);
    abort();
}

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? atol(text) : otherwise;
}

void trace(const char *what) {
    static const bool wanted = setting("STANDIN_TRACE", 0);
    if (wanted)
        fprintf(stderr, "trace: %s\n", what);
}

cudaError_t outcome(cudaError_t result) {
    if (fatal_fault)
        result = fatal_fault;
    if (result != cudaSuccess)
        last_error = result;
    return result;
}

void suffer_fatal_fault() {
    fatal_fault = cudaErrorIllegalAddress;
}

int current_device() {
    return device;
}

const CUstream_st *running_stream() {
    return running;
}

void require_no_capture() {
    require(!capturing, "this call is forbidden while its thread captures");
}

cudaError_t append(cudaStream_t stream, work what) {
    require(stream, "the default stream would wait for every session");
    require(stream->device == device, "the stream is not of this thread's current device");
    require(!stream->capture || stream == capturing, "another thread is capturing the stream");
    if (stream->capture) {
        stream->capture->nodes.push_back(std::move(what));
    } else if (!fatal_fault) {
        stream->queue.push_back(std::move(what));
        stream->queued++;
    }
    return outcome();
}

cudaError_t enqueue(cudaStream_t stream, work what) {
    static long kernels, refused = setting("STANDIN_REFUSE_AT", 0);
    return ++kernels == refused ? outcome(cudaErrorMemoryAllocation)
                                : append(stream, std::move(what));
}

} // namespace standin

using namespace standin;

cudaError_t cudaGetDeviceCount(int *count) {
    *count = (int)setting("STANDIN_DEVICES", 2);
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int wanted) {
    require(wanted >= 0 && wanted < setting("STANDIN_DEVICES", 2), "there is no such device");
    device = wanted;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    *properties = {};
    properties->major = 9;
    properties->multiProcessorCount = (int)setting("STANDIN_SMS", 132);
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    auto held = lock();
    cudaError_t last = fatal_fault ? fatal_fault : last_error;
    last_error = cudaSuccess;
    return last;
}

const char *cudaGetErrorString(cudaError_t error) {
    if (error == cudaErrorIllegalAddress)
        return "an illegal memory access was encountered";
    return error == cudaErrorMemoryAllocation ? "out of memory" : "some other error";
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *kernel) {
    auto held = lock();
    require(kernel, "there is no such kernel");
    *attributes = {};
    return outcome();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    auto held = lock();
    require(flags == cudaStreamNonBlocking, "a stream must be non-blocking");
    *stream = new CUstream_st{device};
    return outcome();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    require(stream, "the default stream would wait for every session");
    return reach(stream, read_locked(stream->queued));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    require(stream, "the default stream would wait for every session");
    return try_to_reach(stream, read_locked(stream->queued));
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    auto held = lock();
    return append(stream, [=] { function(argument); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    auto held = lock();
    require(flags & cudaEventBlockingSync, "waiting for this event would spin");
    *event = new CUevent_st{device};
    return outcome();
}

/* Most events are ready at the second query, and the others only once a caller has given up
 * spinning. */
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    static unsigned records;
    auto held = lock();
    require(stream && !stream->capture, "an event cannot be waited for in a capture");
    require(event->device == stream->device, "the event and the stream are of different devices");
    *event = {event->device, stream, stream->queued,
              std::chrono::milliseconds(++records % 16 ? 0 : 2)};
    return outcome();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    CUevent_st recorded = read_locked(*event);
    trace("wait");
    return reach(recorded.stream, recorded.after);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    auto held = lock();
    require_no_capture();
    auto now = std::chrono::steady_clock::now();
    if (!event->first_query) {
        event->first_query = now;
        return cudaErrorNotReady;
    }
    if (now < *event->first_query + event->delay)
        return cudaErrorNotReady;
    cudaError_t result = try_to_reach(event->stream, event->after);
    if (result != cudaErrorNotReady)
        trace("wait");
    return result;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    auto held = lock();
    return append(stream, [recorded = *event] {
        if (recorded.stream)
            drain(recorded.stream, recorded.after);
    });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    auto held = lock();
    require_no_capture();
    require(mode == cudaStreamCaptureModeThreadLocal, "a capture must be thread-local");
    require(stream && !stream->capture, "the stream cannot be captured");
    stream->capture = new CUgraph_st;
    capturing = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    auto held = lock();
    require(stream == capturing, "a capture must end on the thread that began it");
    std::unique_ptr<CUgraph_st> captured(stream->capture);
    capturing = nullptr;
    *graph = stream->capture = nullptr;
    if (setting("STANDIN_NO_GRAPHS", 0))
        return outcome(cudaErrorStreamCaptureInvalidated);
    *graph = captured.release();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long) {
    *made = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t launched, cudaStream_t stream) {
    auto held = lock();
    trace("replay");
    return append(stream, [graph = launched->graph] {
        for (const work &node : graph->nodes)
            node();
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t launched) {
    delete launched;
    return cudaSuccess;
}
