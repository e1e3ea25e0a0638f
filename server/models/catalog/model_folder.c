/* The empty files N.retired and N.used are called markers here. Withdrawing all versions writes a
 * marker before it removes any file, so that a crash cannot leave just some of them published.
 * Pruning then removes the files and markers that the folder does not need.
 *
 * A change never waits in flock: that could not be cancelled, the holder may be a server that
 * hangs, and it would occupy a blocking thread. Each attempt is one blocking call, which tries the
 * lock and, if it gets it, makes the whole change and unlocks. Between attempts the job parks on a
 * timer, and holds neither a thread nor the data folder's writer lock. */
#include "server/models/catalog/model_folder.h"

#include "server/host/log.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MODELS "models"
#define LOCK_FILE ".lock"
#define MODEL_SUFFIX ".safetensors"
#define RETIRED_SUFFIX ".retired"
#define USED_SUFFIX ".used"
#define LOCK_RETRY_NS 2000000

static td_version_file name_file(int64_t number, const char *suffix) {
    td_version_file file;
    (void)snprintf(file.text, sizeof file.text, "%" PRId64 "%s", number, suffix);
    return file;
}

/* 0 for a file of another kind. */
static int64_t number_of(const char *file, const char *suffix) {
    const char *rest = NULL;
    int64_t number = td_parse_version(file, &rest);
    return strcmp(rest, suffix) == 0 ? number : 0;
}

static int64_t number_of_marker(const char *file) {
    return TD_MAX(number_of(file, RETIRED_SUFFIX), number_of(file, USED_SUFFIX));
}

static td_status open_folder(const td_model_folder *folder, bool create, int *descriptor) {
    return td_data_folder_open(folder->data, MODELS, folder->name, create, descriptor,
                               folder->error);
}

td_status td_model_folder_locate(const td_model_folder *folder, int64_t number, int *descriptor,
                                 td_version_file *file) {
    *file = name_file(number, MODEL_SUFFIX);
    return open_folder(folder, false, descriptor);
}

/* Reading. */

/* A folder that is missing is empty, and so is a stray file or link in its place. */
static td_status list_entries(const td_data_folder *data, const char *name, td_arena *arena,
                              td_strings *entries, td_error *error) {
    int descriptor = -1;
    *entries = (td_strings){0};
    td_status status = td_data_folder_open(data, MODELS, name, false, &descriptor, error);
    if (status == TD_NOT_FOUND || status == TD_FAILED_PRECONDITION)
        return TD_OK;
    TD_TRY(status);
    const char **names = NULL;
    status = td_folder_list(descriptor, arena, &names, &entries->count, error);
    entries->items = names;
    close(descriptor);
    return status;
}

td_status td_model_folder_names(const td_data_folder *data, td_arena *arena, td_strings *names,
                                td_error *error) {
    return list_entries(data, NULL, arena, names, error);
}

