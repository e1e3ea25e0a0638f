#include "compute/ops/shape/ranking.h"

#include <math.h>
#include <string.h>

#define SIGN ((uint64_t)1 << 63)
#define WORK_PER_POLL 65536

/* A double's bits order as it does once a negative one has all its bits flipped, and a positive one
 * only its sign. The sign is spread into a mask, since a branch on it would be unpredictable. */
void td_sort_keys(uint64_t *keys, const void *elements, td_dtype dtype, size_t count) {
    bool is_float = td_dtype_in(dtype, TD_FLOATS);
    td_convert(keys, is_float ? TD_FLOAT64 : TD_UINT64, elements, dtype, count);
    for (size_t i = 0; is_float && i < count; i++) {
        double value = 0;
        memcpy(&value, &keys[i], sizeof value);
        uint64_t bits = value == 0 ? 0 : keys[i];
        uint64_t ones_if_negative = -(bits >> 63);
        keys[i] = isnan(value) ? UINT64_MAX : bits ^ (ones_if_negative | SIGN);
    }
    for (size_t i = 0; td_dtype_in(dtype, TD_SIGNED) && i < count; i++)
        keys[i] ^= SIGN;
}

static inline bool precedes(td_ranking *ranking, td_ranked a, td_ranked b) {
    if (a.key != b.key)
        return a.key < b.key;
    for (int64_t i = 0; ranking->rows && i < ranking->width; i++, ranking->work++) {
        uint64_t left = ranking->rows[(a.index * ranking->width) + i];
        uint64_t right = ranking->rows[(b.index * ranking->width) + i];
        if (left != right)
            return left < right;
    }
    return a.index < b.index;
}

td_status td_ranking_spend(td_ranking *ranking, int64_t amount) {
    ranking->work += amount;
    if (!ranking->job || ranking->work < WORK_PER_POLL)
        return TD_OK;
    ranking->work = 0;
    return td_job_poll(ranking->job);
}

static td_status sift_down(td_ranking *ranking, td_ranked entry, int64_t place, int64_t count) {
    td_ranked *heap = ranking->entries;
    for (int64_t child = (2 * place) + 1; child < count; child = (2 * place) + 1) {
        bool right_is_later = child + 1 < count && precedes(ranking, heap[child], heap[child + 1]);
        child += right_is_later;
        if (!precedes(ranking, entry, heap[child]))
            break;
        heap[place] = heap[child];
        place = child;
    }
    heap[place] = entry;
    return td_ranking_spend(ranking, 16);
}

td_status td_ranking_heap(td_ranking *ranking) {
    for (int64_t place = (ranking->count / 2) - 1; place >= 0; place--)
        TD_TRY(sift_down(ranking, ranking->entries[place], place, ranking->count));
    return TD_OK;
}

td_status td_ranking_replace_top(td_ranking *ranking, td_ranked entry) {
    return sift_down(ranking, entry, 0, ranking->count);
}

td_status td_ranking_sort(td_ranking *ranking) {
    for (int64_t end = ranking->count - 1; end > 0; end--) {
        td_ranked displaced = ranking->entries[end];
        ranking->entries[end] = ranking->entries[0];
        TD_TRY(sift_down(ranking, displaced, 0, end));
    }
    return TD_OK;
}
