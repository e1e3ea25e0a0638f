/* The tensors that plans have derived from a graph's weights, such as Winograd filters, so that the
 * plans for all shapes share one copy. A tensor stays for as long as some plan uses it. Any thread.
 */
#pragma once

#include "compute/plan/plan.h"

#include <sys/queue.h>

#define TD_DERIVED_BUCKETS 128

/* Zeroed memory with `account` set is an empty table. It borrows the account. */
typedef struct {
    td_account *account; /* which pays for the tensors, whichever job comes to derive them */
    LIST_HEAD(, td_derived) buckets[TD_DERIVED_BUCKETS];
} td_derived_table;

/* Makes its tensors unfindable. Plans that use them still can. */
void td_derived_table_clear(td_derived_table *table);

/* A new reference, or NULL. The plan, which is being built, uses it from then on. */
td_tensor *td_derived_find(td_derived_table *table, td_plan *plan, uint64_t key);

/* Offers `tensor` to other plans, and keeps its sources with it, so that their addresses stay
 * theirs. Without the memory for that it does nothing. */
void td_derived_add(td_derived_table *table, td_plan *plan, uint64_t key, td_tensor *const *sources,
                    size_t source_count, td_tensor *tensor);

/* For a plan that is being freed. */
void td_derived_release(td_plan *plan);
