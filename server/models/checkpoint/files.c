#include "server/models/checkpoint/files.h"

#include "protocol/safetensors/shards.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FOLDER "checkpoints"
#define SUFFIX ".safetensors"
#define MOST_NAME_BYTES (TD_MAX_FILE_NAME - (sizeof SUFFIX - 1))

td_status td_checkpoint_check_name(const char *name, td_error *error) {
    if (strlen(name) > MOST_NAME_BYTES)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a checkpoint's name has at most %zu bytes",
                       MOST_NAME_BYTES);
    return td_file_name_check(name, error);
}

/* Parsing. */

static td_status parse_shards(td_checkpoint_file *file, const td_map *shards) {
    td_error *error = &file->job->error;
    td_shard_index index;
    TD_TRY(td_shard_index_parse(file->bytes, file->arena, &index, error));
    td_chunk *parts = td_arena_alloc(file->arena, index.shards.count, sizeof *parts, error);
    if (!parts)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < index.shards.count; i++) {
        const td_chunk *part = td_map_get(shards, index.shards.items[i]);
        if (!part)
            return TD_FAIL(error, TD_NOT_FOUND,
                           "the index names the shard '%.200s', which 'shards' lacks",
                           index.shards.items[i]);
        parts[i] = *part;
    }
    return td_shards_join(&index, parts, file->arena, &file->contents, error);
}

static td_status parse_whole(td_checkpoint_file *file) {
    td_error *error = &file->job->error;
    if (td_is_shard_index(file->bytes))
        return TD_FAIL(error, TD_UNSUPPORTED,
                       "the file is JSON, as the index of a sharded model is, and holds no tensors "
                       "itself; give the files that it names as 'shards'");
    TD_TRY(td_safetensors_parse(file->bytes.data, file->bytes.bytes, file->arena, &file->contents,
                                error));
    return td_safetensors_unseal(&file->contents, file->arena, error);
}

typedef struct {
    td_checkpoint_file *file;
    const td_map *shards;
} parsing;

static td_status parse(void *context) {
    const parsing *call = context;
    td_status status =
        call->shards ? parse_shards(call->file, call->shards) : parse_whole(call->file);
    if (status == TD_DATA_LOSS)
        td_error_prepend(&call->file->job->error, "the checkpoint is damaged: ");
    return status;
}

td_status td_checkpoint_parse(td_checkpoint_file *file, const td_map *shards) {
    return td_job_block(file->job, parse, &(parsing){file, shards});
}

/* On the disk. The static functions from here on run on a blocking thread. */

typedef td_status file_operation(td_checkpoint_file *file, int folder, const char *file_name);

static td_status in_folder(td_checkpoint_file *file, bool creates, file_operation *operation) {
    td_error *error = &file->job->error;
    char file_name[TD_MAX_FILE_NAME + 1];
    (void)snprintf(file_name, sizeof file_name, "%s" SUFFIX, file->name);
    int folder = -1;
    td_status status = td_data_folder_open(file->data, FOLDER, NULL, creates, &folder, error);
    if (status == TD_OK) {
        status = operation(file, folder, file_name);
        close(folder);
    }
    if (status == TD_NOT_FOUND && !creates)
        td_error_set(error, "there is no checkpoint '%s'", file->name);
    return status;
}

static td_status seal_blocking(void *context) {
    td_checkpoint_file *file = context;
    return td_safetensors_seal(&file->contents, file->arena, &file->job->error);
}

static td_status write_file(td_checkpoint_file *file, int folder, const char *file_name) {
    td_error *error = &file->job->error;
    td_chunk *chunks = NULL;
    size_t count = 0;
    TD_TRY(td_safetensors_encode(&file->contents, file->arena, &chunks, &count, error));
    TD_TRY(td_data_folder_write(file->data, folder, file_name, chunks, count, error));
    file->is_durable = td_data_folder_flush(file->data, folder, NULL);
    for (size_t i = 0; i < count; i++)
        file->bytes.bytes += chunks[i].bytes;
    return TD_OK;
}

static td_status write_blocking(void *file) {
    return in_folder(file, true, write_file);
}

/* Sealing hashes all the weights, so it is done before the tenant's other writers are held up. */
td_status td_checkpoint_write(td_checkpoint_file *file) {
    TD_TRY(td_job_block(file->job, seal_blocking, file));
    return td_data_folder_block_as_writer(file->job, file->data, write_blocking, file);
}

static td_status read_file(td_checkpoint_file *file, int folder, const char *file_name) {
    TD_TRY(td_file_read(folder, file_name, file->job->account, &file->block, &file->bytes.bytes,
                        &file->job->error));
    file->bytes.data = file->block;
    return parse(&(parsing){.file = file});
}

static td_status read_blocking(void *file) {
    return in_folder(file, false, read_file);
}

td_status td_checkpoint_read(td_checkpoint_file *file) {
    return td_job_block(file->job, read_blocking, file);
}

static td_status remove_file(td_checkpoint_file *file, int folder, const char *file_name) {
    TD_TRY(td_file_remove(folder, file_name, &file->job->error));
    file->is_durable = td_data_folder_flush(file->data, folder, NULL);
    return TD_OK;
}

static td_status remove_blocking(void *file) {
    return in_folder(file, false, remove_file);
}

td_status td_checkpoint_remove(td_checkpoint_file *file) {
    return td_job_block(file->job, remove_blocking, file);
}

typedef struct {
    const td_data_folder *data;
    td_arena *arena;
    td_error *error;
    const char **files;
    size_t count;
} listing;

static td_status list_blocking(void *context) {
    listing *list = context;
    int folder = -1;
    TD_TRY(td_data_folder_open(list->data, FOLDER, NULL, false, &folder, list->error));
    td_status status = td_folder_list(folder, list->arena, &list->files, &list->count, list->error);
    close(folder);
    return status;
}

td_status td_checkpoint_list(td_job *job, td_data_folder *data, td_arena *arena,
                             td_strings *names) {
    listing list = {.data = data, .arena = arena, .error = &job->error};
    *names = (td_strings){0};
    td_status status = td_job_block(job, list_blocking, &list);
    if (status != TD_OK)
        return status == TD_NOT_FOUND ? TD_OK : status;
    size_t count = 0, suffix = strlen(SUFFIX);
    for (size_t i = 0; i < list.count; i++) {
        size_t length = strlen(list.files[i]);
        if (length <= suffix || strcmp(list.files[i] + length - suffix, SUFFIX) != 0)
            continue;
        const char *name = td_arena_string(arena, list.files[i], length - suffix, &job->error);
        if (!name)
            return TD_RESOURCE_EXHAUSTED;
        list.files[count++] = name;
    }
    *names = (td_strings){list.files, count};
    return TD_OK;
}
