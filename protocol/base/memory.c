/* Blocks. A small one is a slot of its heap's slabs (slabs.c), and a large one is a mapping
 * (pages.c). Under AddressSanitizer all come from malloc instead, since it watches no others; the
 * charges are then the same, but no footprint counts the blocks. */
#include "protocol/base/memory.h"

#include "protocol/base/account.h"
#include "protocol/base/pages.h"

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
    void *home; /* its slab, its mapping, or what malloc returned */
    uint32_t slot;
    bool is_mapping;
    bool grows_in_place;
} header;

_Static_assert((TD_SLOT_OFFSET + sizeof(header)) % TD_ALIGNMENT == 0, "a slot's block is aligned");
_Static_assert((TD_MAPPING_HEADER + sizeof(header)) % TD_ALIGNMENT == 0, "and so is a mapping's");

/* What a block is charged besides its bytes: its header, and for aligning it. */
#define OVERHEAD (sizeof(header) + TD_ALIGNMENT - 16)

static atomic_long allocations_left = -1;

/* Allocating. */

typedef struct {
    size_t bytes;
    size_t reach; /* the size to which it may grow in place */
    header *made;
} allocation;

static td_shortage take_from_malloc(allocation *wanted) {
    char *start = malloc(wanted->reach + OVERHEAD);
    if (!start)
        return TD_SYSTEM_IS_FULL;
    char *block = start + sizeof(header);
    block += -(uintptr_t)block % TD_ALIGNMENT;
    ASAN_POISON_MEMORY_REGION(block + wanted->reach, (size_t)(start + OVERHEAD - block));
    wanted->made = (header *)block - 1;
    *wanted->made = (header){.home = start};
    return TD_NO_SHORTAGE;
}

static size_t mapping_bytes(size_t block_bytes) {
    return TD_MAPPING_HEADER + sizeof(header) + block_bytes;
}

TD_OUT_OF_LINE static td_shortage take_mapping(td_account *account, allocation *wanted) {
    td_mapping *mapping = NULL;
    td_shortage shortage =
        td_mapping_take(&td_account_heap(account)->footprint, mapping_bytes(wanted->reach),
                        mapping_bytes(wanted->bytes), td_account_margin(account), &mapping);
    if (shortage != TD_NO_SHORTAGE)
        return shortage;
    wanted->made = (header *)((char *)mapping + TD_MAPPING_HEADER);
    *wanted->made = (header){.home = mapping, .is_mapping = true};
    return TD_NO_SHORTAGE;
}

static bool fits_in_slot(size_t bytes) {
    return bytes <= TD_LARGEST_SLOT - sizeof(header);
}

static inline td_shortage take_block(td_account *account, void *context) {
    allocation *wanted = context;
    if (USES_MALLOC)
        return take_from_malloc(wanted);
    if (!fits_in_slot(wanted->reach))
        return take_mapping(account, wanted);
    td_slab_slot slot;
    td_shortage shortage =
        td_slot_take(&td_account_heap(account)->slabs, sizeof(header) + wanted->bytes,
                     td_account_margin(account), &slot);
    if (shortage != TD_NO_SHORTAGE)
        return shortage;
    wanted->made = slot.memory;
    *wanted->made = (header){.home = slot.slab, .slot = slot.index};
    return TD_NO_SHORTAGE;
}

static bool is_set_to_fail(void) {
    return atomic_load_explicit(&allocations_left, memory_order_relaxed) >= 0 &&
           atomic_fetch_sub(&allocations_left, 1) == 0;
}

/* Charges `bytes`, and gets the pages for them from `take`. */
static inline td_status charge_and_take(td_account *account, size_t bytes, td_page_taker *take,
                                        allocation *wanted, td_error *error) {
    TD_TRY(td_account_add(account, NULL, bytes, error));
    td_status status = TD_OK;
    td_shortage shortage = TD_NO_SHORTAGE;
    if (wanted->reach >= LARGEST_BLOCK || is_set_to_fail())
        status = TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory for %zu bytes",
                         wanted->reach);
    else if ((shortage = take(account, wanted)) != TD_NO_SHORTAGE)
        status = td_account_make_room(account, shortage, bytes, take, wanted, error);
    if (status != TD_OK)
        td_account_subtract(account, NULL, bytes);
    return status;
}

