/* The tensors that plans have derived from a graph's weights, such as Winograd filters, so that the
 * plans for all shapes share one copy. A tensor stays for as long as some plan uses it. Any thread.
 */
#pragma once

#include "compute/plan/key.h"

#include <sys/queue.h>

#define TD_DERIVED_BUCKETS 128

/* Zeroed memory with `account` set is an empty table. It borrows the account. */
typedef struct {
    td_account *account; /* which pays for the tensors, whichever job comes to derive them */
    LIST_HEAD(, td_derived) buckets[TD_DERIVED_BUCKETS];
} td_derived_table;

/* The tensors that one plan uses. Zeroed, it is empty. */
typedef SLIST_HEAD(td_derived_uses, td_derived_use) td_derived_uses;

/* What a plan that is compiled for a cache shares its constants through. */
typedef struct {
    td_derived_table *table;
    td_derived_uses *uses;
} td_plan_sharing;

/* Makes its tensors unfindable. Plans that use them still can. */
void td_derived_table_clear(td_derived_table *table);

/* The next two add the tensor to the plan's uses, with a record in `arena`, which is the plan's. */

/* Sets `*tensor` to a new reference, or to NULL if there is none with that key. */
TD_MUST_USE td_status td_derived_find(td_job *job, const td_plan_sharing *sharing, td_arena *arena,
                                      const td_cache_key *key, td_tensor **tensor);

/* Offers `tensor` to other plans, or without the memory for that does nothing. A key may hold the
 * addresses of `sources`, so they are retained: no other tensor can then come to lie there. */
void td_derived_add(td_job *job, const td_plan_sharing *sharing, td_arena *arena,
                    const td_cache_key *key, td_tensor *const *sources, size_t source_count,
                    td_tensor *tensor);

/* For a plan that is being freed. */
void td_derived_release(td_derived_uses *uses);
