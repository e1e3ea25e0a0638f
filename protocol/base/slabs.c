/* A block's size is rounded up to one of 80 size classes. A heap has a bin for each class, which
 * holds slabs, and a slab is up to 1 MiB of address space that is cut into slots of that size.
 *
 * A slab knows how many live blocks touch each of its pages, so a page is in one of three states:
 *
 *     absent --(a block is put on it)--> in use --(its last block is freed)--> idle
 *        ^                                  ^------(a block is put on it)-------|
 *        '----------------------------(purged)----------------------------------'
 *
 * The footprint counts the pages that are in use or idle. So an allocation can be refused only if
 * it needs an absent page, and a block that is allocated and freed again and again makes no system
 * call. Free slots are recorded in a bitmap and not in a free list, because purging a page would
 * erase the list's links.
 *
 * A bin of slots up to 1 KiB caches one freed slot, which is taken again without the bin's lock.
 * That serves most of the blocks of a small request.
 *
 * malloc cannot do this job: it does not say which pages stay resident around its live blocks, or
 * which tenant they should count against. */
#include "protocol/base/slabs.h"

#include <sys/mman.h>

#define SLAB_BYTES ((size_t)1 << 20)
#define SMALLEST_PAGE 4096
#define MOST_PAGES (SLAB_BYTES / SMALLEST_PAGE)
#define WORD_BITS 64
#define MOST_SLOTS (WORD_BITS * WORD_BITS)

/* Sizes go up in steps of 64 to 1,024, and then in eight steps to each doubling. */
#define FINE_STEP 64
#define FINE_CLASSES 16
#define FINE_LIMIT_LOG2 10
#define FINE_LIMIT (1 << FINE_LIMIT_LOG2)
#define STEPS_LOG2 3

struct td_slab {
    td_bin *bin;
    LIST_ENTRY(td_slab) in_available;
    TAILQ_ENTRY(td_slab) in_idle;
    uint32_t slot_bytes, live_slots;
    uint32_t bytes, page_shift;
    bool is_listed_idle;
    bool is_stale; /* no page has become idle since the last trim */

    /* A bitmap of two levels: bit i of the first is set if word i of the second is not 0. */
    uint64_t words_with_free_slots;
    uint64_t free_slots[MOST_SLOTS / WORD_BITS];
    struct {
        uint16_t blocks;
        bool is_resident;
    } pages[MOST_PAGES];
};

/* The slab lies on its own first page, before the slots. */
#define FIRST_SLOT ((sizeof(td_slab) + FINE_STEP - 1) / FINE_STEP * FINE_STEP + TD_SLOT_OFFSET)
_Static_assert(FIRST_SLOT < SMALLEST_PAGE, "a slab's bookkeeping takes one page");

typedef struct {
    size_t index, slot_bytes;
} size_class;

static size_class class_of(size_t bytes) {
    size_t last = bytes - 1;
    if (last < FINE_LIMIT)
        return (size_class){last / FINE_STEP, (last | (FINE_STEP - 1)) + 1};
    size_t log2 = WORD_BITS - 1 - (size_t)__builtin_clzll(last);
    size_t step_log2 = log2 - STEPS_LOG2;
    size_t steps = last >> step_log2; /* from 8 to 15 */
    size_t doublings = log2 - FINE_LIMIT_LOG2;
    return (size_class){FINE_CLASSES + (doublings << STEPS_LOG2) + steps - (1 << STEPS_LOG2),
                        (steps + 1) << step_log2};
}

void td_slabs_init(td_slabs *slabs, td_footprint *footprint) {
    for (td_bin *bin = slabs->bins; bin < slabs->bins + TD_SIZE_CLASSES; bin++) {
        *bin = (td_bin){.lock = PTHREAD_MUTEX_INITIALIZER, .footprint = footprint};
        TAILQ_INIT(&bin->idle);
    }
}

