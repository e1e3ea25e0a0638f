/* Large blocks, each a mapping of its own, for memory.c. Any thread, but one at a time for each
 * mapping. */
#pragma once

#include "protocol/base/footprint.h"

/* A mapping begins with so many bytes of its own bookkeeping, which its sizes include. */
#define TD_MAPPING_HEADER 96

typedef struct td_mapping td_mapping;

/* Address space for `bytes`, of which only the first `usable` may be written and are counted in the
 * heap's footprint. `margin` is as in td_footprint_add. */
TD_MUST_USE td_shortage td_mapping_alloc(td_footprint *heap, size_t bytes, size_t usable,
                                         size_t margin, td_mapping **mapping);

/* Makes more of it usable. */
TD_MUST_USE td_shortage td_mapping_extend(td_mapping *mapping, size_t usable, size_t margin);

void td_mapping_free(td_mapping *mapping);

/* Returns idle pages to the system until `wanted` bytes have gone, and says how many did. */
size_t td_mappings_purge(size_t wanted);

/* The mappings' part of td_memory_trim. */
bool td_mappings_trim(void);
