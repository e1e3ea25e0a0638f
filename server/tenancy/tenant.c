#include "server/tenancy/tenant.h"

#include "protocol/base/account.h"
#include "server/host/log.h"
#include "server/models/catalog.h"
#include "server/tenancy/statistics.h"

#include <fts.h>
#include <string.h>
#include <sys/stat.h>

/* What an entry of a folder counts for besides its bytes, so that empty ones are not free. */
#define BYTES_PER_ENTRY 4096

/* Removes the drafts of writes that were killed, and adds up the rest. It is measured each time, so
 * that an operator may delete files under a running server. */
static td_status sweep_disk(const td_tenant *tenant, size_t *bytes, td_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", tenant->config->data_dir, tenant->name);
    FTS *walk = fts_open((char *[]){path, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    if (!walk)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot measure the tenant's files");
    for (const FTSENT *entry = NULL; (entry = fts_read(walk));) {
        if (entry->fts_info == FTS_F && !td_remove_abandoned_draft(entry->fts_path))
            *bytes += BYTES_PER_ENTRY + (size_t)entry->fts_statp->st_size;
        else if (entry->fts_info == FTS_D && entry->fts_level > 1)
            *bytes += BYTES_PER_ENTRY;
    }
    fts_close(walk);
    return TD_OK;
}

#define OVERDRAFT_BYTES ((size_t)256 << 10)

static td_status fill(td_tenant *tenant, td_server *server, td_error *error) {
    tenant->account =
        td_account_create("--tenant-memory", server->config->tenant_memory, server->account);
    tenant->overdraft = td_account_create("the overdraft", OVERDRAFT_BYTES, NULL);
    if (!tenant->account || !tenant->overdraft || !td_account_make_tenant(tenant->account))
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory for a tenant");
    tenant->statistics = td_alloc_zeroed(NULL, 1, sizeof *tenant->statistics, error);
    if (!tenant->statistics)
        return TD_RESOURCE_EXHAUSTED;
    size_t used = 0;
    if (server->config->data_dir)
        TD_TRY(sweep_disk(tenant, &used, error));
    return td_catalog_create(tenant, &server->preloaded, &tenant->catalog, error);
}

td_status td_tenant_create(td_server *server, const char *name, td_tenant **tenant,
                           td_error *error) {
    td_tenant *made = td_alloc_zeroed(NULL, 1, sizeof *made, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    snprintf(made->name, sizeof made->name, "%s", name);
    made->config = server->config;
    pthread_mutex_init(&made->disk_lock, NULL);
    td_status status = fill(made, server, error);
    if (status == TD_OK)
        *tenant = made;
    else
        td_tenant_destroy(made);
    return status;
}

void td_tenant_destroy(td_tenant *tenant) {
    if (!tenant)
        return;
    td_catalog_destroy(tenant->catalog);
    td_map_clear(&tenant->shared_sessions);
    td_free(tenant->statistics);
    td_account_release(tenant->account);
    td_account_release(tenant->overdraft);
    pthread_mutex_destroy(&tenant->disk_lock);
    td_free(tenant);
}

td_status td_tenant_folder(const td_tenant *tenant, const char *kind, const char *name, bool create,
                           int *folder, td_error *error) {
    if (!tenant->config->data_dir)
        return TD_FAIL(error, TD_FAILED_PRECONDITION, "the server was started without --data-dir");
    const char *names[] = {tenant->name, kind, name};
    return td_folder_open(tenant->config->data_dir, names, name ? 3 : 2, create, folder, error);
}

static td_status check_disk(const td_tenant *tenant, int folder, const char *name, size_t bytes,
                            td_error *error) {
    size_t used = 0, limit = tenant->config->tenant_disk;
    TD_TRY(sweep_disk(tenant, &used, error));
    struct stat old;
    if (fstatat(folder, name, &old, AT_SYMLINK_NOFOLLOW) == 0)
        used -= TD_MIN(used, BYTES_PER_ENTRY + (size_t)old.st_size);
    if (used + BYTES_PER_ENTRY + bytes > limit)
        return TD_FAIL(
            error, TD_RESOURCE_EXHAUSTED,
            "%zu bytes more than the tenant's %zu would pass --tenant-disk of %zu bytes; "
            "checkpoint.drop and graph.unpublish make room",
            bytes, used, limit);
    return TD_OK;
}

td_status td_tenant_write(td_tenant *tenant, int folder, const char *name, const td_chunk *chunks,
                          size_t count, td_error *error) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += chunks[i].bytes;
    TD_TRY(td_file_name_check(name, error));
    pthread_mutex_lock(&tenant->disk_lock);
    td_status status = check_disk(tenant, folder, name, bytes, error);
    if (status == TD_OK)
        status = td_file_write(folder, name, chunks, count, error);
    pthread_mutex_unlock(&tenant->disk_lock);
    return status;
}

bool td_tenant_flush(const td_tenant *tenant, int folder, const char *name) {
    td_error error;
    int parents = name ? 3 : 2; /* up to the data folder, since any between may be new */
    if (td_folder_flush(folder, parents, &error) == TD_OK)
        return true;
    TD_LOG(TD_WARNING, "a change may not outlast a power cut", "tenant", tenant->name, "error",
           error.message);
    return false;
}
