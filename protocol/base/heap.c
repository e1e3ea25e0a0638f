/* The list of all heaps, and purging across it. A heap that is at its own limit purges its own
 * slabs. When the process is at its limit, the idle pages of mappings go first, since they belong
 * to no heap, and then those of every heap's slabs. */
#include "protocol/base/heap.h"

#include "protocol/base/mappings.h"
#include "protocol/base/memory.h"

#include <stdlib.h>

td_heap td_common_heap = {.footprint = {.limit = TD_UNLIMITED}};

/* The list only ever grows, at its front, so it is walked without a lock. */
static _Atomic(td_heap *) heaps = &td_common_heap;

/* Early, so that other constructors can allocate. */
__attribute__((constructor(101))) static void set_up_common_heap(void) {
    td_slabs_init(&td_common_heap.slabs, &td_common_heap.footprint);
}

td_heap *td_heap_create(size_t limit) {
    td_heap *heap = malloc(sizeof *heap);
    if (!heap)
        return NULL;
    heap->footprint = (td_footprint){.limit = limit};
    td_slabs_init(&heap->slabs, &heap->footprint);
    heap->next = heaps;
    while (!atomic_compare_exchange_weak(&heaps, &heap->next, heap))
        continue;
    return heap;
}

bool td_heap_purge(td_heap *heap, td_shortage shortage, size_t wanted) {
    if (shortage == TD_HEAP_IS_FULL)
        return td_slabs_purge(&heap->slabs, wanted) >= wanted;
    size_t purged = td_mappings_purge(wanted);
    for (td_heap *each = heaps; each && purged < wanted; each = each->next)
        purged += td_slabs_purge(&each->slabs, wanted - purged);
    return purged >= wanted;
}

bool td_memory_trim(void) {
    bool some_remain = td_mappings_trim();
    for (td_heap *each = heaps; each; each = each->next)
        some_remain |= td_slabs_trim(&each->slabs);
    return some_remain;
}
