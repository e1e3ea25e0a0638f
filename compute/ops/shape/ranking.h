/* Heapsort on the host, for TopK, Unique and NonMaxSuppression. Elements of any dtype are first
 * turned into uint64 keys. It counts its work and polls the job, so a long sort can be cancelled,
 * which qsort cannot. The caller owns the entries, and one thread uses a td_ranking. */
#pragma once

#include "compute/core/tensor.h"

/* Unsigned keys that compare as the elements do: -0 equals 0, and all NaNs are one largest key. */
void td_sort_keys(uint64_t *keys, const void *elements, td_dtype dtype, size_t count);

typedef struct {
    uint64_t key;
    int64_t index;
} td_ranked;

/* Entries are ordered by key, then by their rows if there are any, and then by index. */
typedef struct {
    td_ranked *entries;
    int64_t count;
    const uint64_t *rows; /* `width` more keys for each index, or NULL */
    int64_t width;
    td_job *job; /* to poll; NULL within a tile */
    int64_t work;
} td_ranking;

/* Makes a heap of the entries, with the last in order at its top. */
TD_MUST_USE td_status td_ranking_heap(td_ranking *ranking);

/* Puts an entry in place of the heap's top. */
TD_MUST_USE td_status td_ranking_replace_top(td_ranking *ranking, td_ranked entry);

/* Sorts a heap. */
TD_MUST_USE td_status td_ranking_sort(td_ranking *ranking);

/* Counts work on `amount` keys, and polls the job when enough has been done. */
TD_MUST_USE td_status td_ranking_spend(td_ranking *ranking, int64_t amount);
