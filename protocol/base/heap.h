/* A heap is a set of pages with a footprint. Each tenant has its own, so that no page is shared by
 * two tenants and the holes that one leaves count against it alone. A heap lasts as long as the
 * process. Any thread. */
#pragma once

#include "protocol/base/slabs.h"

typedef struct td_heap {
    td_footprint footprint;
    td_slabs slabs;
    struct td_heap *next;
} td_heap;

/* For all that belongs to no tenant. It has no limit but the process's. */
extern td_heap td_common_heap;

/* NULL when the system has no memory. */
td_heap *td_heap_create(size_t limit);

/* Returns pages that no block uses to the system, of the kind that would end a shortage that `heap`
 * has met. False if they came to less than `wanted` bytes. */
bool td_heap_purge(td_heap *heap, td_shortage shortage, size_t wanted);
