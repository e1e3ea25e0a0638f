/* Each large block is one mmap. Page faults cost more than filling the pages does, so a freed
 * mapping waits in a cache, which all heaps share, for a block of about its size. A mapping has
 * three parts:
 *
 *     | usable: the block's | idle: resident, from an earlier use | absent |
 *
 * Idle pages count in the footprint of the process but of no heap, and are purged when anyone needs
 * the room. The mappings that have some are on one of two lists:
 *
 *     cached    freed, so all their resident pages are idle
 *     filling   taken from the cache for bytes that are still arriving (see td_grow)
 *
 * So a fast sender writes to pages that are already resident, and a slow one cannot keep those
 * pages from others.
 *
 * A trim purges the mappings that are stale, and marks the rest as stale. Any use clears the mark.
 */
#include "protocol/base/mappings.h"

#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/queue.h>

#define HUGE_PAGE ((size_t)2 << 20)
#define CACHED_MAPPINGS 64
#define CACHED_BYTES ((size_t)384 << 20)

struct td_mapping {
    td_footprint *heap; /* NULL while it is cached */
    size_t bytes, usable, resident;
    TAILQ_ENTRY(td_mapping) link;
    bool is_huge;  /* it takes huge pages */
    bool is_stale; /* it was already in its list at the last trim */
};
_Static_assert(sizeof(td_mapping) <= TD_MAPPING_HEADER, "a mapping's bookkeeping fits");

TAILQ_HEAD(mapping_list, td_mapping);

/* The lock guards the lists, which are oldest first, and the mappings that are in them. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mapping_list cached = TAILQ_HEAD_INITIALIZER(cached);
static struct mapping_list filling = TAILQ_HEAD_INITIALIZER(filling);
static size_t cached_count, cached_bytes;

static size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

/* The cache. */

static td_mapping *remove_cached(td_mapping *mapping) {
    TAILQ_REMOVE(&cached, mapping, link);
    cached_count--;
    cached_bytes -= mapping->bytes;
    return mapping;
}

/* Its largest mapping may be of any size, as the arena of a training step is. */
static bool is_cache_overfull(void) {
    size_t largest = 0;
    const td_mapping *mapping;
    if (cached_bytes > CACHED_BYTES) {
        TAILQ_FOREACH (mapping, &cached, link) {
            largest = mapping->bytes > largest ? mapping->bytes : largest;
        }
    }
    return cached_count > CACHED_MAPPINGS || cached_bytes - largest > CACHED_BYTES;
}

/* The newest that is at most an eighth too large: it is likeliest to be in the CPU's cache. */
static td_mapping *find_cached(size_t bytes) {
    td_mapping *mapping = NULL;
    TAILQ_FOREACH_REVERSE (mapping, &cached, mapping_list, link)
        if (mapping->bytes >= bytes && mapping->bytes - bytes <= bytes / 8)
            return mapping;
    return NULL;
}

static size_t unmap(td_mapping *mapping) {
    size_t resident = mapping->resident;
    td_unmap_pages(mapping, mapping->bytes);
    td_footprint_remove(NULL, 0, resident);
    return resident;
}

/* Allocating. */

/* Writing one byte makes a whole huge page resident, so they are off until the usable part is at
 * least that large. */