static uint64_t bit(size_t position) {
    return (uint64_t)1 << position;
}

static void mark_free(td_slab *slab, size_t index) {
    slab->free_slots[index / WORD_BITS] |= bit(index % WORD_BITS);
    slab->words_with_free_slots |= bit(index / WORD_BITS);
}

static void mark_taken(td_slab *slab, size_t index) {
    slab->free_slots[index / WORD_BITS] &= ~bit(index % WORD_BITS);
    if (slab->free_slots[index / WORD_BITS] == 0)
        slab->words_with_free_slots &= ~bit(index / WORD_BITS);
}

/* Taking the lowest keeps the live blocks on few pages. */
static size_t lowest_free_slot(const td_slab *slab) {
    size_t word = (size_t)__builtin_ctzll(slab->words_with_free_slots);
    return (word * WORD_BITS) + (size_t)__builtin_ctzll(slab->free_slots[word]);
}

static void list_as_idle(td_slab *slab) {
    slab->is_stale = false;
    if (slab->is_listed_idle)
        return;
    slab->is_listed_idle = true;
    TAILQ_INSERT_TAIL(&slab->bin->idle, slab, in_idle);
    slab->bin->has_idle = true;
}

static td_shortage add_slab(td_bin *bin, size_t slot_bytes, size_t margin) {
    size_t page = td_page_size();
    size_t slots = TD_MIN((SLAB_BYTES - FIRST_SLOT) / slot_bytes, (size_t)MOST_SLOTS);
    size_t bytes = (FIRST_SLOT + (slots * slot_bytes) + page - 1) / page * page;
    td_shortage shortage = td_footprint_add(bin->footprint, page, page, margin);
    if (shortage != TD_NO_SHORTAGE)
        return shortage;
    td_slab *slab = td_map_pages(bytes, margin);
    if (!slab) {
        td_footprint_remove(bin->footprint, page, page);
        return TD_SYSTEM_IS_FULL;
    }
    madvise(slab, bytes, MADV_NOHUGEPAGE); /* A huge page would make absent pages resident. */
    *slab = (td_slab){.bin = bin,
                      .slot_bytes = (uint32_t)slot_bytes,
                      .bytes = (uint32_t)bytes,
                      .page_shift = (uint32_t)__builtin_ctzll(page),
                      .pages = {{.blocks = 1, .is_resident = true}}};
    for (size_t i = 0; i < slots; i++)
        mark_free(slab, i);
    LIST_INSERT_HEAD(&bin->available, slab, in_available);
    return TD_NO_SHORTAGE;
}

/* Unmaps an empty slab that is not on the idle list. Returns the bytes that were resident. */
static size_t remove_slab(td_slab *slab) {
    size_t resident = 0;
    for (size_t page = 0; page < MOST_PAGES; page++)
        resident += (size_t)slab->pages[page].is_resident << slab->page_shift;
    LIST_REMOVE(slab, in_available);
    td_unmap_pages(slab, slab->bytes);
    return resident;
}

/* Where a block lies in its slab. */
typedef struct {
    size_t offset, first_page, last_page;
} extent;

/* A small block counts as filling its slot, so that a cached slot serves any block of its class. */
static extent extent_of(const td_slab *slab, size_t index, size_t bytes) {
    if (slab->slot_bytes <= FINE_LIMIT)
        bytes = slab->slot_bytes;
    size_t offset = FIRST_SLOT + (index * slab->slot_bytes);
    return (extent){offset, offset >> slab->page_shift, (offset + bytes - 1) >> slab->page_shift};
}

