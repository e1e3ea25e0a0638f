#include "protocol/pages.h"

#include "protocol/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#define GRANULE ((size_t)64 << 10) /* a multiple of every page size in use */
#define HUGE_PAGE ((size_t)2 << 20)
#define CACHED_BLOCKS 64
#define CACHED_BYTES ((size_t)384 << 20)

typedef struct {
    void *pages;
    size_t bytes;
    bool stale; /* it was already here at the last trim */
} block;

static struct {
    pthread_mutex_t lock;
    block blocks[CACHED_BLOCKS]; /* oldest first */
    size_t count, bytes;
} cache = {.lock = PTHREAD_MUTEX_INITIALIZER};

static block remove_cached(size_t index) {
    block removed = cache.blocks[index];
    for (cache.count--; index < cache.count; index++)
        cache.blocks[index] = cache.blocks[index + 1];
    cache.bytes -= removed.bytes;
    return removed;
}

/* The newest block that wastes an eighth at most: it is the likeliest to be in the CPU's cache. */
static block take_cached(size_t bytes) {
    block found = {0};
    pthread_mutex_lock(&cache.lock);
    for (size_t i = cache.count; i-- > 0 && !found.pages;)
        if (cache.blocks[i].bytes >= bytes && cache.blocks[i].bytes - bytes <= bytes / 8)
            found = remove_cached(i);
    pthread_mutex_unlock(&cache.lock);
    return found;
}

static void *map_pages(size_t bytes) {
    size_t slack = bytes >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *mapped =
        mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    if (!slack)
        return mapped;
    size_t before = -(uintptr_t)mapped % HUGE_PAGE;
    if (before)
        munmap(mapped, before);
    munmap(mapped + before + bytes, slack - before);
    madvise(mapped + before, bytes, MADV_HUGEPAGE);
    return mapped + before;
}

void *td_pages_take(size_t *bytes) {
    *bytes = (*bytes + GRANULE - 1) / GRANULE * GRANULE;
    block found = take_cached(*bytes);
    if (!found.pages)
        return map_pages(*bytes);
    *bytes = found.bytes;
    return found.pages;
}

static void unmap_all(const block *blocks, size_t count) {
    for (size_t i = 0; i < count; i++)
        munmap(blocks[i].pages, blocks[i].bytes);
}

void td_pages_give_back(void *pages, size_t bytes) {
    if (bytes > CACHED_BYTES / 2) {
        munmap(pages, bytes);
        return;
    }
    block evicted[CACHED_BLOCKS];
    size_t count = 0;
    pthread_mutex_lock(&cache.lock);
    while (cache.count == CACHED_BLOCKS || cache.bytes + bytes > CACHED_BYTES)
        evicted[count++] = remove_cached(0);
    cache.blocks[cache.count++] = (block){pages, bytes, false};
    cache.bytes += bytes;
    pthread_mutex_unlock(&cache.lock);
    unmap_all(evicted, count);
}

bool td_memory_trim(void) {
    block evicted[CACHED_BLOCKS];
    size_t count = 0;
    pthread_mutex_lock(&cache.lock);
    while (cache.count > 0 && cache.blocks[0].stale)
        evicted[count++] = remove_cached(0);
    for (size_t i = 0; i < cache.count; i++)
        cache.blocks[i].stale = true;
    bool some_remain = cache.count > 0;
    pthread_mutex_unlock(&cache.lock);
    unmap_all(evicted, count);
    return some_remain;
}