static void choose_page_size(td_mapping *mapping) {
    bool is_huge = mapping->usable >= HUGE_PAGE;
    if (is_huge != mapping->is_huge)
        madvise(mapping, mapping->bytes, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    mapping->is_huge = is_huge;
}

static size_t whole_pages(size_t usable, size_t bytes) {
    size_t page = td_page_size();
    size_t rounded = round_up(usable, page);
    return TD_MIN(rounded < HUGE_PAGE ? rounded : round_up(rounded, HUGE_PAGE), bytes);
}

/* A huge page must be aligned to its size, so this maps one more and unmaps both ends. */
static char *map_aligned(size_t bytes, size_t margin) {
    if (bytes < HUGE_PAGE)
        return td_map_pages(bytes, margin);
    char *mapped = td_map_pages(bytes + HUGE_PAGE, margin);
    if (!mapped)
        return NULL;
    size_t before = -(uintptr_t)mapped % HUGE_PAGE;
    if (before)
        td_unmap_pages(mapped, before);
    td_unmap_pages(mapped + before + bytes, HUGE_PAGE - before);
    return mapped + before;
}

static td_shortage take_fresh(td_footprint *heap, size_t bytes, size_t usable, size_t margin,
                              td_mapping **mapping) {
    usable = whole_pages(usable, bytes);
    td_shortage shortage = td_footprint_add(heap, usable, usable, margin);
    if (shortage != TD_NO_SHORTAGE)
        return shortage;
    td_mapping *made = (td_mapping *)map_aligned(bytes, margin);
    if (!made) {
        td_footprint_remove(heap, usable, usable);
        return TD_SYSTEM_IS_FULL;
    }
    bool is_huge = usable >= HUGE_PAGE;
    madvise(made, bytes, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    *made = (td_mapping){heap, bytes, usable, usable, .is_huge = is_huge};
    *mapping = made;
    return TD_NO_SHORTAGE;
}

static bool has_idle_pages(const td_mapping *mapping) {
    return mapping->resident > mapping->usable;
}

/* Makes more of a mapping usable, and moves it to the list that it then belongs on, if any. The
 * caller holds the lock. */
static td_shortage grow_usable(td_mapping *mapping, td_footprint *heap, size_t usable,
                               size_t margin) {
    usable = whole_pages(usable, mapping->bytes);
    size_t resident = TD_MAX(usable, mapping->resident);
    td_shortage shortage =
        td_footprint_add(heap, usable - mapping->usable, resident - mapping->resident, margin);
    if (shortage != TD_NO_SHORTAGE)
        return shortage;
    if (!mapping->heap)
        remove_cached(mapping);
    else if (has_idle_pages(mapping))
        TAILQ_REMOVE(&filling, mapping, link);
    mapping->heap = heap;
    mapping->usable = usable;
    mapping->resident = resident;
    mapping->is_stale = false;
    if (has_idle_pages(mapping))
        TAILQ_INSERT_TAIL(&filling, mapping, link);
    else
        choose_page_size(mapping);
    return TD_NO_SHORTAGE;
}

td_shortage td_mapping_alloc(td_footprint *heap, size_t bytes, size_t usable, size_t margin,
                             td_mapping **mapping) {
    bytes = round_up(bytes, td_page_size());
    pthread_mutex_lock(&lock);
    td_mapping *found = find_cached(bytes);
    td_shortage shortage = found ? grow_usable(found, heap, usable, margin) : TD_NO_SHORTAGE;
    pthread_mutex_unlock(&lock);
    if (!found)
        return take_fresh(heap, bytes, usable, margin, mapping);
    *mapping = found;
    return shortage;
}

td_shortage td_mapping_extend(td_mapping *mapping, size_t usable, size_t margin) {
    pthread_mutex_lock(&lock);
    td_shortage shortage = grow_usable(mapping, mapping->heap, usable, margin);
    pthread_mutex_unlock(&lock);
    return shortage;
}

/* Freeing and purging. */

void td_mapping_free(td_mapping *mapping) {
    td_mapping *to_unmap[CACHED_MAPPINGS];
    size_t count = 0;
    pthread_mutex_lock(&lock);
    if (has_idle_pages(mapping))
        TAILQ_REMOVE(&filling, mapping, link);
    td_footprint_remove(mapping->heap, mapping->usable, 0);
    mapping->heap = NULL;
    mapping->usable = 0;
    mapping->is_stale = false;
    TAILQ_INSERT_TAIL(&cached, mapping, link);
    cached_count++;
    cached_bytes += mapping->bytes;
    while (is_cache_overfull())
        to_unmap[count++] = remove_cached(TAILQ_FIRST(&cached));
    pthread_mutex_unlock(&lock);
    for (size_t i = 0; i < count; i++)
        unmap(to_unmap[i]);
}

/* Under the lock, which keeps the mapping's owner from extending it meanwhile. */
static size_t purge_idle_pages(td_mapping *mapping) {
    size_t idle = mapping->resident - mapping->usable;
    TAILQ_REMOVE(&filling, mapping, link);
    choose_page_size(mapping);
    madvise((char *)mapping + mapping->usable, idle, MADV_DONTNEED);
    mapping->resident = mapping->usable;
    td_footprint_remove(NULL, 0, idle);
    return idle;
}

/* Purges one mapping, a cached one if it can, and returns how many bytes went. */
static size_t purge_oldest(bool only_stale) {
    pthread_mutex_lock(&lock);
    td_mapping *unused = TAILQ_FIRST(&cached), *unfilled = TAILQ_FIRST(&filling);
    if (unused && (unused->is_stale || !only_stale)) {
        remove_cached(unused);
        pthread_mutex_unlock(&lock);
        return unmap(unused);
    }
    size_t purged = 0;
    if (unfilled && (unfilled->is_stale || !only_stale))
        purged = purge_idle_pages(unfilled);
    pthread_mutex_unlock(&lock);
    return purged;
}

size_t td_mappings_purge(size_t wanted) {
    size_t purged = 0;
    while (purged < wanted) {
        size_t more = purge_oldest(false);
        if (more == 0)
            break;
        purged += more;
    }
    return purged;
}

bool td_mappings_trim(void) {
    while (purge_oldest(true) > 0)
        continue;
    td_mapping *mapping = NULL;
    pthread_mutex_lock(&lock);
    TAILQ_FOREACH (mapping, &cached, link)
        mapping->is_stale = true;
    TAILQ_FOREACH (mapping, &filling, link)
        mapping->is_stale = true;
    bool some_remain = !TAILQ_EMPTY(&cached) || !TAILQ_EMPTY(&filling);
    pthread_mutex_unlock(&lock);
    return some_remain;
}
