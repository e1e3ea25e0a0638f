#include "compute/plan/cache/statistics.h"

static _Atomic uint64_t hits, misses, evictions;
static _Atomic size_t cached_plans, cached_bytes;

td_plan_statistics td_plan_cache_statistics(void) {
    return (td_plan_statistics){.hits = hits,
                                .misses = misses,
                                .evictions = evictions,
                                .plans = cached_plans,
                                .bytes = cached_bytes};
}

void td_count_plan_lookup(bool is_hit) {
    if (is_hit)
        hits++;
    else
        misses++;
}

void td_count_plan_added(size_t bytes) {
    cached_plans++;
    cached_bytes += bytes;
}

void td_count_plan_removed(size_t bytes, bool is_evicted) {
    cached_plans--;
    cached_bytes -= bytes;
    if (is_evicted)
        evictions++;
}

void td_count_derived_added(size_t bytes) {
    cached_bytes += bytes;
}

void td_count_derived_removed(size_t bytes) {
    cached_bytes -= bytes;
}
