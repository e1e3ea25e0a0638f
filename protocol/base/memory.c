/* How the allocator works. A block is what td_alloc returns, and getting one takes three steps:
 *
 * 1. Its bytes are charged to an account and to all of that account's ancestors (account.c). These
 *    are the quotas, such as --session-memory.
 * 2. It is placed in the account's heap, of which each tenant has one (heap.c). A block of up to
 *    256 KiB is a slot of a slab (slabs.c), and a larger one is a mapping of its own (mappings.c).
 * 3. The pages that it makes resident are counted in the footprints of the heap and of the process
 *    (footprint.c). Their limits bound the real memory, with the holes between the blocks.
 *
 *     account: session -> tenant -> server     bytes of live blocks
 *                           |
 *     heap:        slabs and mappings
 *                           |
 *     footprint:           heap -> process     resident pages
 *
 * Freeing a block refunds its accounts at once, but its pages stay resident for the next block,
 * since page faults cost more than filling the pages does. Such pages are idle. Memory is got back
 * in three ways:
 *
 *     purge   returns idle pages to the system, when a footprint is at its limit
 *     trim    purges the pages that have stayed idle since the last trim; see td_memory_trim
 *     evict   frees a cached plan, when an account is full or purging was not enough
 *
 * AddressSanitizer watches only malloc, so under it every block comes from there. The charges are
 * then the same, but no footprint counts the blocks. */
#include "protocol/base/memory.h"

#include "protocol/base/account.h"
#include "protocol/base/mappings.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>

#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define USES_MALLOC true
#else
#define USES_MALLOC false
#endif

#define LARGEST_BLOCK ((size_t)1 << 56)

/* Lies just before each block. */
typedef struct {
    td_account *account;
    size_t bytes;
    void *source; /* its slab, its mapping, or what malloc returned */
    uint32_t slot;
    bool is_mapping;
    bool grows_in_place;
} block_header;

_Static_assert((TD_SLOT_OFFSET + sizeof(block_header)) % TD_ALIGNMENT == 0,
               "a slot's block is aligned");
_Static_assert((TD_MAPPING_HEADER + sizeof(block_header)) % TD_ALIGNMENT == 0,
               "and so is a mapping's");

/* What a block is charged besides its bytes: its header, and for aligning it. */
#define OVERHEAD (sizeof(block_header) + TD_ALIGNMENT - 16)

static atomic_long allocations_left = -1;

/* Allocating. */

typedef struct {
    size_t bytes;
    size_t max_bytes;     /* the size to which it may grow in place */
    block_header *header; /* of the block, once it has been taken */
} block_request;

static td_shortage take_from_malloc(block_request *request) {
    char *start = malloc(request->max_bytes + OVERHEAD);
    if (!start)
        return TD_SYSTEM_IS_FULL;
    char *block = start + sizeof(block_header);
    block += -(uintptr_t)block % TD_ALIGNMENT; /* up to the next multiple */
    ASAN_POISON_MEMORY_REGION(block + request->max_bytes, (size_t)(start + OVERHEAD - block));
    request->header = (block_header *)block - 1;
    *request->header = (block_header){.source = start};
    return TD_NO_SHORTAGE;
}

static size_t mapping_bytes(size_t block_bytes) {
    return TD_MAPPING_HEADER + sizeof(block_header) + block_bytes;
}

TD_OUT_OF_LINE static td_shortage take_mapping(td_account *account, block_request *request) {
    td_mapping *mapping = NULL;
    td_shortage shortage =
        td_mapping_alloc(&td_account_heap(account)->footprint, mapping_bytes(request->max_bytes),
                         mapping_bytes(request->bytes), td_account_margin(account), &mapping);
    if (shortage != TD_NO_SHORTAGE)
        return shortage;
    request->header = (block_header *)((char *)mapping + TD_MAPPING_HEADER);
    *request->header = (block_header){.source = mapping, .is_mapping = true};
    return TD_NO_SHORTAGE;
}

static bool fits_in_slot(size_t bytes) {
    return bytes <= TD_LARGEST_SLOT - sizeof(block_header);
}

static inline td_shortage take_block(td_account *account, void *context) {
    block_request *request = context;
    if (USES_MALLOC)
        return take_from_malloc(request);
    if (!fits_in_slot(request->max_bytes))
        return take_mapping(account, request);
    td_slab_slot slot;
    td_shortage shortage =
        td_slab_alloc(&td_account_heap(account)->slabs, sizeof(block_header) + request->bytes,
                      td_account_margin(account), &slot);
    if (shortage != TD_NO_SHORTAGE)
        return shortage;
    request->header = slot.memory;
    *request->header = (block_header){.source = slot.slab, .slot = slot.index};
    return TD_NO_SHORTAGE;
}

static bool should_inject_failure(void) {
    return atomic_load_explicit(&allocations_left, memory_order_relaxed) >= 0 &&
           atomic_fetch_sub(&allocations_left, 1) == 0;
}

