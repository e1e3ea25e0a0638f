/* NCCL's communicators and three collectives, between processes, over shared memory.
 *
 * It takes the worst that NCCL may do. A call is in progress, with nothing on its stream, until it
 * has been polled twice. A rank that has died or stalls leaves the others' streams stuck. An
 * aborted collective leaves wrong elements, and lets the other ranks finish with wrong ones and no
 * error. A GPU is known by its number and by NCCL_HOSTID, so processes without that share their
 * GPUs. */
#include "tests/gpu/standin/machine.h"

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <memory>
#include <set>
#include <string>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>

namespace standin {
namespace {

constexpr int MOST_RANKS = 8, POLLS_IN_PROGRESS = 2;
constexpr size_t PIECE_BYTES = 256 << 10;

struct terms {
    enum { ALL_REDUCE, ALL_GATHER, BROADCAST } kind;
    ncclDataType_t type;
    int option; /* the reduction, or the root */
    size_t count;

    bool operator==(const terms &other) const {
        return kind == other.kind && type == other.type && option == other.option &&
               count == other.count;
    }
    size_t bytes() const {
        if (type == ncclUint8)
            return count;
        return count * (type == ncclFloat32 ? 4 : 8);
    }
};

/* Elements cross in rounds. In each, every rank offers a piece and then takes the others'. */
struct rank_slot {
    std::atomic<bool> is_taken, has_aborted;
    char gpu[128];
    std::atomic<uint64_t> offered, taken;
    terms wanted;
    alignas(8) char piece[PIECE_BYTES];
};

/* One rank's view of the memory that all of them map. Its queued work keeps it. */
struct shared_ranks {
    rank_slot *slots;
    int rank, size;

    ~shared_ranks() {
        munmap(slots, MOST_RANKS * sizeof(rank_slot));
    }
    rank_slot &own() const {
        return slots[rank];
    }
    template <class Test> bool all(Test test) const {
        return std::all_of(slots, slots + size,
                           [&](const rank_slot &each) { return each.has_aborted || test(each); });
    }
};

template <class T> void reduce(const shared_ranks &at, int reduction, char *to, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(T); i++) {
        T result = ((const T *)at.slots[0].piece)[i];
        for (int rank = 1; rank < at.size; rank++) {
            T term = ((const T *)at.slots[rank].piece)[i];
            if (reduction == ncclSum)
                result += term;
            else if (result != result || (reduction == ncclMin ? term < result : term > result))
                result = term; /* A NaN loses, as in fmin and fmax. */
        }
        ((T *)to)[i] = result;
    }
}

struct collective {
    std::shared_ptr<const shared_ranks> at;
    terms wanted;
    const char *from;
    char *to;
    bool never_starts;
    size_t done = 0;

    void take(size_t bytes) const {
        if (wanted.kind == terms::BROADCAST)
            memcpy(to + done, at->slots[wanted.option].piece, bytes);
        else if (wanted.kind == terms::ALL_GATHER)
            for (int rank = 0; rank < at->size; rank++)
                memcpy(to + (rank * wanted.bytes()) + done, at->slots[rank].piece, bytes);
        else if (wanted.type == ncclFloat32)
            reduce<float>(*at, wanted.option, to + done, bytes);
        else if (wanted.type == ncclFloat64)
            reduce<double>(*at, wanted.option, to + done, bytes);
        else if (wanted.type == ncclInt64)
            reduce<int64_t>(*at, wanted.option, to + done, bytes);
        else
            reduce<uint64_t>(*at, wanted.option, to + done, bytes);
    }

    /* False if it must wait for another rank. */
    bool run_round() {
        rank_slot &own = at->own();
        uint64_t round = own.taken + 1;
        size_t bytes = std::min(wanted.bytes() - done, PIECE_BYTES);
        if (own.offered < round) {
            if (!at->all([&](const rank_slot &each) { return each.taken >= round - 1; }))
                return false;
            own.wanted = wanted;
            memcpy(own.piece, from + done, bytes);
            own.offered = round;
        }
        if (!at->all([&](const rank_slot &each) { return each.offered >= round; }))
            return false;
        require(at->all([&](const rank_slot &each) { return each.wanted == wanted; }),
                "the ranks are at different collectives");
        take(bytes);
        if (std::any_of(at->slots, at->slots + at->size,
                        [&](const rank_slot &each) { return each.offered < round; }))
            memset(to + done, 0xFF, bytes);
        done += bytes;
        own.taken = round;
        return true;
    }

