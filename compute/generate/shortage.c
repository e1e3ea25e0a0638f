#include "compute/generate/shortage.h"

#include "protocol/base/account.h"

#define ROOM_SHARE 8 /* of a quota */
#define MOST_ROOM ((size_t)32 << 20)
#define PATIENCE_NS TD_NS_PER_SECOND

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, td_generation) holders = LIST_HEAD_INITIALIZER(holders);

void td_holder_add(td_generation *generation) {
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&holders, generation, among_holders);
    pthread_mutex_unlock(&lock);
}

void td_holder_remove(td_generation *generation) {
    pthread_mutex_lock(&lock);
    LIST_REMOVE(generation, among_holders);
    pthread_mutex_unlock(&lock);
}

static bool has_other_holder(const td_account *account, const td_generation *own) {
    const td_generation *holder = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOREACH (holder, &holders, among_holders)
        if (holder != own && td_account_within(td_generation_account(holder), account))
            break;
    pthread_mutex_unlock(&lock);
    return holder != NULL;
}

static size_t room_of(const td_account *account) {
    const size_t used = td_account_used(account);
    return account->limit - TD_MIN(used, account->limit);
}

td_account *td_tightest_account(td_account *account) {
    td_account *tightest = account;
    for (; account; account = account->parent)
        if (room_of(account) <= room_of(tightest))
            tightest = account;
    return tightest;
}

td_status td_leave_room(const td_generation *generation, td_error *error) {
    for (td_account *level = td_generation_account(generation); level; level = level->parent) {
        const size_t wanted = TD_MIN(level->limit / ROOM_SHARE, MOST_ROOM);
        if (room_of(level) >= wanted || !has_other_holder(level, generation))
            continue;
        while (room_of(level) < wanted)
            if (!td_evict_cached(level))
                return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the cache would fill %s",
                               level->name);
    }
    return TD_OK;
}

bool td_is_starved(td_generation *generation, const td_account *full) {
    if (has_other_holder(full, generation))
        return false;
    if (generation->starved_since == 0)
        generation->starved_since = td_now();
    return td_now() - generation->starved_since > PATIENCE_NS;
}
