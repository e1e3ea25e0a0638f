/* Checked operations, kept for the calls that differ only in their names: those with no attributes,
 * and a few operands in schema order. Checking such a call would take longer than running it.
 * Loop thread only. */
#pragma once

#include "compute/exec/operation.h"

#define TD_CACHED_OPERATIONS 64

/* Zeroed, it is empty. */
typedef struct {
    td_operation *operations[TD_CACHED_OPERATIONS];
} td_operation_cache;

/* A new reference to an operation like `desc`, whose operands have the same positions and made-up
 * names. NULL if `desc` is not such a call, or is not valid. */
td_operation *td_operation_cache_get(td_operation_cache *cache, td_pool *pool,
                                     const td_node_desc *desc);

void td_operation_cache_clear(td_operation_cache *cache);
