/* A catalog's state and its lock, which lookups (catalog.c) and changes (publish.c) share. Only
 * those two files include it. Any job. */
#pragma once

#include "server/models/catalog/catalog.h"
#include "server/models/catalog/version_table.h"

struct td_catalog {
    td_data_folder *data;
    td_account *account;
    const td_map *preloaded;
    td_version_table table;
    td_weight_cache weights;
    td_job_lock lock; /* held to publish, withdraw or load, which may wait for the disk */
    td_batch_counts batch_counts;
};

static inline bool td_catalog_has_disk(const td_catalog *catalog) {
    return catalog->data->config->data_dir != NULL;
}

static inline bool td_catalog_is_preloaded(const td_catalog *catalog, const char *name) {
    return td_map_get(catalog->preloaded, name) != NULL;
}

/* While a job holds the catalog's lock, it allocates from the catalog's account, since what it
 * makes outlives the session. */
typedef struct {
    td_lock_ticket ticket;
    td_account *job_account; /* to go back to */
} td_catalog_guard;

TD_MUST_USE td_status td_catalog_lock(td_job *job, td_catalog *catalog, td_catalog_guard *guard);
void td_catalog_unlock(td_job *job, td_catalog *catalog, td_catalog_guard *guard);

/* Puts the folder's list of versions into the table. */
TD_MUST_USE td_status td_catalog_adopt(td_catalog *catalog, const td_model_folder *folder);
