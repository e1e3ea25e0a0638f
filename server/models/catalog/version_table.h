/* What a catalog has in memory: for each name its list of versions, and the models of those that
 * are loaded. Any thread, the loop thread too: nothing here waits for the disk or for a job. */
#pragma once

#include "protocol/base/map.h"
#include "server/models/catalog/version_list.h"
#include "server/models/named_model.h"

typedef struct {
    /* The loop thread takes `lock`, which guards the entries and the map, so no work under it may
     * grow with the number of names. Whoever adds a name takes `names_lock` first, so that one is
     * enough to walk the map. */
    pthread_mutex_t names_lock, lock;
    td_map entries;  /* by name; never removed, so that they remember the numbers in use */
    bool can_reload; /* the versions are on the disk too, so old ones need not stay loaded */
} td_version_table;

void td_version_table_init(td_version_table *table, td_account *account, bool can_reload);
void td_version_table_clear(td_version_table *table);

typedef struct {
    int64_t number;        /* 0 if there is no such version */
    td_named_model *named; /* a new reference; NULL if it is not loaded */
    uint64_t as_of;        /* of the name's list; 0 if there is none */
} td_found_version;

/* `number` is 0 for the newest. */
td_found_version td_version_table_find(td_version_table *table, const char *name, int64_t number);

/* Takes the list as the name's versions, unless the table has a newer one. A name that has never
 * had a version is noted only if `keeps_empty`, so that a mistyped one leaves nothing behind. A
 * failure changes nothing. */
TD_MUST_USE td_status td_version_table_adopt(td_version_table *table, const char *name,
                                             const td_version_list *list, bool keeps_empty,
                                             td_error *error);

/* Empties the name's list, which cannot fail. */
void td_version_table_forget(td_version_table *table, const char *name);

/* Retains a loaded model, if its version still exists. */
void td_version_table_keep(td_version_table *table, td_named_model *named);

/* These give copies, in the arena. */
TD_MUST_USE td_status td_version_table_list(td_version_table *table, const char *name,
                                            td_arena *arena, td_version_list *list,
                                            td_error *error);
TD_MUST_USE td_status td_version_table_names(td_version_table *table, td_arena *arena,
                                             td_strings *names, td_error *error);
