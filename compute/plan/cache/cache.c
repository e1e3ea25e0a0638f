/* A cache has a partition for each tenant that has run its graph, with that tenant's plans.
 *
 * Each cached plan is also in a list of the account that pays for it, in one of each ancestor, and
 * in one of the process, all in order of use. So a full account finds a plan to evict in one step,
 * however many graphs there are.
 *
 * One lock guards all of that. The event loop takes it, so nothing slow happens under it: plans are
 * unlinked there, and freed afterwards. Nor is anything allocated under it, since allocating can
 * evict. */
#include "compute/plan/cache/cache.h"

#include "compute/collective/group.h"
#include "compute/core/device.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/compile.h"
#include "protocol/base/account.h"

#include <pthread.h>

typedef struct entry entry;

/* An entry's place in one account's list. */
typedef struct td_cache_link {
    TAILQ_ENTRY(td_cache_link) neighbours;
    struct td_cache_list *list;
    entry *owner;
} td_cache_link;

typedef struct partition {
    SLIST_ENTRY(partition) in_cache;
    const td_account *tenant;
    TAILQ_HEAD(entry_list, entry) entries; /* most recently used first */
    size_t count;
    td_derived_table derived;
} partition;

struct entry {
    TAILQ_ENTRY(entry) in_partition;
    partition *partition;
    uint64_t key;
    td_plan *plan;
    size_t link_count;
    td_cache_link links[]; /* the process's, and then the payer's and its ancestors' */
};

struct td_plan_cache {
    bool optimize;
    SLIST_HEAD(, partition) partitions;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct td_cache_list all_plans = TAILQ_HEAD_INITIALIZER(all_plans);
static td_plan_statistics statistics;

/* Entries. The lock is held, but to create and destroy one. */

static struct td_cache_list *list_of(td_account *account) {
    return account ? &account->cached : &all_plans;
}

static entry *create_entry(td_job *job, partition *in, uint64_t key) {
    size_t link_count = 1;
    for (const td_account *level = job->account; level; level = level->parent)
        link_count++;
    entry *made =
        td_alloc(job->account, sizeof *made + (link_count * sizeof(td_cache_link)), &job->error);
    if (!made)
        return NULL;
    *made = (entry){.partition = in, .key = key, .link_count = link_count};
    td_cache_link *link = made->links;
    *link++ = (td_cache_link){.list = list_of(NULL), .owner = made};
    for (td_account *level = job->account; level; level = level->parent)
        *link++ = (td_cache_link){.list = list_of(level), .owner = made};
    return made;
}

static void destroy_entry(entry *unlinked) {
    if (unlinked)
        td_plan_release(unlinked->plan);
    td_free(unlinked);
}

static void link_first(entry *of) {
    TAILQ_INSERT_HEAD(&of->partition->entries, of, in_partition);
    for (td_cache_link *link = of->links; link < of->links + of->link_count; link++)
        TAILQ_INSERT_HEAD(link->list, link, neighbours);
}

static void unlink_entry(entry *of) {
    TAILQ_REMOVE(&of->partition->entries, of, in_partition);
    for (td_cache_link *link = of->links; link < of->links + of->link_count; link++)
        TAILQ_REMOVE(link->list, link, neighbours);
}

static size_t plan_bytes(const td_plan *plan) {
    return plan->built.arena.bytes + plan->built.held_bytes;
}

static void insert_entry(entry *of) {
    link_first(of);
    of->partition->count++;
    statistics.plans++;
    statistics.bytes += plan_bytes(of->plan);
}

static entry *remove_entry(entry *of) {
    unlink_entry(of);
    of->partition->count--;
    statistics.plans--;
    statistics.bytes -= plan_bytes(of->plan);
    return of;
}

/* Partitions. */

static partition *find_partition(const td_plan_cache *cache, const td_job *job) {
    partition *found = NULL;
    SLIST_FOREACH (found, &cache->partitions, in_cache)
        if (found->tenant == td_account_tenant(job->account))
            return found;
    return NULL;
}

/* Who pays for what plans share: the graph's owner if that is of the job's tenant, as a session or
 * the tenant itself is, and otherwise that tenant. */
static td_account *sharing_account(const td_plan_cache *cache, const td_job *job) {
    td_account *owner = td_block_account(cache), *tenant = td_account_tenant(job->account);
    return td_account_within(owner, tenant) ? owner : tenant;
}

static partition *find_or_add_partition(td_job *job, td_plan_cache *cache) {
    pthread_mutex_lock(&lock);
    partition *found = find_partition(cache, job);
    pthread_mutex_unlock(&lock);
    if (found)
        return found;

    td_account *account = sharing_account(cache, job);
    partition *made = td_alloc_zeroed(account, 1, sizeof *made, &job->error);
    if (!made)
        return NULL;
    made->tenant = td_account_tenant(job->account);
    made->derived.account = account; /* which the partition's own block keeps alive */
    TAILQ_INIT(&made->entries);

    pthread_mutex_lock(&lock);
    found = find_partition(cache, job); /* Another job may have added one meanwhile. */
    if (!found)
        SLIST_INSERT_HEAD(&cache->partitions, made, in_cache);
    pthread_mutex_unlock(&lock);
    if (!found)
        return made;
    td_free(made);
    return found;
}

static void destroy_partition(partition *of) {
    for (bool is_empty = false; !is_empty;) {
        pthread_mutex_lock(&lock);
        is_empty = TAILQ_EMPTY(&of->entries);
        entry *removed = is_empty ? NULL : remove_entry(TAILQ_FIRST(&of->entries));
        pthread_mutex_unlock(&lock);
        destroy_entry(removed);
    }
    td_derived_table_clear(&of->derived);
    td_free(of);
}

/* Caches. */

td_status td_plan_cache_create(td_job *job, bool optimize, td_plan_cache **cache) {
    td_plan_cache *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_plan_cache){.optimize = optimize};
    *cache = made;
    return TD_OK;
}