static inline td_shortage take_from(td_slab *slab, size_t bytes, size_t margin,
                                    td_slab_slot *slot) {
    size_t index = lowest_free_slot(slab);
    extent block = extent_of(slab, index, bytes);
    size_t absent = 0;
    for (size_t page = block.first_page; page <= block.last_page; page++)
        absent += !slab->pages[page].is_resident;
    if (absent > 0) {
        size_t fresh = absent << slab->page_shift;
        td_shortage shortage = td_footprint_add(slab->bin->footprint, fresh, fresh, margin);
        if (shortage != TD_NO_SHORTAGE)
            return shortage;
    }
    for (size_t page = block.first_page; page <= block.last_page; page++) {
        slab->pages[page].blocks++;
        slab->pages[page].is_resident = true;
    }
    mark_taken(slab, index);
    slab->live_slots++;
    if (slab->words_with_free_slots == 0)
        LIST_REMOVE(slab, in_available);
    *slot = (td_slab_slot){slab, (uint32_t)index, (char *)slab + block.offset};
    return TD_NO_SHORTAGE;
}

/* If the new slab's first block is refused, the slab is unmapped at once. Otherwise the caller
 * would purge it, take that for progress, and try again with another new slab, for ever. */
TD_COLD static td_shortage take_from_new_slab(td_bin *bin, size_t slot_bytes, size_t bytes,
                                              size_t margin, td_slab_slot *slot) {
    td_shortage shortage = add_slab(bin, slot_bytes, margin);
    if (shortage != TD_NO_SHORTAGE)
        return shortage;
    td_slab *slab = LIST_FIRST(&bin->available);
    shortage = take_from(slab, bytes, margin, slot);
    if (shortage != TD_NO_SHORTAGE) {
        size_t removed = remove_slab(slab);
        td_footprint_remove(bin->footprint, removed, removed);
    }
    return shortage;
}

static td_slab_slot *take_cached_slot(td_bin *bin) {
    if (!atomic_load_explicit(&bin->cached_slot, memory_order_relaxed))
        return NULL;
    return atomic_exchange(&bin->cached_slot, NULL);
}

td_shortage td_slab_alloc(td_slabs *slabs, size_t bytes, size_t margin, td_slab_slot *slot) {
    size_class class = class_of(bytes);
    td_bin *bin = &slabs->bins[class.index];
    const td_slab_slot *cached_slot = take_cached_slot(bin);
    if (cached_slot) {
        *slot = *cached_slot;
        return TD_NO_SHORTAGE;
    }
    pthread_mutex_lock(&bin->lock);
    td_shortage shortage = LIST_EMPTY(&bin->available)
                               ? take_from_new_slab(bin, class.slot_bytes, bytes, margin, slot)
                               : take_from(LIST_FIRST(&bin->available), bytes, margin, slot);
    pthread_mutex_unlock(&bin->lock);
    return shortage;
}

static void free_slot(td_slab *slab, uint32_t index, size_t bytes) {
    td_bin *bin = slab->bin;
    extent block = extent_of(slab, index, bytes);
    pthread_mutex_lock(&bin->lock);
    if (slab->words_with_free_slots == 0)
        LIST_INSERT_HEAD(&bin->available, slab, in_available);
    mark_free(slab, index);
    slab->live_slots--;
    bool has_idle_page = slab->live_slots == 0; /* the page of the slab's own bookkeeping */
    for (size_t page = block.first_page; page <= block.last_page; page++) {
        slab->pages[page].blocks--;
        has_idle_page |= slab->pages[page].blocks == 0;
    }
    if (has_idle_page)
        list_as_idle(slab);
    pthread_mutex_unlock(&bin->lock);
}

/* The td_slab_slot is written into the freed slot itself, so that one atomic pointer is enough. */
static bool cache_slot(td_slab *slab, uint32_t index) {
    td_bin *bin = slab->bin;
    if (slab->slot_bytes > FINE_LIMIT ||
        atomic_load_explicit(&bin->cached_slot, memory_order_relaxed))
        return false;
    td_slab_slot *cached_slot = (td_slab_slot *)((char *)slab + extent_of(slab, index, 1).offset);
    *cached_slot = (td_slab_slot){slab, index, cached_slot};
    td_slab_slot *none = NULL;
    return atomic_compare_exchange_strong(&bin->cached_slot, &none, cached_slot);
}