    void operator()() {
        while (done < wanted.bytes() && !at->own().has_aborted)
            if (never_starts || !run_round())
                return stall();
    }
};

std::set<int> devices_in_use;
const char *last_error = "";

bool is_set(const char *name, const char *start) {
    const char *value = getenv(name);
    return value && strncmp(value, start, strlen(start)) == 0;
}

void check_environment() {
    require(is_set("NCCL_SOCKET_IFNAME", "=") && strlen(getenv("NCCL_SOCKET_IFNAME")) > 1,
            "NCCL would pick an interface by itself");
    require(is_set("NCCL_RAS_ENABLE", "0"), "NCCL would open its status service");
    trace((std::string("interface ") + getenv("NCCL_SOCKET_IFNAME")).c_str());
}

} // namespace
} // namespace standin

using namespace standin;

struct ncclComm {
    std::shared_ptr<const shared_ranks> at;
    int device, own_file;
    std::thread::id caller = std::this_thread::get_id();
    ncclResult_t state = ncclInProgress;
    int polls = 0;
    cudaStream_t stream = nullptr;
    work pending;

    void check_caller() const {
        require(caller == std::this_thread::get_id(), "a communicator is for one thread");
    }

    ncclResult_t meet() const {
        std::set<std::string> gpus;
        for (const rank_slot *each = at->slots; each < at->slots + at->size; each++) {
            if (!each->is_taken)
                return ncclInProgress;
            gpus.insert(each->gpu);
        }
        if (gpus.size() == (size_t)at->size)
            return ncclSuccess;
        last_error = "Duplicate GPU detected";
        return ncclInvalidUsage;
    }

    ncclResult_t begin(terms wanted, const void *from, void *to, cudaStream_t on) {
        static long collectives, stalling = setting("STANDIN_STALL_AT", 0);
        auto held = lock();
        check_caller();
        require(state == ncclSuccess, "the communicator's last call has failed, or is in progress");
        require(device == current_device(), "the communicator is not of the current device");
        require(on && !on->capture, "all ranks would have to capture a collective together");
        size_t copies = wanted.kind == terms::ALL_GATHER ? at->size : 1;
        require(is_device_memory(from, wanted.bytes()) &&
                    is_device_memory(to, copies * wanted.bytes()),
                "a collective's elements are not within an allocation");
        trace("collective");
        pending = collective{at, wanted, (const char *)from, (char *)to, ++collectives == stalling};
        stream = on;
        polls = 0;
        state = ncclInProgress;
        return state;
    }
};

ncclResult_t ncclGetVersion(int *version) {
    *version = (int)setting("STANDIN_NCCL", NCCL_VERSION_CODE);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage ? "invalid usage" : "unhandled system error";
}

const char *ncclGetLastError(ncclComm_t) {
    return last_error;
}

/* The id is the path of a file in memory, which rank 0 holds open. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    check_environment();
    trace("invitation");
    int file = memfd_create("nccl-standin", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, MOST_RANKS * sizeof(rank_slot)) != 0)
        return ncclSystemError;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    auto held = lock();
    check_environment();
    require(config && config->blocking == 0, "a blocking communicator would wait for ever");
    require(rank >= 0 && rank < size && size <= MOST_RANKS, "there is no such rank");
    require(devices_in_use.insert(current_device()).second, "two groups on one GPU can deadlock");
    int file = open(id.internal, O_RDWR | O_CLOEXEC);
    void *slots =
        mmap(nullptr, MOST_RANKS * sizeof(rank_slot), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (file >= 0)
        close(file);
    if (slots == MAP_FAILED) {
        devices_in_use.erase(current_device());
        return ncclSystemError;
    }
    *made = new ncclComm{
        std::shared_ptr<shared_ranks>(new shared_ranks{(rank_slot *)slots, rank, size}),
        current_device(), rank == 0 ? atoi(strrchr(id.internal, '/') + 1) : -1};
    rank_slot &own = (*made)->at->own();
    const char *host = getenv("NCCL_HOSTID");
    snprintf(own.gpu, sizeof own.gpu, "%d on %s", current_device(), host ? host : "");
    own.is_taken = true;
    return ncclInProgress;
}

/* Polling also moves the stream on, since other ranks may depend on work that nobody here awaits.
 */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    auto held = lock();
    comm->check_caller();
    if (comm->state == ncclSuccess && comm->stream) {
        drain(comm->stream, comm->stream->queued);
    } else if (comm->state == ncclInProgress && ++comm->polls >= POLLS_IN_PROGRESS) {
        comm->state = comm->stream ? ncclSuccess : comm->meet();
        if (comm->stream && append(comm->stream, std::move(comm->pending)) != cudaSuccess)
            comm->state = ncclUnhandledCudaError;
    }
    *state = comm->state;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    auto held = lock();
    comm->check_caller();
    trace("abort");
    comm->at->own().has_aborted = true;
    devices_in_use.erase(comm->device);
    if (comm->own_file >= 0)
        close(comm->own_file);
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
    return comm->begin({terms::ALL_REDUCE, type, reduction, count}, from, to, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    return comm->begin({terms::ALL_GATHER, type, 0, count}, from, to, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    return comm->begin({terms::BROADCAST, type, root, count}, from, to, stream);
}
