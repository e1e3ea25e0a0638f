#include "compute/plan/derived.h"

#include "compute/core/device.h"
#include "compute/plan/cache/statistics.h"

#include <pthread.h>

/* The key's bytes follow the sources. */
typedef struct td_derived {
    LIST_ENTRY(td_derived) in_bucket;
    bool is_findable;
    size_t use_count;
    td_cache_key key;
    td_tensor *tensor;
    size_t source_count;
    td_tensor *sources[];
} td_derived;

typedef struct td_derived_use {
    SLIST_ENTRY(td_derived_use) in_plan;
    td_derived *item;
} td_derived_use;

/* It guards all tables, and the items' links and counts. Allocating can evict a plan, which takes
 * it, so nothing is allocated under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t host_bytes(const td_tensor *tensor) {
    return tensor->placement == TD_ON_HOST ? td_tensor_bytes(tensor) : 0;
}

static void make_unfindable(td_derived *item) {
    if (item->is_findable)
        LIST_REMOVE(item, in_bucket);
    item->is_findable = false;
}

void td_derived_table_clear(td_derived_table *table) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < TD_DERIVED_BUCKETS; i++)
        while (!LIST_EMPTY(&table->buckets[i]))
            make_unfindable(LIST_FIRST(&table->buckets[i]));
    pthread_mutex_unlock(&lock);
}

static void add_use(td_derived_uses *uses, td_derived_use *use, td_derived *item) {
    item->use_count++;
    use->item = item;
    SLIST_INSERT_HEAD(uses, use, in_plan);
}

td_status td_derived_find(td_job *job, const td_plan_sharing *sharing, td_arena *arena,
                          const td_cache_key *key, td_tensor **tensor) {
    td_derived_use *use = td_arena_alloc(arena, 1, sizeof *use, &job->error);
    if (!use)
        return TD_RESOURCE_EXHAUSTED;
    td_derived *item = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOREACH (item, &sharing->table->buckets[key->hash % TD_DERIVED_BUCKETS], in_bucket)
        if (td_cache_key_equal(&item->key, key)) {
            add_use(sharing->uses, use, item);
            break;
        }
    pthread_mutex_unlock(&lock);
    *tensor = item ? td_tensor_retain(item->tensor) : NULL;
    return TD_OK;
}

void td_derived_add(td_job *job, const td_plan_sharing *sharing, td_arena *arena,
                    const td_cache_key *key, td_tensor *const *sources, size_t source_count,
                    td_tensor *tensor) {
    /* Other streams may read it as soon as it is in the table, so it must be computed by then. */
    if (tensor->placement == TD_ON_DEVICE && job->stream->module->wait(job) != TD_OK)
        return;
    td_derived_use *use = td_arena_alloc(arena, 1, sizeof *use, &job->error);
    size_t bytes = sizeof(td_derived) + (source_count * sizeof(td_tensor *)) + key->length;
    td_derived *item = use ? td_alloc(sharing->table->account, bytes, &job->error) : NULL;
    if (!item)
        return;
    *item = (td_derived){
        .is_findable = true, .tensor = td_tensor_retain(tensor), .source_count = source_count};
    item->key = td_cache_key_copy(key, item->sources + source_count);
    for (size_t i = 0; i < source_count; i++)
        item->sources[i] = td_tensor_retain(sources[i]);
    td_count_derived_added(host_bytes(tensor));
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&sharing->table->buckets[key->hash % TD_DERIVED_BUCKETS], item, in_bucket);
    add_use(sharing->uses, use, item);
    pthread_mutex_unlock(&lock);
}

void td_derived_release(td_derived_uses *uses) {
    const td_derived_use *use = NULL;
    SLIST_FOREACH (use, uses, in_plan) {
        td_derived *item = use->item;
        pthread_mutex_lock(&lock);
        bool is_last = --item->use_count == 0;
        if (is_last)
            make_unfindable(item);
        pthread_mutex_unlock(&lock);
        if (!is_last)
            continue;
        td_count_derived_removed(host_bytes(item->tensor));
        td_tensor_release(item->tensor);
        td_tensors_release(item->sources, item->source_count);
        td_free(item);
    }
    SLIST_INIT(uses);
}
