#include "protocol/memory.h"

#include "protocol/pages.h"

#include <sanitizer/asan_interface.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* The size from which blocks are pages of their own. AddressSanitizer watches only malloc's. */
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define LARGE_BLOCK SIZE_MAX
#else
#define LARGE_BLOCK ((size_t)256 << 10)
#endif

#define LARGEST_BLOCK ((size_t)1 << 56)

struct td_account {
    atomic_long references;
    atomic_size_t used;
    size_t limit;
    const char *name;
    td_account *parent;
};

/* Lies just before each block. */
typedef struct {
    td_account *account;
    size_t charged;
    void *start;
    size_t mapped; /* 0 for a block from malloc */
} header;

/* malloc aligns to 16 bytes, so this leaves room for a header and for aligning what follows it. */
#define OVERHEAD (sizeof(header) + TD_ALIGNMENT - 16)

static void (*reclaimer)(const td_account *full);
static atomic_long allocations_left = -1;

td_account *td_account_create(const char *name, size_t limit, td_account *parent) {
    td_account *account = malloc(sizeof *account);
    if (account)
        *account = (td_account){
            .references = 1, .limit = limit, .name = name, .parent = td_account_retain(parent)};
    return account;
}

td_account *td_account_retain(td_account *account) {
    if (account)
        atomic_fetch_add_explicit(&account->references, 1, memory_order_relaxed);
    return account;
}

void td_account_release(td_account *account) {
    while (account && atomic_fetch_sub(&account->references, 1) == 1) {
        td_account *parent = account->parent;
        free(account);
        account = parent;
    }
}

size_t td_account_used(const td_account *account) {
    return account ? atomic_load(&account->used) : 0;
}

bool td_account_within(const td_account *account, const td_account *ancestor) {
    while (account && account != ancestor)
        account = account->parent;
    return account == ancestor;
}

static void refund_below(td_account *account, const td_account *end, size_t bytes) {
    for (; account != end; account = account->parent)
        atomic_fetch_sub_explicit(&account->used, bytes, memory_order_relaxed);
}

static bool charge_one(td_account *account, size_t bytes) {
    size_t used = atomic_load_explicit(&account->used, memory_order_relaxed);
    do {
        if (bytes > account->limit - used)
            return false;
    } while (!atomic_compare_exchange_weak(&account->used, &used, used + bytes));
    return true;
}

/* Charges `account` and its ancestors below `end`, or returns the one that is full. */
static inline td_account *try_charge(td_account *account, const td_account *end, size_t bytes) {
    for (td_account *level = account; level != end; level = level->parent)
        if (!charge_one(level, bytes)) {
            refund_below(account, level, bytes);
            return level;
        }
    return NULL;
}

TD_COLD static td_status reclaim_and_charge(td_account *full, td_account *account,
                                            const td_account *end, size_t bytes, td_error *error) {
    if (reclaimer && bytes <= full->limit) {
        reclaimer(full);
        if (!(full = try_charge(account, end, bytes)))
            return TD_OK;
    }
    return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "%zu more bytes would pass %s of %zu bytes", bytes,
                   full->name, full->limit);
}

static inline td_status charge_below(td_account *account, const td_account *end, size_t bytes,
                                     td_error *error) {
    td_account *full = try_charge(account, end, bytes);
    return full ? reclaim_and_charge(full, account, end, bytes, error) : TD_OK;
}

td_status td_account_charge(td_account *account, size_t bytes, td_error *error) {
    return charge_below(account, NULL, bytes, error);
}

void td_account_refund(td_account *account, size_t bytes) {
    refund_below(account, NULL, bytes);
}

static void *allocate(size_t bytes, header *made) {
    if (atomic_load_explicit(&allocations_left, memory_order_relaxed) >= 0 &&
        atomic_fetch_sub(&allocations_left, 1) == 0)
        return NULL;
    made->mapped = bytes >= LARGE_BLOCK ? made->charged : 0;
    made->start = made->mapped ? td_pages_take(&made->mapped) : malloc(made->charged);
    if (!made->start)
        return NULL;
    char *block = (char *)made->start + sizeof *made;
    block += -(uintptr_t)block % TD_ALIGNMENT;
    ASAN_POISON_MEMORY_REGION(block + bytes,
                              (size_t)((char *)made->start + made->charged - (block + bytes)));
    return block;
}

void *td_alloc(td_account *account, size_t bytes, td_error *error) {
    header made = {.account = account, .charged = TD_MIN(bytes, LARGEST_BLOCK) + OVERHEAD};
    if (td_account_charge(account, made.charged, error) != TD_OK)
        return NULL;
    header *block = bytes < LARGEST_BLOCK ? allocate(bytes, &made) : NULL;
    if (!block) {
        td_account_refund(account, made.charged);
        td_error_set(error, "the system has no memory for %zu bytes", bytes);
        return NULL;
    }
    td_account_retain(account);
    block[-1] = made;
    return block;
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
    if (made.mapped)
        td_pages_give_back(made.start, made.mapped);
    else
        free(made.start);
    td_account_refund(made.account, made.charged);
    td_account_release(made.account);
}

td_account *td_block_account(const void *block) {
    return ((const header *)block)[-1].account;
}

td_status td_recharge(void *block, td_account *account, td_error *error) {
    header *made = (header *)block - 1;
    td_account *shared = account;
    while (!td_account_within(made->account, shared))
        shared = shared->parent;
    TD_TRY(charge_below(account, shared, made->charged, error));
    refund_below(made->account, shared, made->charged);
    td_account_retain(account);
    td_account_release(made->account);
    made->account = account;
    return TD_OK;
}

void td_memory_set_reclaimer(void (*reclaim)(const td_account *full)) {
    reclaimer = reclaim;
}

long td_memory_fail_after(long count) {
    return atomic_exchange(&allocations_left, count);
}
