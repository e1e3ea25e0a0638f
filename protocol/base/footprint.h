/* A footprint counts pages that may be resident: those of live blocks, with the holes between them,
 * and those kept for reuse. Accounts alone cannot bound the process's memory, because a block that
 * is freed is refunded even if its page must stay for a neighbour's sake.
 *
 * Each heap has a footprint, and so has the process. A page is counted before it is first written,
 * and until the system has taken it back. Any thread. */
#pragma once

#include "protocol/base/status.h"

#include <stdatomic.h>

typedef struct {
    atomic_size_t bytes, limit;
} td_footprint;

/* Which limit refused some pages, from the narrowest to the widest. */
typedef enum {
    TD_NO_SHORTAGE,
    TD_HEAP_IS_FULL,
    TD_PROCESS_IS_FULL,
    TD_SYSTEM_IS_FULL,
} td_shortage;

size_t td_page_size(void);

/* Adds to a count that several threads share, unless that would take it past `limit`. */
static inline bool td_add_within(atomic_size_t *count, size_t more, size_t limit) {
    size_t before = atomic_load_explicit(count, memory_order_relaxed);
    do {
        if (before > limit || more > limit - before)
            return false;
    } while (!atomic_compare_exchange_weak(count, &before, before + more));
    return true;
}

/* The process's footprint has no limit until this is called. */
void td_footprint_limit_process(size_t bytes);

/* Counts `bytes` more for a heap, and `fresh` more for the process, which must stay `margin` bytes
 * short of its limit. The two differ when idle pages, which the process already counts, are reused.
 */
TD_MUST_USE td_shortage td_footprint_add(td_footprint *heap, size_t bytes, size_t fresh,
                                         size_t margin);

/* The reverse: `returned` bytes have gone back to the system. `heap` may be NULL if `bytes` is 0.
 */
void td_footprint_remove(td_footprint *heap, size_t bytes, size_t returned);

/* Maps fresh pages without counting them, or gives NULL. The system has limits of its own, such as
 * ulimit -v. With a `margin`, this also fails if the system has no room left for the margin, which
 * keeps that room for the callers that have none. */
void *td_map_pages(size_t bytes, size_t margin);
void td_unmap_pages(void *pages, size_t bytes);
