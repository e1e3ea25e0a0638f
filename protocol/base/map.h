/* A hash table from names to pointers, seeded per process because clients choose the names.
 * One thread at a time, or any number that only read. */
#pragma once

#include "protocol/base/memory.h"

#include <pthread.h>

typedef struct {
    const char *key; /* borrowed: it must outlive its entry */
    void *value;
    uint64_t hash;
} td_map_entry;

/* `td_map map = {.account = account};` is an empty map. It borrows the account. */
typedef struct {
    td_account *account;
    td_map_entry *entries;
    size_t count, capacity;
} td_map;

/* NULL when the key is absent. */
void *td_map_get(const td_map *map, const char *key);

/* Adds or replaces. Replacing cannot fail, nor can adding into room that was reserved. */
TD_MUST_USE td_status td_map_put(td_map *map, const char *key, void *value, td_error *error);
TD_MUST_USE td_status td_map_reserve(td_map *map, size_t more, td_error *error);

/* Whether so many more entries fit in the table as it is. */
bool td_map_has_room(const td_map *map, size_t more);

/* td_map_reserve for the only writer of a map that other threads read under `lock`. It takes the
 * lock just to swap tables, so that no reader waits while a large one is copied. */
TD_MUST_USE td_status td_map_reserve_shared(td_map *map, size_t more, pthread_mutex_t *lock,
                                            td_error *error);

/* Returns the value that was removed, or NULL. */
void *td_map_remove(td_map *map, const char *key);

/* Visits the values in no particular order, while the map does not change:
 * `for (size_t at = 0; (value = td_map_next(map, &at));)`. */
void *td_map_next(const td_map *map, size_t *cursor);

/* Frees the table, but not the keys or values. The map is empty, and usable, afterwards. */
void td_map_clear(td_map *map);

/* The seeded hash, for other tables. `so_far` is 0, or the hash of a key's earlier parts. */
uint64_t td_hash(const void *data, size_t bytes, uint64_t so_far);