void td_plan_cache_clear(td_plan_cache *cache) {
    while (!SLIST_EMPTY(&cache->partitions)) {
        partition *first = SLIST_FIRST(&cache->partitions);
        SLIST_REMOVE_HEAD(&cache->partitions, in_cache);
        destroy_partition(first);
    }
}

void td_plan_cache_destroy(td_plan_cache *cache) {
    if (cache)
        td_plan_cache_clear(cache);
    td_free(cache);
}

bool td_plan_cache_optimizes(const td_plan_cache *cache) {
    return cache->optimize;
}

bool td_plan_cache_evict(td_account *account) {
    entry *evicted = NULL;
    pthread_mutex_lock(&lock);
    const td_cache_link *oldest = TAILQ_LAST(list_of(account), td_cache_list);
    if (oldest) {
        evicted = remove_entry(oldest->owner);
        statistics.evictions++;
    }
    pthread_mutex_unlock(&lock);
    bool found = evicted != NULL;
    destroy_entry(evicted);
    return found;
}

void td_plan_cache_reclaim(td_account *account) {
    while (td_plan_cache_evict(account))
        continue;
}

td_plan_statistics td_plan_cache_statistics(void) {
    pthread_mutex_lock(&lock);
    td_plan_statistics copy = statistics;
    pthread_mutex_unlock(&lock);
    return copy;
}

/* Finding and building plans. */

static entry *find_entry(const td_job *job, const td_plan_cache *cache, uint64_t key) {
    const partition *in = find_partition(cache, job);
    if (!in)
        return NULL;
    entry *found = NULL;
    TAILQ_FOREACH (found, &in->entries, in_partition)
        if (found->key == key)
            return found;
    return NULL;
}

bool td_plan_cache_holds(const td_job *job, const td_plan_cache *cache, uint64_t key) {
    pthread_mutex_lock(&lock);
    bool found = find_entry(job, cache, key) != NULL;
    pthread_mutex_unlock(&lock);
    return found;
}

static td_plan *use_cached(const td_job *job, td_plan_cache *cache, uint64_t key) {
    td_plan *plan = NULL;
    pthread_mutex_lock(&lock);
    entry *found = find_entry(job, cache, key);
    if (found) {
        plan = td_plan_retain(found->plan);
        unlink_entry(found);
        link_first(found);
        statistics.hits++;
    } else {
        statistics.misses++;
    }
    pthread_mutex_unlock(&lock);
    return plan;
}

static void add_to_cache(entry *made) {
    entry *evicted = NULL;
    pthread_mutex_lock(&lock);
    if (made->partition->count == TD_PLANS_PER_CACHE) {
        evicted = remove_entry(TAILQ_LAST(&made->partition->entries, entry_list));
        statistics.evictions++;
    }
    insert_entry(made);
    pthread_mutex_unlock(&lock);
    destroy_entry(evicted);
}

typedef struct {
    td_plan_sharing sharing;
    bool optimize;
    void (*build)(td_builder *, void *context);
    void *context;
} recipe;

static void build_and_compile(td_builder *builder, void *context) {
    const recipe *how = context;
    how->build(builder, how->context);
    td_compile(builder, how->optimize, &how->sharing, &how->sharing.plan->schedule);
}

td_status td_plan_cache_get(td_job *job, td_plan_cache *cache, uint64_t key,
                            void (*build)(td_builder *, void *context), void *context,
                            td_plan **plan) {
    key += td_stream_key(job->stream) + (job->group ? job->group->epoch : 0);
    if ((*plan = use_cached(job, cache, key)))
        return TD_OK;
    td_job_move_to_worker(job);
    partition *in = find_or_add_partition(job, cache);
    entry *made = in ? create_entry(job, in, key) : NULL;
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = td_plan_create(job, &made->plan);
    if (status == TD_OK) {
        recipe how = {{made->plan, &in->derived}, cache->optimize, build, context};
        status = td_build(&made->plan->built, build_and_compile, &how);
    }
    if (status != TD_OK) {
        destroy_entry(made);
        return status;
    }
    *plan = td_plan_retain(made->plan);
    add_to_cache(made);
    return TD_OK;
}
