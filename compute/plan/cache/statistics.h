/* Counts for the plan caches of the whole process. Any thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t hits, misses, evictions;
    size_t plans, bytes; /* that are cached; the bytes include what they derive from weights */
} td_plan_statistics;

td_plan_statistics td_plan_cache_statistics(void);

/* For the cache's own files, and derived.c. */
void td_count_plan_lookup(bool is_hit);
void td_count_plan_added(size_t bytes);
void td_count_plan_removed(size_t bytes, bool is_evicted);
void td_count_derived_added(size_t bytes);
void td_count_derived_removed(size_t bytes);
