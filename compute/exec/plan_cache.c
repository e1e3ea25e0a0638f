#include "compute/exec/plan_cache.h"

#include "compute/collective/group.h"
#include "compute/core/device.h"
#include "compute/exec/compile.h"

#include <pthread.h>
#include <string.h>

#define BUCKETS 128

typedef struct derived {
    struct derived *next;
    uint64_t key;
    td_tensor *tensor;
    size_t source_count;
    td_tensor *sources[];
} derived;

typedef struct {
    uint64_t key;
    td_plan *plan;
} entry;

struct td_plan_cache {
    td_plan_cache *next, **link;
    td_account *account;
    bool optimize;
    entry entries[TD_PLANS_PER_CACHE]; /* most recently used first */
    size_t count;
    derived *buckets[BUCKETS];
};

/* One lock serves all caches. Allocating can call the reclaimer, so none happens under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static td_plan_cache *caches;
static td_plan_statistics statistics;

static size_t plan_bytes(const td_plan *plan) {
    return plan->built.arena.bytes + plan->built.held_bytes;
}

static void drop_oldest(td_plan_cache *cache) {
    td_plan *plan = cache->entries[--cache->count].plan;
    statistics.plans--;
    statistics.bytes -= plan_bytes(plan);
    td_plan_release(plan);
}

static void drop_derived(td_plan_cache *cache, bool even_if_used) {
    for (size_t i = 0; i < BUCKETS; i++)
        for (derived **link = &cache->buckets[i]; *link;) {
            derived *item = *link;
            if (!even_if_used && item->tensor->references > 1) {
                link = &item->next;
                continue;
            }
            *link = item->next;
            td_tensor_release(item->tensor);
            td_tensors_release(item->sources, item->source_count);
            td_free(item);
        }
}

static void drop_all(td_plan_cache *cache, bool even_if_used) {
    while (cache->count > 0)
        drop_oldest(cache);
    drop_derived(cache, even_if_used);
}

td_status td_plan_cache_create(td_job *job, bool optimize, td_plan_cache **cache) {
    td_plan_cache *made = td_alloc_zeroed(job->account, 1, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    made->account = job->account; /* which the cache's own block keeps alive */
    made->optimize = optimize;
    pthread_mutex_lock(&lock);
    made->next = caches;
    made->link = &caches;
    if (caches)
        caches->link = &made->next;
    caches = made;
    pthread_mutex_unlock(&lock);
    *cache = made;
    return TD_OK;
}

void td_plan_cache_destroy(td_plan_cache *cache) {
    if (!cache)
        return;
    pthread_mutex_lock(&lock);
    drop_all(cache, true);
    *cache->link = cache->next;
    if (cache->next)
        cache->next->link = cache->link;
    pthread_mutex_unlock(&lock);
    td_free(cache);
}

void td_plan_cache_clear(td_plan_cache *cache) {
    pthread_mutex_lock(&lock);
    drop_all(cache, true);
    pthread_mutex_unlock(&lock);
}

bool td_plan_cache_optimizes(const td_plan_cache *cache) {
    return cache->optimize;
}

void td_plan_cache_reclaim(const td_account *account) {
    pthread_mutex_lock(&lock);
    for (td_plan_cache *cache = caches; cache; cache = cache->next)
        if (td_account_within(cache->account, account)) {
            statistics.evictions += cache->count;
            drop_all(cache, false);
        }
    pthread_mutex_unlock(&lock);
}

td_plan_statistics td_plan_cache_statistics(void) {
    pthread_mutex_lock(&lock);
    td_plan_statistics copy = statistics;
    pthread_mutex_unlock(&lock);
    return copy;
}

/* Moves the entries before `index` one place back, over it. */
static void put_first(td_plan_cache *cache, size_t index, entry first) {
    memmove(cache->entries + 1, cache->entries, index * sizeof(entry));
    cache->entries[0] = first;
}

static td_plan *find(td_plan_cache *cache, uint64_t key) {
    td_plan *plan = NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < cache->count && !plan; i++)
        if (cache->entries[i].key == key) {
            plan = td_plan_retain(cache->entries[i].plan);
            put_first(cache, i, cache->entries[i]);
        }
    *(plan ? &statistics.hits : &statistics.misses) += 1;
    pthread_mutex_unlock(&lock);
    return plan;
}

bool td_plan_cache_holds(const td_plan_cache *cache, uint64_t key) {
    bool found = false;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < cache->count && !found; i++)
        found = cache->entries[i].key == key;
    pthread_mutex_unlock(&lock);
    return found;
}

static void add(td_plan_cache *cache, uint64_t key, td_plan *plan) {
    pthread_mutex_lock(&lock);
    if (cache->count == TD_PLANS_PER_CACHE) {
        statistics.evictions++;
        drop_oldest(cache);
    }
    drop_derived(cache, false);
    put_first(cache, cache->count++, (entry){key, td_plan_retain(plan)});
    statistics.plans++;
    statistics.bytes += plan_bytes(plan);
    pthread_mutex_unlock(&lock);
}

typedef struct {
    td_plan_cache *cache;
    td_plan *plan;
    void (*build)(td_builder *, void *context);
    void *context;
} order;

static void build_and_compile(td_builder *builder, void *context) {
    order *wanted = context;
    wanted->build(builder, wanted->context);
    td_compile(builder, wanted->cache->optimize, wanted->cache, &wanted->plan->schedule);
}

td_status td_plan_cache_get(td_job *job, td_plan_cache *cache, uint64_t key,
                            void (*build)(td_builder *, void *context), void *context,
                            td_plan **plan) {
    key += td_stream_key(job->stream) + (job->group ? job->group->epoch : 0);
    if ((*plan = find(cache, key)))
        return TD_OK;
    td_job_move_to_worker(job);
    td_account *own = job->account;
    job->account = cache->account;
    order wanted = {cache, NULL, build, context};
    td_status status = td_plan_create(job, &wanted.plan);
    if (status == TD_OK)
        status = td_build(&wanted.plan->built, build_and_compile, &wanted);
    job->account = own;
    if (status != TD_OK) {
        td_plan_release(wanted.plan);
        return status;
    }
    add(cache, key, *plan = wanted.plan);
    return TD_OK;
}

td_tensor *td_derived_find(td_plan_cache *cache, uint64_t key) {
    pthread_mutex_lock(&lock);
    derived *item = cache->buckets[key % BUCKETS];
    while (item && item->key != key)
        item = item->next;
    td_tensor *tensor = item ? td_tensor_retain(item->tensor) : NULL;
    pthread_mutex_unlock(&lock);
    return tensor;
}

void td_derived_add(td_job *job, td_plan_cache *cache, uint64_t key, td_tensor *const *sources,
                    size_t source_count, td_tensor *tensor) {
    /* Other streams may read it as soon as it is here. */
    if (tensor->layout == TD_ON_DEVICE && job->stream->module->wait(job) != TD_OK)
        return;
    derived *item =
        td_alloc(cache->account, sizeof *item + (source_count * sizeof(td_tensor *)), &job->error);
    if (!item)
        return;
    *item = (derived){.key = key, .tensor = td_tensor_retain(tensor), .source_count = source_count};
    for (size_t i = 0; i < source_count; i++)
        item->sources[i] = td_tensor_retain(sources[i]);
    pthread_mutex_lock(&lock);
    item->next = cache->buckets[key % BUCKETS];
    cache->buckets[key % BUCKETS] = item;
    pthread_mutex_unlock(&lock);
}
