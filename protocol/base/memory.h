/* The one allocator: every byte is charged to an account before it is allocated. The pages that
 * hold those bytes have limits too. memory.c says how it works. Any thread may call it. */
#pragma once

#include "protocol/base/status.h"

#include <stdint.h>

#define TD_ALIGNMENT 64
#define TD_UNLIMITED SIZE_MAX

/* A quota. Accounts form a tree, and a charge counts against every ancestor too. An account lives
 * until its owner has released it and its last block is freed. NULL is an account without limit. */
typedef struct td_account td_account;

/* `name`, a static string such as "--session-memory", is what a refusal calls the limit. Returns
 * NULL when the system has no memory. */
td_account *td_account_create(const char *name, size_t limit, td_account *parent);
td_account *td_account_retain(td_account *account);
void td_account_release(td_account *account);
size_t td_account_used(const td_account *account);

/* For memory that td_alloc does not provide, such as a GPU's. */
TD_MUST_USE td_status td_account_charge(td_account *account, size_t bytes, td_error *error);
void td_account_refund(td_account *account, size_t bytes);

/* Uninitialised memory, aligned to TD_ALIGNMENT. NULL means TD_RESOURCE_EXHAUSTED, with the
 * message set; 0 bytes is no failure. */
TD_MUST_USE void *td_alloc(td_account *account, size_t bytes, td_error *error);

/* Zeroed memory for `count` items; the product is checked. */
TD_MUST_USE void *td_alloc_zeroed(td_account *account, size_t count, size_t size, td_error *error);

/* For `total` bytes that arrive bit by bit, and may never all come. It returns a block with the
 * contents of `block`, which is NULL at first, and room for the `needed` bytes that are in hand and
 * for some more; `*room` says how many in all. Only that room is charged. A large block soon stops
 * moving, so little is copied. On failure `block` is as it was. */
TD_MUST_USE void *td_grow(td_account *account, void *block, size_t needed, size_t total,
                          size_t *room, td_error *error);

void td_free(void *block);

/* The account that a block is charged to. */
td_account *td_block_account(const void *block);

/* Moves a block's charge to another account, or fails and leaves it where it was. */
TD_MUST_USE td_status td_recharge(void *block, td_account *account, td_error *error);

/* Freed pages are kept for reuse, since fresh ones cost more than filling them does. This returns
 * to the system those not reused since the call before; it is true while some remain. Its time
 * grows with the memory that it returns. */
bool td_memory_trim(void);

/* Whether a charge to `account` counts against `ancestor`, which may be itself. */
bool td_account_within(const td_account *account, const td_account *ancestor);

/* For tests: lets `count` more allocations succeed and refuses the one after. A negative count
 * turns that off. Returns what was left of the previous count, negative if it ran out. */
long td_memory_fail_after(long count);
