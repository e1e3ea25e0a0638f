/* Open addressing with linear probing, in a table that is at most half full. Removal shifts later
 * entries back, so there are no tombstones. */
#include "protocol/base/map.h"

#include <assert.h>
#include <string.h>
#include <sys/random.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

static uint64_t seed;

/* Early, so that other constructors can fill maps. */
__attribute__((constructor(101))) static void choose_seed(void) {
    ssize_t drawn = getrandom(&seed, sizeof seed, 0);
    assert(drawn == sizeof seed);
}

uint64_t td_hash(const void *data, size_t bytes, uint64_t so_far) {
    return XXH3_64bits_withSeed(data, bytes, seed ^ so_far);
}

/* The key's entry, or the free one where it would go. */
static td_map_entry *locate(const td_map *map, const char *key, uint64_t hash) {
    for (size_t at = hash;; at++) {
        td_map_entry *entry = &map->entries[at & (map->capacity - 1)];
        if (!entry->key || (entry->hash == hash && strcmp(entry->key, key) == 0))
            return entry;
    }
}

/* Flattened, so that the hash of a short key is a few instructions in line. */
__attribute__((flatten)) void *td_map_get(const td_map *map, const char *key) {
    return map->count ? locate(map, key, td_hash(key, strlen(key), 0))->value : NULL;
}

bool td_map_has_room(const td_map *map, size_t more) {
    return map->count + more <= map->capacity / 2;
}

static td_status copy_with_room(const td_map *map, size_t more, td_map *grown, td_error *error) {
    *grown = (td_map){.account = map->account, .count = map->count, .capacity = 8};
    while (grown->capacity / 2 < map->count + more)
        grown->capacity *= 2;
    grown->entries = td_alloc_zeroed(map->account, grown->capacity, sizeof *grown->entries, error);
    if (!grown->entries)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->entries[i].key)
            *locate(grown, map->entries[i].key, map->entries[i].hash) = map->entries[i];
    return TD_OK;
}

td_status td_map_reserve(td_map *map, size_t more, td_error *error) {
    if (td_map_has_room(map, more))
        return TD_OK;
    td_map grown;
    TD_TRY(copy_with_room(map, more, &grown, error));
    td_free(map->entries);
    *map = grown;
    return TD_OK;
}

td_status td_map_reserve_shared(td_map *map, size_t more, pthread_mutex_t *lock, td_error *error) {
    if (td_map_has_room(map, more))
        return TD_OK;
    td_map grown;
    TD_TRY(copy_with_room(map, more, &grown, error));
    td_map_entry *outgrown = map->entries;
    pthread_mutex_lock(lock);
    *map = grown;
    pthread_mutex_unlock(lock);
    td_free(outgrown);
    return TD_OK;
}

td_status td_map_put(td_map *map, const char *key, void *value, td_error *error) {
    uint64_t hash = td_hash(key, strlen(key), 0);
    if (!map->count || !locate(map, key, hash)->key) {
        TD_TRY(td_map_reserve(map, 1, error));
        map->count++;
    }
    *locate(map, key, hash) = (td_map_entry){key, value, hash};
    return TD_OK;
}

void *td_map_remove(td_map *map, const char *key) {
    td_map_entry *entry = map->count ? locate(map, key, td_hash(key, strlen(key), 0)) : NULL;
    if (!entry || !entry->key)
        return NULL;
    void *value = entry->value;
    size_t mask = map->capacity - 1;
    size_t hole = (size_t)(entry - map->entries);
    /* A probe stops at a hole, so an entry moves into it if its probe would have to cross it. */
    for (size_t at = (hole + 1) & mask; map->entries[at].key; at = (at + 1) & mask) {
        size_t probe_length = (at - map->entries[at].hash) & mask;
        size_t distance_to_hole = (at - hole) & mask;
        if (probe_length >= distance_to_hole) {
            map->entries[hole] = map->entries[at];
            hole = at;
        }
    }
    map->entries[hole] = (td_map_entry){0};
    map->count--;
    return value;
}

void *td_map_next(const td_map *map, size_t *cursor) {
    while (*cursor < map->capacity) {
        const td_map_entry *entry = &map->entries[*cursor];
        *cursor += 1;
        if (entry->key)
            return entry->value;
    }
    return NULL;
}

void td_map_clear(td_map *map) {
    td_free(map->entries);
    *map = (td_map){.account = map->account};
}
