#include "compute/plan/derived.h"

#include "compute/core/device.h"

#include <pthread.h>

typedef struct td_derived {
    LIST_ENTRY(td_derived) in_bucket;
    bool is_findable;
    size_t uses;
    uint64_t key;
    td_tensor *tensor;
    size_t source_count;
    td_tensor *sources[];
} td_derived;

/* It lies in its plan's arena. */
typedef struct td_derived_use {
    struct td_derived_use *next;
    td_derived *item;
} td_derived_use;

/* It guards all tables, and the items' links and counts. Allocating can evict a plan, which takes
 * it, so nothing is allocated under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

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

static void add_use(td_plan *plan, td_derived_use *use, td_derived *item) {
    item->uses++;
    *use = (td_derived_use){plan->derived, item};
    plan->derived = use;
}

td_tensor *td_derived_find(td_derived_table *table, td_plan *plan, uint64_t key) {
    td_derived_use *use = td_build_alloc(&plan->built, 1, sizeof *use);
    td_derived *item = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOREACH (item, &table->buckets[key % TD_DERIVED_BUCKETS], in_bucket)
        if (item->key == key) {
            add_use(plan, use, item);
            break;
        }
    pthread_mutex_unlock(&lock);
    return item ? td_tensor_retain(item->tensor) : NULL;
}

void td_derived_add(td_derived_table *table, td_plan *plan, uint64_t key, td_tensor *const *sources,
                    size_t source_count, td_tensor *tensor) {
    td_job *job = plan->built.job;
    /* Other streams may read it as soon as it is here. */
    if (tensor->placement == TD_ON_DEVICE && job->stream->module->wait(job) != TD_OK)
        return;
    td_derived_use *use = td_arena_alloc(&plan->built.arena, 1, sizeof *use, &job->error);
    size_t bytes = sizeof(td_derived) + (source_count * sizeof(td_tensor *));
    td_derived *item = use ? td_alloc(table->account, bytes, &job->error) : NULL;
    if (!item)
        return;
    *item = (td_derived){.is_findable = true,
                         .key = key,
                         .tensor = td_tensor_retain(tensor),
                         .source_count = source_count};
    for (size_t i = 0; i < source_count; i++)
        item->sources[i] = td_tensor_retain(sources[i]);
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&table->buckets[key % TD_DERIVED_BUCKETS], item, in_bucket);
    add_use(plan, use, item);
    pthread_mutex_unlock(&lock);
}

void td_derived_release(td_plan *plan) {
    for (const td_derived_use *use = plan->derived; use; use = use->next) {
        td_derived *item = use->item;
        pthread_mutex_lock(&lock);
        bool is_last = --item->uses == 0;
        if (is_last)
            make_unfindable(item);
        pthread_mutex_unlock(&lock);
        if (!is_last)
            continue;
        td_tensor_release(item->tensor);
        td_tensors_release(item->sources, item->source_count);
        td_free(item);
    }
    plan->derived = NULL;
}