/* Charges `bytes`, and gets the pages for them from `take`. */
static inline td_status charge_and_take(td_account *account, size_t bytes, td_page_taker *take,
                                        block_request *request, td_error *error) {
    TD_TRY(td_account_add(account, NULL, bytes, error));
    td_status status = TD_OK;
    if (request->max_bytes >= LARGEST_BLOCK || should_inject_failure()) {
        status = TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory for %zu bytes",
                         request->max_bytes);
    } else {
        td_shortage shortage = take(account, request);
        if (shortage != TD_NO_SHORTAGE)
            status = td_account_make_room(account, shortage, bytes, take, request, error);
    }
    if (status != TD_OK)
        td_account_subtract(account, NULL, bytes);
    return status;
}

static inline void *allocate(td_account *account, size_t bytes, size_t max_bytes, td_error *error) {
    block_request request = {bytes, max_bytes};
    size_t charge = TD_MIN(bytes, LARGEST_BLOCK) + OVERHEAD;
    if (charge_and_take(account, charge, take_block, &request, error) != TD_OK)
        return NULL;
    request.header->account = td_account_retain(account);
    request.header->bytes = bytes;
    request.header->grows_in_place = max_bytes > bytes;
    return request.header + 1;
}

void *td_alloc(td_account *account, size_t bytes, td_error *error) {
    return allocate(account, bytes, bytes, error);
}

void *td_alloc_zeroed(td_account *account, size_t count, size_t size, td_error *error) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes))
        bytes = SIZE_MAX;
    void *block = td_alloc(account, bytes, error);
    return block ? memset(block, 0, bytes) : NULL;
}

void td_free(void *block) {
    if (!block)
        return;
    block_header header = ((block_header *)block)[-1];
    if (USES_MALLOC)
        free(header.source);
    else if (header.is_mapping)
        td_mapping_free(header.source);
    else
        td_slab_free(header.source, header.slot, sizeof header + header.bytes);
    td_account_subtract(header.account, NULL, header.bytes + OVERHEAD);
    td_account_release(header.account);
}

/* Growing, for bytes that a client has announced and is still sending.
 *
 * At first a block doubles, and is copied each time. Once 1/256 of the total has come, it moves to
 * a mapping with address space for the whole total, and from then on grows in place, by at most
 * 2 MiB at a time. The address space is not reserved at the start because it too can run out, and
 * announcing bytes costs a client nothing.
 *
 * A slot cannot grow in place, so a total that fits in one gets all its room once 1/8 has come. */

#define SMALLEST_STEP ((size_t)1 << 10)
#define LARGEST_STEP_IN_PLACE ((size_t)2 << 20)
#define SMALLEST_IN_PLACE ((size_t)16 << 10)
#define RESERVE_AT_ONE_IN 256
#define WHOLE_SLOT_AT_ONE_IN 8

static td_shortage take_extension(td_account *account, void *context) {
    const block_request *request = context;
    if (USES_MALLOC)
        return TD_NO_SHORTAGE;
    return td_mapping_extend(request->header->source, mapping_bytes(request->bytes),
                             td_account_margin(account));
}

static td_status extend(block_header *block, size_t bytes, td_error *error) {
    block_request request = {bytes, bytes, block};
    TD_TRY(charge_and_take(block->account, bytes - block->bytes, take_extension, &request, error));
    block->bytes = bytes;
    return TD_OK;
}

static size_t room_for(size_t needed, size_t total, bool in_place) {
    if (fits_in_slot(total) && needed >= total / WHOLE_SLOT_AT_ONE_IN)
        return total;
    size_t step = TD_MAX(needed, SMALLEST_STEP);
    if (in_place)
        step = TD_MIN(step, LARGEST_STEP_IN_PLACE);
    return needed + TD_MIN(step, total - needed);
}

void *td_grow(td_account *account, void *block, size_t needed, size_t total, size_t *room,
              td_error *error) {
    block_header *old = block ? (block_header *)block - 1 : NULL;
    if (old && old->grows_in_place) {
        size_t bytes = TD_MAX(room_for(needed, total, true), old->bytes);
        if (extend(old, bytes, error) != TD_OK)
            return NULL;
        *room = bytes;
        return block;
    }
    if (td_account_check_size(account, total, error) != TD_OK)
        return NULL;
    bool in_place =
        !fits_in_slot(total) && needed >= SMALLEST_IN_PLACE && needed >= total / RESERVE_AT_ONE_IN;
    size_t bytes = TD_MAX(room_for(needed, total, in_place), old ? old->bytes : 0);
    void *grown = allocate(account, bytes, in_place ? total : bytes, error);
    if (!grown)
        return NULL;
    if (old)
        memcpy(grown, block, old->bytes);
    td_free(block);
    *room = bytes;
    return grown;
}

/* Accounts of blocks. */

td_account *td_block_account(const void *block) {
    return ((const block_header *)block)[-1].account;
}

td_status td_recharge(void *block, td_account *account, td_error *error) {
    block_header *header = (block_header *)block - 1;
    td_account *common_ancestor = account;
    while (!td_account_within(header->account, common_ancestor))
        common_ancestor = common_ancestor->parent;
    TD_TRY(td_account_add(account, common_ancestor, header->bytes + OVERHEAD, error));
    td_account_subtract(header->account, common_ancestor, header->bytes + OVERHEAD);
    td_account_retain(account);
    td_account_release(header->account);
    header->account = account;
    return TD_OK;
}

long td_memory_fail_after(long count) {
    return atomic_exchange(&allocations_left, count);
}