static inline void *allocate(td_account *account, size_t bytes, size_t reach, td_error *error) {
    allocation wanted = {bytes, reach};
    size_t charge = TD_MIN(bytes, LARGEST_BLOCK) + OVERHEAD;
    if (charge_and_take(account, charge, take_block, &wanted, error) != TD_OK)
        return NULL;
    wanted.made->account = td_account_retain(account);
    wanted.made->bytes = bytes;
    wanted.made->grows_in_place = reach > bytes;
    return wanted.made + 1;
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
    header made = ((header *)block)[-1];
    if (USES_MALLOC)
        free(made.home);
    else if (made.is_mapping)
        td_mapping_give_back(made.home);
    else
        td_slot_give_back(made.home, made.slot, sizeof made + made.bytes);
    td_account_subtract(made.account, NULL, made.bytes + OVERHEAD);
    td_account_release(made.account);
}

/* Growing.
 *
 * A block's room doubles, and it moves each time, until a small share of the total has come. It
 * then gets addresses for the whole, and grows in place, in bounded steps. Addresses are not given
 * at once because they too can run out. */

#define SMALLEST_STEP ((size_t)1 << 10)
#define LARGEST_STEP_IN_PLACE ((size_t)2 << 20)
#define SMALLEST_IN_PLACE ((size_t)16 << 10)
#define SHARE_FOR_ADDRESSES 256
#define SHARE_FOR_WHOLE_SLOT 8 /* a slot cannot grow in place, and this spares it being copied */

static td_shortage take_extension(td_account *account, void *context) {
    const allocation *wanted = context;
    if (USES_MALLOC)
        return TD_NO_SHORTAGE;
    return td_mapping_extend(wanted->made->home, mapping_bytes(wanted->bytes),
                             td_account_margin(account));
}

static td_status extend(header *block, size_t bytes, td_error *error) {
    allocation wanted = {bytes, bytes, block};
    TD_TRY(charge_and_take(block->account, bytes - block->bytes, take_extension, &wanted, error));
    block->bytes = bytes;
    return TD_OK;
}

static size_t room_for(size_t needed, size_t total, bool in_place) {
    if (fits_in_slot(total) && needed >= total / SHARE_FOR_WHOLE_SLOT)
        return total;
    size_t step = TD_MAX(needed, SMALLEST_STEP);
    if (in_place)
        step = TD_MIN(step, LARGEST_STEP_IN_PLACE);
    return needed + TD_MIN(step, total - needed);
}

void *td_grow(td_account *account, void *block, size_t needed, size_t total, size_t *room,
              td_error *error) {
    header *old = block ? (header *)block - 1 : NULL;
    if (old && old->grows_in_place) {
        size_t bytes = TD_MAX(room_for(needed, total, true), old->bytes);
        if (extend(old, bytes, error) != TD_OK)
            return NULL;
        *room = bytes;
        return block;
    }
    if (td_account_check_size(account, total, error) != TD_OK)
        return NULL;
    bool in_place = !fits_in_slot(total) && needed >= SMALLEST_IN_PLACE &&
                    needed >= total / SHARE_FOR_ADDRESSES;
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
    return ((const header *)block)[-1].account;
}

td_status td_recharge(void *block, td_account *account, td_error *error) {
    header *made = (header *)block - 1;
    td_account *shared = account;
    while (!td_account_within(made->account, shared))
        shared = shared->parent;
    TD_TRY(td_account_add(account, shared, made->bytes + OVERHEAD, error));
    td_account_subtract(made->account, shared, made->bytes + OVERHEAD);
    td_account_retain(account);
    td_account_release(made->account);
    made->account = account;
    return TD_OK;
}

long td_memory_fail_after(long count) {
    return atomic_exchange(&allocations_left, count);
}
