#include "compute/generate/shortage.h"

#include "protocol/base/account.h"

#define ROOM_SHARE 8 /* of a quota */
#define MOST_ROOM ((size_t)32 << 20)
#define PATIENCE_NS TD_NS_PER_SECOND

/* A generation that lacks room tries again this often, even if no room seems to have come. */
#define RETRY_NS (TD_NS_PER_SECOND / 4)

LIST_HEAD(generation_set, td_generation);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct generation_set holders, lacking;

/* `set` may be NULL. */
static void move_to(struct generation_set *set, td_generation *generation, const td_account *full) {
    pthread_mutex_lock(&lock);
    if (generation->shortage.is_listed)
        LIST_REMOVE(generation, shortage.link);
    if (set)
        LIST_INSERT_HEAD(set, generation, shortage.link);
    generation->shortage.is_listed = set != NULL;
    generation->shortage.full = full;
    pthread_mutex_unlock(&lock);
}

void td_shortage_note_holder(td_generation *generation) {
    move_to(&holders, generation, NULL);
}

void td_shortage_forget(td_generation *generation) {
    move_to(NULL, generation, NULL);
}

static bool has_other_holder(const td_account *account, const td_generation *own) {
    const td_generation *holder = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOREACH (holder, &holders, shortage.link)
        if (holder != own && td_account_within(td_generation_account(holder), account))
            break;
    pthread_mutex_unlock(&lock);
    return holder != NULL;
}

static size_t room_of(const td_account *account) {
    const size_t used = td_account_used(account);
    return account->limit - TD_MIN(used, account->limit);
}

/* Idle prefixes are as good as room, for any account but a session's. */
static size_t room_with_idle(const td_account *account, const td_prefix_cache *prefixes) {
    const size_t room = room_of(account);
    const size_t idle = td_account_within(prefixes->account, account) ? prefixes->idle_bytes : 0;
    return room + TD_MIN(idle, SIZE_MAX - room);
}

void td_shortage_note_lack(td_generation *generation, const td_account *full,
                           const td_prefix_cache *prefixes) {
    move_to(&lacking, generation, full);
    generation->shortage.room = room_with_idle(full, prefixes);
    generation->shortage.retry_at = td_now() + RETRY_NS;
}

bool td_shortage_allows(td_generation *generation, const td_prefix_cache *prefixes) {
    const td_account *account = td_generation_account(generation);
    const td_generation *older = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOREACH (older, &lacking, shortage.link)
        if (older->serial < generation->serial &&
            td_account_within(account, older->shortage.full) &&
            td_account_tenant(td_generation_account(older)) == td_account_tenant(account))
            break;
    pthread_mutex_unlock(&lock);
    const td_shortage_state *own = &generation->shortage;
    return !older && (!own->full || room_with_idle(own->full, prefixes) > own->room ||
                      td_now() >= own->retry_at);
}

static bool evict_for(td_account *account, size_t bytes) {
    while (room_of(account) < bytes)
        if (!td_evict_cached(account))
            return false;
    return true;
}

td_status td_leave_room(td_generation *generation, td_kv_need need, td_error *error) {
    td_account *session = td_generation_account(generation);
    for (td_account *level = session; level; level = level->parent) {
        const size_t wanted = TD_MIN(level->limit / ROOM_SHARE, MOST_ROOM) +
                              (level == session ? need.of_session : need.of_tenant);
        if (room_of(level) < wanted && has_other_holder(level, generation) &&
            !evict_for(level, wanted)) {
            generation->shortage.refused_by = level;
            return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the cache would fill %s", level->name);
        }
    }
    return TD_OK;
}

const td_account *td_shortage_cause(td_generation *generation) {
    const td_account *refuser = generation->shortage.refused_by;
    generation->shortage.refused_by = NULL;
    if (refuser)
        return refuser;
    const td_account *tightest = td_generation_account(generation);
    for (const td_account *level = tightest; level; level = level->parent)
        if (room_of(level) <= room_of(tightest))
            tightest = level;
    return tightest;
}

bool td_is_starved(td_generation *generation, const td_account *full) {
    uint64_t *since = &generation->shortage.starved_since;
    const uint64_t now = td_now();
    if (has_other_holder(full, generation))
        *since = 0;
    else if (*since == 0)
        *since = now;
    return *since != 0 && now - *since > PATIENCE_NS;
}
