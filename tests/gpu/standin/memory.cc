/* Device memory is pages without access. A fault opens them to the work that is running, if the
 * allocation is alive at that point in the streams' order, and is otherwise a violation. */
#include "tests/gpu/standin/machine.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

struct CUmemPoolHandle_st {
    int device;
    size_t used = 0;
};

namespace standin {
namespace {

constexpr size_t ALIGNMENT = 256, DIRTIED_BYTES = 1 << 20, QUARANTINED = 4096;
constexpr char DIRT = '\xFF';

/* It ends as near to the guard page after it as its alignment allows. */
struct allocation {
    cudaMemPool_t pool;
    char *pages, *start;
    size_t page_bytes, bytes;
    enum { PROMISED, ALIVE, FREED } state = PROMISED;
    bool free_is_queued = false, is_open = false, was_touched = false;
};

/* Never destroyed, since other threads may outlive main. */
auto &allocations = *new std::map<const char *, allocation>;
auto &pinned = *new std::map<const char *, size_t>;
auto &opened = *new std::vector<const char *>;
auto &quarantine = *new std::deque<const char *>;
const size_t page = (size_t)sysconf(_SC_PAGESIZE);
struct sigaction earlier_action;

size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

allocation *find(const void *address) {
    auto after = allocations.upper_bound((const char *)address);
    if (after == allocations.begin())
        return nullptr;
    allocation &found = (--after)->second;
    return address < found.pages + found.page_bytes + page ? &found : nullptr;
}

void open(allocation &block) {
    mprotect(block.pages, block.page_bytes, PROT_READ | PROT_WRITE);
    block.is_open = true;
    opened.push_back(block.pages);
    if (!block.was_touched) {
        memset(block.pages, DIRT, std::min(block.page_bytes, DIRTIED_BYTES));
        memset(block.pages + block.page_bytes - page, DIRT, page);
    }
    block.was_touched = true;
}

void close(allocation &block) {
    if (!block.is_open)
        return;
    require(std::all_of(block.start + block.bytes, block.pages + block.page_bytes,
                        [](char byte) { return byte == DIRT; }),
            "a write past the end of an allocation");
    mprotect(block.pages, block.page_bytes, PROT_NONE);
    block.is_open = false;
}

void on_fault(int, siginfo_t *fault, void *) {
    auto held = lock();
    allocation *block = find(fault->si_addr);
    if (!block) {
        sigaction(SIGSEGV, &earlier_action, nullptr); /* The access is then tried again. */
        return;
    }
    require(running_stream(), "host code touched device memory");
    require(block->state != allocation::FREED, "device memory was used after it was freed");
    require(block->state == allocation::ALIVE, "another stream's allocation was not waited for");
    require(block->pool->device == running_stream()->device, "memory of another device was used");
    require(fault->si_addr < block->pages + block->page_bytes,
            "an access past the end of an allocation");
    open(*block);
}

void watch_faults() {
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, &earlier_action);
}

void release(allocation &block) {
    require(block.state == allocation::ALIVE, "another stream's allocation was not waited for");
    close(block);
    block.state = allocation::FREED;
    if (block.was_touched)
        madvise(block.pages, block.page_bytes, MADV_DONTNEED);
    quarantine.push_back(block.pages);
    if (quarantine.size() <= QUARANTINED)
        return;
    auto oldest = allocations.find(quarantine.front());
    munmap(oldest->second.pages, oldest->second.page_bytes + page);
    allocations.erase(oldest);
    quarantine.pop_front();
}

bool is_pinned(const void *address, size_t bytes) {
    auto after = pinned.upper_bound((const char *)address);
    if (after == pinned.begin())
        return false;
    auto [start, size] = *std::prev(after);
    return (const char *)address + bytes <= start + size;
}

size_t capacity() {
    return (size_t)setting("STANDIN_MEMORY", 4L << 30);
}

} // namespace

bool is_device_memory(const void *address, size_t bytes) {
    const allocation *block = find(address);
    return block && !block->free_is_queued && address >= block->start &&
           (const char *)address + bytes <= block->start + block->bytes;
}

void seal_memory() {
    for (const char *pages : opened)
        if (allocation *block = find(pages))
            close(*block);
    opened.clear();
}

} // namespace standin

using namespace standin;

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const cudaMemPoolProps *properties) {
    static std::once_flag once;
    auto held = lock();
    std::call_once(once, watch_faults);
    require(properties->allocType == cudaMemAllocationTypePinned &&
                properties->location.type == cudaMemLocationTypeDevice,
            "a pool is of pinned memory on a device");
    *pool = new CUmemPoolHandle_st{properties->location.id};
    return outcome();
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void *) {
    return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) {
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = capacity();
    return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void **address, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
    auto held = lock();
    require_no_capture();
    require(bytes > 0, "an allocation of no bytes");
    if (outcome() != cudaSuccess || bytes > capacity() - pool->used)
        return outcome(cudaErrorMemoryAllocation);
    size_t page_bytes = round_up(bytes, page);
    char *pages = (char *)mmap(nullptr, page_bytes + page, PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
        return outcome(cudaErrorMemoryAllocation);
    allocation &block = allocations[pages];
    block = {pool, pages, pages + page_bytes - round_up(bytes, ALIGNMENT), page_bytes, bytes};
    pool->used += bytes;
    *address = block.start;
    return append(stream, [&block] { block.state = allocation::ALIVE; });
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) {
    auto held = lock();
    require_no_capture();
    allocation *block = find(address);
    require(block && block->start == address && !block->free_is_queued,
            "that is no allocation, or it was freed before");
    block->free_is_queued = true;
    block->pool->used -= block->bytes;
    return append(stream, [block] { release(*block); });
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned) {
    auto held = lock();
    require_no_capture();
    *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*address == MAP_FAILED)
        return outcome(cudaErrorMemoryAllocation);
    pinned[(const char *)*address] = bytes;
    trace(bytes >= DIRTIED_BYTES ? "pin" : "pin little");
    return outcome();
}

cudaError_t cudaFreeHost(void *address) {
    auto held = lock();
    require_no_capture();
    auto found = pinned.find((const char *)address);
    require(found != pinned.end(), "that is no allocation, or it was freed before");
    munmap(address, found->second);
    pinned.erase(found);
    trace("unpin");
    return outcome();
}

cudaError_t cudaMemsetAsync(void *address, int byte, size_t bytes, cudaStream_t stream) {
    auto held = lock();
    require(is_device_memory(address, bytes), "a fill is not within an allocation");
    return append(stream, [=] { memset(address, byte, bytes); });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    auto held = lock();
    require(kind == cudaMemcpyDeviceToHost ? is_pinned(to, bytes) : is_device_memory(to, bytes),
            "a copy's target is not pinned, or not within an allocation");
    require(kind == cudaMemcpyHostToDevice ? is_pinned(from, bytes) : is_device_memory(from, bytes),
            "a copy's source is not pinned, or not within an allocation");
    return append(stream, [=] { memcpy(to, from, bytes); });
}
