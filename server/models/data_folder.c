#include "server/models/data_folder.h"

#include "server/host/log.h"

#include <fcntl.h>
#include <fts.h>
#include <limits.h>
#include <sys/stat.h>

/* Removes the drafts (files half written) of a killed server, and adds up the sizes of the rest.
 * Each write measures the folder again, so that an operator may delete files at any time. */
static td_status sweep_disk(const td_data_folder *data, size_t *bytes, td_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", data->config->data_dir, data->owner);
    FTS *walk = fts_open((char *[]){path, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    if (!walk)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot measure the tenant's files");
    for (const FTSENT *entry = fts_read(walk); entry; entry = fts_read(walk)) {
        if (entry->fts_info == FTS_F && !td_remove_abandoned_draft(entry->fts_path))
            *bytes += TD_BYTES_PER_ENTRY + (size_t)entry->fts_statp->st_size;
        else if (entry->fts_info == FTS_D && entry->fts_level > 1)
            *bytes += TD_BYTES_PER_ENTRY;
    }
    fts_close(walk);
    return TD_OK;
}

td_status td_data_folder_init(td_data_folder *data, const td_config *config, const char *owner,
                              td_error *error) {
    *data = (td_data_folder){.config = config, .owner = owner};
    td_job_lock_init(&data->writer);
    size_t used = 0;
    return config->data_dir ? sweep_disk(data, &used, error) : TD_OK;
}

td_status td_data_folder_open(const td_data_folder *data, const char *kind, const char *name,
                              bool create, int *folder, td_error *error) {
    if (!data->config->data_dir)
        return TD_FAIL(error, TD_FAILED_PRECONDITION, "the server was started without --data-dir");
    const char *names[] = {data->owner, kind, name};
    return td_folder_open(data->config->data_dir, names, name ? 3 : 2, create, folder, error);
}

/* `replaced` is what a file that the write replaces counts for. */
static td_status check_quota(const td_data_folder *data, size_t bytes, size_t replaced,
                             td_error *error) {
    size_t used = 0, limit = data->config->tenant_disk;
    TD_TRY(sweep_disk(data, &used, error));
    used -= TD_MIN(used, replaced);
    if (used + bytes > limit)
        return TD_FAIL(
            error, TD_RESOURCE_EXHAUSTED,
            "%zu bytes more than the tenant's %zu would pass --tenant-disk of %zu bytes; "
            "checkpoint.drop and graph.unpublish make room",
            bytes, used, limit);
    return TD_OK;
}

td_status td_data_folder_check_room(const td_data_folder *data, size_t bytes, td_error *error) {
    return check_quota(data, bytes, 0, error);
}

td_status td_data_folder_write(const td_data_folder *data, int folder, const char *name,
                               const td_chunk *chunks, size_t count, td_error *error) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += chunks[i].bytes;
    TD_TRY(td_file_name_check(name, error));
    struct stat old;
    bool replaces = fstatat(folder, name, &old, AT_SYMLINK_NOFOLLOW) == 0;
    size_t replaced = replaces ? TD_BYTES_PER_ENTRY + (size_t)old.st_size : 0;
    TD_TRY(check_quota(data, TD_BYTES_PER_ENTRY + bytes, replaced, error));
    return td_file_write(folder, name, chunks, count, error);
}

td_status td_data_folder_block_as_writer(td_job *job, td_data_folder *data,
                                         td_status (*function)(void *context), void *context) {
    td_lock_ticket ticket;
    TD_TRY(td_job_lock_acquire(job, &data->writer, &ticket));
    td_status status = td_job_block(job, function, context);
    td_job_lock_release(&data->writer, &ticket);
    return status;
}

bool td_data_folder_flush(const td_data_folder *data, int folder, const char *name) {
    td_error error;
    int parents = name ? 3 : 2; /* up to the data folder, since any between may be new */
    if (td_folder_flush(folder, parents, &error) == TD_OK)
        return true;
    TD_LOG(TD_WARNING, "a change may not outlast a power cut", "tenant", data->owner, "error",
           error.message);
    return false;
}
