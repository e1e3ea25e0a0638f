#include "protocol/base/footprint.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#define LARGEST_SYSTEM_MARGIN ((size_t)32 << 20)

static td_footprint process = {.limit = SIZE_MAX};

size_t td_page_size(void) {
    return (size_t)getpagesize();
}

void td_footprint_limit_process(size_t bytes) {
    process.limit = bytes;
}

static size_t process_limit_less(size_t margin) {
    size_t limit = process.limit;
    return limit > margin ? limit - margin : 0;
}

td_shortage td_footprint_add(td_footprint *heap, size_t bytes, size_t fresh, size_t margin) {
    if (!td_add_within(&heap->bytes, bytes, heap->limit))
        return TD_HEAP_IS_FULL;
    if (fresh > 0 && !td_add_within(&process.bytes, fresh, process_limit_less(margin))) {
        heap->bytes -= bytes;
        return TD_PROCESS_IS_FULL;
    }
    return TD_NO_SHORTAGE;
}

void td_footprint_remove(td_footprint *heap, size_t bytes, size_t returned) {
    if (bytes > 0)
        heap->bytes -= bytes;
    process.bytes -= returned;
}

static void *map(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static bool system_has_room(size_t bytes) {
    void *trial = map(bytes);
    if (trial)
        td_unmap_pages(trial, bytes);
    return trial != NULL;
}

void *td_map_pages(size_t bytes, size_t margin) {
    void *pages = map(bytes);
    if (!pages || margin == 0 || system_has_room(TD_MIN(margin, LARGEST_SYSTEM_MARGIN)))
        return pages;
    td_unmap_pages(pages, bytes);
    return NULL;
}

void td_unmap_pages(void *pages, size_t bytes) {
    /* Unmapping can split a mapping, which fails at the kernel's limit on their number. */
    if (munmap(pages, bytes) != 0)
        madvise(pages, bytes, MADV_DONTNEED);
}