static int ascending(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

static td_status read_versions(td_model_folder *folder, td_strings *files) {
    td_version_list *versions = &folder->versions;
    versions->as_of = td_now();
    TD_TRY(list_entries(folder->data, folder->name, folder->arena, files, folder->error));
    int64_t *numbers = td_arena_alloc(folder->arena, files->count, sizeof *numbers, folder->error);
    if (!numbers)
        return TD_RESOURCE_EXHAUSTED;

    int64_t retired = 0;
    for (size_t i = 0; i < files->count; i++)
        retired = TD_MAX(retired, number_of(files->items[i], RETIRED_SUFFIX));
    size_t count = 0;
    for (size_t i = 0; i < files->count; i++) {
        int64_t number = number_of(files->items[i], MODEL_SUFFIX);
        if (number > retired)
            numbers[count++] = number;
        versions->last = TD_MAX(versions->last, TD_MAX(number, number_of_marker(files->items[i])));
    }
    qsort(numbers, count, sizeof *numbers, ascending);
    versions->numbers = (td_ints){numbers, count};
    return TD_OK;
}

td_status td_model_folder_read(td_model_folder *folder) {
    td_strings files;
    return read_versions(folder, &files);
}

/* Removing what is no longer needed. */

static td_status remove_obsolete(const td_model_folder *folder, int descriptor, td_strings files) {
    const td_version_list *versions = &folder->versions;
    int64_t oldest = versions->numbers.count > 0 ? versions->numbers.items[0] : versions->last + 1;
    for (size_t i = 0; i < files.count; i++) {
        int64_t number = number_of(files.items[i], MODEL_SUFFIX);
        if (number > 0 && number < oldest)
            TD_TRY(td_file_remove(descriptor, files.items[i], folder->error));
    }

    /* A marker may go once a later number is in use, and the files that it hides are gone. */
    for (size_t i = 0; i < files.count; i++) {
        int64_t number = number_of_marker(files.items[i]);
        if (number > 0 && number < versions->last) {
            TD_TRY(td_folder_flush(descriptor, 0, folder->error));
            TD_TRY(td_file_remove(descriptor, files.items[i], folder->error));
        }
    }
    return TD_OK;
}

/* A file that stays only takes room, so a failure is logged and fails no request. */
static void prune(const td_model_folder *folder, td_strings files) {
    int descriptor = -1;
    td_status status = open_folder(folder, false, &descriptor);
    if (status == TD_OK) {
        status = remove_obsolete(folder, descriptor, files);
        close(descriptor);
    }
    if (status != TD_OK)
        TD_LOG(TD_WARNING, "cannot remove old files", "tenant", folder->data->owner, "model",
               folder->name, "error", folder->error->message);
}

/* Changing. */

typedef struct {
    int models; /* the folder */
    int file;   /* the locked file in it, or -1 if someone else has the lock */
} held_lock;

/* It leaves nothing open unless it gets the lock. */
static td_status try_lock_models(const td_model_folder *folder, bool create, held_lock *lock) {
    TD_TRY(td_data_folder_open(folder->data, MODELS, NULL, create, &lock->models, folder->error));
    td_status status = td_file_try_lock(lock->models, LOCK_FILE, &lock->file, folder->error);
    if (status != TD_OK || lock->file < 0)
        close(lock->models);
    return status;
}

/* The folder of a name that never got a version would count against the quota for ever, so it goes
 * if it is empty. */
static void unlock_models(td_model_folder *folder, held_lock lock) {
    folder->versions.as_of = td_now();
    unlinkat(lock.models, folder->name, AT_REMOVEDIR);
    close(lock.file);
    close(lock.models);
}

td_status td_model_folder_recover(td_model_folder *folder) {
    td_strings files;
    held_lock lock;
    TD_TRY(read_versions(folder, &files));
    if (files.count > 0)
        prune(folder, files);
    else if (try_lock_models(folder, false, &lock) == TD_OK && lock.file >= 0)
        unlock_models(folder, lock);
    return TD_OK;
}

static td_status add_locked(td_model_folder *folder, const td_chunk *chunks, size_t count) {
    td_data_folder *data = folder->data;
    td_strings files;
    int descriptor = -1;
    TD_TRY(read_versions(folder, &files));
    TD_TRY(td_version_list_append(&folder->versions, data->config->keep_versions, folder->arena,
                                  folder->error));
    TD_TRY(open_folder(folder, true, &descriptor));
    td_version_file file = name_file(folder->versions.last, MODEL_SUFFIX);
    td_status status =
        td_data_folder_write(data, descriptor, file.text, chunks, count, folder->error);
    if (status == TD_OK) {
        folder->is_durable = td_data_folder_flush(data, descriptor, folder->name);
        prune(folder, files);
    }
    close(descriptor);
    return status;
}

/* A marker is outside the quota, since a tenant that is full must be able to make room. */
static td_status write_marker(td_model_folder *folder, int descriptor, const char *suffix) {
    td_version_file marker = name_file(folder->versions.last, suffix);
    TD_TRY(td_file_write(descriptor, marker.text, NULL, 0, folder->error));
    folder->is_durable = td_data_folder_flush(folder->data, descriptor, folder->name);
    return TD_OK;
}

static td_status remove_version(td_model_folder *folder, int descriptor, int64_t number) {
    if (number == folder->versions.last)
        TD_TRY(write_marker(folder, descriptor, USED_SUFFIX));
    TD_TRY(td_file_remove(descriptor, name_file(number, MODEL_SUFFIX).text, folder->error));
    folder->is_durable = td_data_folder_flush(folder->data, descriptor, folder->name);
    return TD_OK;
}

static td_status withdraw_locked(td_model_folder *folder, int64_t number) {
    td_strings files;
    int descriptor = -1;
    TD_TRY(read_versions(folder, &files));
    TD_TRY(td_version_list_remove(&folder->versions, folder->name, number, folder->arena,
                                  folder->error));
    TD_TRY(open_folder(folder, false, &descriptor));
    td_status status = number > 0 ? remove_version(folder, descriptor, number)
                                  : write_marker(folder, descriptor, RETIRED_SUFFIX);
    close(descriptor);
    if (status == TD_OK && number == 0)
        prune(folder, files);
    return status;
}

typedef struct {
    td_model_folder *folder;
    const td_chunk *chunks; /* of the file to add; NULL to withdraw */
    size_t chunk_count;
    int64_t number; /* to withdraw */
    bool was_busy;  /* someone else had the lock at the last attempt */
} folder_change;

static td_status attempt_change(void *context) {
    folder_change *change = context;
    td_model_folder *folder = change->folder;
    bool adds = change->chunks != NULL;
    held_lock lock;
    td_status status = try_lock_models(folder, adds, &lock);
    if (status == TD_NOT_FOUND && !adds)
        td_error_set(folder->error, "there is no published model \"%s\"", folder->name);
    TD_TRY(status);
    change->was_busy = lock.file < 0;
    if (change->was_busy)
        return TD_OK;
    status = adds ? add_locked(folder, change->chunks, change->chunk_count)
                  : withdraw_locked(folder, change->number);
    unlock_models(folder, lock);
    return status;
}

static td_status make_change(td_job *job, folder_change *change) {
    for (;;) {
        td_data_folder *data = change->folder->data;
        if (change->chunks)
            TD_TRY(td_data_folder_block_as_writer(job, data, attempt_change, change));
        else
            TD_TRY(td_job_block(job, attempt_change, change));
        if (!change->was_busy)
            return TD_OK;
        td_job_park_until(job, td_now() + LOCK_RETRY_NS);
        td_status stop = job->stop;
        if (stop != TD_OK)
            return TD_FAIL(change->folder->error, stop,
                           "another server is changing the tenant's models, and holds " MODELS
                           "/" LOCK_FILE);
    }
}

td_status td_model_folder_add(td_job *job, td_model_folder *folder, const td_chunk *chunks,
                              size_t count) {
    return make_change(job,
                       &(folder_change){.folder = folder, .chunks = chunks, .chunk_count = count});
}

td_status td_model_folder_withdraw(td_job *job, td_model_folder *folder, int64_t number) {
    return make_change(job, &(folder_change){.folder = folder, .number = number});
}
