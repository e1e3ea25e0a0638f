/* The small blocks of one heap, for memory.c. Any thread. */
#pragma once

#include "protocol/base/footprint.h"

#include <pthread.h>
#include <stdint.h>
#include <sys/queue.h>

#define TD_LARGEST_SLOT ((size_t)256 << 10)
#define TD_SIZE_CLASSES 80

/* A slot begins this far past a multiple of 64, so that what follows a block's header is aligned.
 */
#define TD_SLOT_OFFSET 32

typedef struct td_slab td_slab;

/* The slabs of one size class. */
typedef struct {
    pthread_mutex_t lock;           /* guards the lists, and the slabs' bookkeeping */
    LIST_HEAD(, td_slab) available; /* those with a free slot */
    TAILQ_HEAD(, td_slab) idle;     /* those that may have idle pages, by when they first had one */
    atomic_bool has_idle;           /* lets a search pass the bin without its lock */
    td_footprint *footprint;

    /* A freed slot that its slab still counts as live, or NULL. It needs no lock. */
    _Atomic(struct td_slab_slot *) cached_slot;
} td_bin;

typedef struct {
    td_bin bins[TD_SIZE_CLASSES];
} td_slabs;

typedef struct td_slab_slot {
    td_slab *slab;
    uint32_t index;
    void *memory;
} td_slab_slot;

void td_slabs_init(td_slabs *slabs, td_footprint *footprint);

/* Finds room for 1 to TD_LARGEST_SLOT bytes. `margin` is as in td_footprint_add. */
TD_MUST_USE td_shortage td_slab_alloc(td_slabs *slabs, size_t bytes, size_t margin,
                                      td_slab_slot *slot);

/* `bytes` is what the slot was taken for. */
void td_slab_free(td_slab *slab, uint32_t index, size_t bytes);

/* Returns idle pages to the system until `wanted` bytes have gone, and says how many did. */
size_t td_slabs_purge(td_slabs *slabs, size_t wanted);

/* The slabs' part of td_memory_trim. */
bool td_slabs_trim(td_slabs *slabs);