void td_slab_free(td_slab *slab, uint32_t index, size_t bytes) {
    if (!cache_slot(slab, index))
        free_slot(slab, index, bytes);
}

/* Purging. */

static void free_cached_slots(td_slabs *slabs) {
    for (td_bin *bin = slabs->bins; bin < slabs->bins + FINE_CLASSES; bin++) {
        const td_slab_slot *cached_slot = take_cached_slot(bin);
        if (cached_slot)
            free_slot(cached_slot->slab, cached_slot->index, cached_slot->slab->slot_bytes);
    }
}

static bool is_idle(const td_slab *slab, size_t page) {
    return page < MOST_PAGES && slab->pages[page].is_resident && slab->pages[page].blocks == 0;
}

static size_t purge_idle_pages(td_slab *slab) {
    size_t purged = 0;
    for (size_t page = 0; page < MOST_PAGES; page++) {
        size_t first = page;
        for (; is_idle(slab, page); page++)
            slab->pages[page].is_resident = false;
        size_t bytes = (page - first) << slab->page_shift;
        if (bytes > 0)
            madvise((char *)slab + (first << slab->page_shift), bytes, MADV_DONTNEED);
        purged += bytes;
    }
    return purged;
}

/* Takes a slab off the idle list, and returns how many bytes went. The bin is locked. */
static size_t purge(td_bin *bin, td_slab *slab) {
    TAILQ_REMOVE(&bin->idle, slab, in_idle);
    slab->is_listed_idle = false;
    bin->has_idle = !TAILQ_EMPTY(&bin->idle);
    size_t purged = slab->live_slots == 0 ? remove_slab(slab) : purge_idle_pages(slab);
    td_footprint_remove(bin->footprint, purged, purged);
    return purged;
}

/* The two walks below take a bin's lock for one slab at a time, so that no allocation waits long.
 */

size_t td_slabs_purge(td_slabs *slabs, size_t wanted) {
    free_cached_slots(slabs);
    size_t purged = 0;
    for (td_bin *bin = slabs->bins; bin < slabs->bins + TD_SIZE_CLASSES; bin++)
        while (purged < wanted && bin->has_idle) {
            pthread_mutex_lock(&bin->lock);
            if (!TAILQ_EMPTY(&bin->idle))
                purged += purge(bin, TAILQ_FIRST(&bin->idle));
            pthread_mutex_unlock(&bin->lock);
        }
    return purged;
}

static size_t count_idle_slabs(td_bin *bin) {
    size_t count = 0;
    const td_slab *slab = NULL;
    pthread_mutex_lock(&bin->lock);
    TAILQ_FOREACH (slab, &bin->idle, in_idle)
        count++;
    pthread_mutex_unlock(&bin->lock);
    return count;
}

/* Purges the first idle slab if it is stale. If not, marks it so and moves it to the list's end. */
static void trim_first(td_bin *bin) {
    pthread_mutex_lock(&bin->lock);
    td_slab *slab = TAILQ_FIRST(&bin->idle);
    if (slab && slab->is_stale) {
        purge(bin, slab);
    } else if (slab) {
        slab->is_stale = true;
        TAILQ_REMOVE(&bin->idle, slab, in_idle);
        TAILQ_INSERT_TAIL(&bin->idle, slab, in_idle);
    }
    pthread_mutex_unlock(&bin->lock);
}

bool td_slabs_trim(td_slabs *slabs) {
    free_cached_slots(slabs);
    bool some_remain = false;
    for (td_bin *bin = slabs->bins; bin < slabs->bins + TD_SIZE_CLASSES; bin++) {
        for (size_t left = bin->has_idle ? count_idle_slabs(bin) : 0; left > 0; left--)
            trim_first(bin);
        some_remain |= bin->has_idle;
    }
    return some_remain;
}
