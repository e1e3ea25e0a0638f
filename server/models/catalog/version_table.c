/* A name's versions are an array that is replaced whole. The new one is made before the lock is
 * taken, and the old one is freed after it is released, since releasing a model can be slow.
 *
 * The arrays are charged to no account, so that a tenant whose memory is full can still withdraw a
 * model, and see that another server has. They are small beside the models, which count against a
 * quota. */
#include "server/models/catalog/version_table.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t number;
    td_named_model *named; /* NULL while it is only on the disk */
} version;

typedef struct {
    version *items; /* ascending */
    size_t count;
} version_array;

typedef struct {
    version_array versions;
    int64_t last_number;
    uint64_t as_of; /* of the list that it adopted last */
    char name[];
} entry;

void td_version_table_init(td_version_table *table, td_account *account, bool can_reload) {
    *table = (td_version_table){.entries = {.account = account}, .can_reload = can_reload};
    pthread_mutex_init(&table->names_lock, NULL);
    pthread_mutex_init(&table->lock, NULL);
}

static void free_versions(version_array versions) {
    for (size_t i = 0; i < versions.count; i++)
        td_named_model_release(versions.items[i].named);
    td_free(versions.items);
}

void td_version_table_clear(td_version_table *table) {
    entry *each = NULL;
    for (size_t at = 0; (each = td_map_next(&table->entries, &at));) {
        free_versions(each->versions);
        td_free(each);
    }
    td_map_clear(&table->entries);
}

static int by_number(const void *number, const void *item) {
    int64_t left = *(const int64_t *)number, right = ((const version *)item)->number;
    return (left > right) - (left < right);
}

/* The newest if `number` is 0. It accepts a NULL entry. */
static version *find_locked(const entry *known, int64_t number) {
    if (!known || known->versions.count == 0)
        return NULL;
    const version_array *versions = &known->versions;
    assert(versions->items);
    if (number == 0)
        return &versions->items[versions->count - 1];
    return bsearch(&number, versions->items, versions->count, sizeof(version), by_number);
}

td_found_version td_version_table_find(td_version_table *table, const char *name, int64_t number) {
    pthread_mutex_lock(&table->lock);
    const entry *known = td_map_get(&table->entries, name);
    const version *match = find_locked(known, number);
    td_found_version found = {.as_of = known ? known->as_of : 0};
    if (match) {
        found.number = match->number;
        found.named = td_named_model_retain(match->named);
    }
    pthread_mutex_unlock(&table->lock);
    return found;
}

/* The caller holds `names_lock`. */
static td_status add_entry(td_version_table *table, const char *name, entry **added,
                           td_error *error) {
    TD_TRY(td_map_reserve_shared(&table->entries, 1, &table->lock, error));
    size_t name_size = strlen(name) + 1;
    entry *made = td_alloc_zeroed(table->entries.account, 1, sizeof *made + name_size, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    memcpy(made->name, name, name_size);
    *added = made;
    pthread_mutex_lock(&table->lock);
    td_status status = td_map_put(&table->entries, made->name, made, error);
    pthread_mutex_unlock(&table->lock);
    return status;
}

/* Moves the loaded models into the entry's next versions. The one that has just stopped being the
 * newest is left behind if it can be read again, since few runs will still ask for it. */
static void carry_models_over(const td_version_table *table, entry *from, version_array next) {
    const version *newest = find_locked(from, 0);
    for (size_t i = 0; i < next.count; i++) {
        version *old = find_locked(from, next.items[i].number);
        if (!old)
            continue;
        bool is_superseded = old == newest && i + 1 < next.count;
        if (is_superseded && table->can_reload)
            continue;
        next.items[i].named = old->named;
        old->named = NULL;
    }
}

/* Returns the versions that are left over: the entry's old ones, or `next` if they are older. */
static version_array replace_versions(td_version_table *table, entry *known,
                                      const td_version_list *list, version_array next) {
    version_array left_over = next;
    pthread_mutex_lock(&table->lock);
    if (list->as_of >= known->as_of) {
        carry_models_over(table, known, next);
        left_over = known->versions;
        known->versions = next;
        known->last_number = TD_MAX(known->last_number, list->last);
        known->as_of = list->as_of;
    }
    pthread_mutex_unlock(&table->lock);
    return left_over;
}

td_status td_version_table_adopt(td_version_table *table, const char *name,
                                 const td_version_list *list, bool keeps_empty, td_error *error) {
    version_array versions = {.count = list->numbers.count};
    versions.items = td_alloc_zeroed(NULL, versions.count, sizeof(version), error);
    if (!versions.items)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < versions.count; i++)
        versions.items[i].number = list->numbers.items[i];

    td_status status = TD_OK;
    pthread_mutex_lock(&table->names_lock);
    entry *known = td_map_get(&table->entries, name);
    if (!known && (list->last > 0 || keeps_empty))
        status = add_entry(table, name, &known, error);
    pthread_mutex_unlock(&table->names_lock);

    if (status == TD_OK && known)
        versions = replace_versions(table, known, list, versions);
    free_versions(versions);
    return status;
}

void td_version_table_forget(td_version_table *table, const char *name) {
    version_array old = {0};
    pthread_mutex_lock(&table->lock);
    entry *known = td_map_get(&table->entries, name);
    if (known) {
        old = known->versions;
        known->versions = (version_array){0};
        known->as_of = td_now();
    }
    pthread_mutex_unlock(&table->lock);
    free_versions(old);
}

void td_version_table_keep(td_version_table *table, td_named_model *named) {
    pthread_mutex_lock(&table->lock);
    version *found = find_locked(td_map_get(&table->entries, named->name), named->version);
    if (found && !found->named)
        found->named = td_named_model_retain(named);
    pthread_mutex_unlock(&table->lock);
}

td_status td_version_table_list(td_version_table *table, const char *name, td_arena *arena,
                                td_version_list *list, td_error *error) {
    pthread_mutex_lock(&table->lock);
    const entry *known = td_map_get(&table->entries, name);
    size_t count = known ? known->versions.count : 0;
    int64_t *numbers = td_arena_alloc(arena, count, sizeof *numbers, error);
    for (size_t i = 0; numbers && i < count; i++)
        numbers[i] = known->versions.items[i].number;
    *list = (td_version_list){.numbers = {numbers, count}, .last = known ? known->last_number : 0};
    pthread_mutex_unlock(&table->lock);
    return numbers ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

/* Entries are never removed, so the text of their names needs no copy. */
td_status td_version_table_names(td_version_table *table, td_arena *arena, td_strings *names,
                                 td_error *error) {
    size_t count = 0;
    pthread_mutex_lock(&table->names_lock);
    const char **items = td_arena_alloc(arena, table->entries.count, sizeof *items, error);
    const entry *each = NULL;
    for (size_t at = 0; items && (each = td_map_next(&table->entries, &at));)
        items[count++] = each->name;
    pthread_mutex_unlock(&table->names_lock);
    *names = (td_strings){items, count};
    return items ? TD_OK : TD_RESOURCE_EXHAUSTED;
}
