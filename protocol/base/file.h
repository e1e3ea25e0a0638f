/* Whole files in one folder, replaced atomically and durably. These functions block on the disk, so
 * a job calls them through td_job_block. Any thread.
 *
 * A folder is an open descriptor, which the caller closes. Links are never followed below the root,
 * and no message holds a path of the host. */
#pragma once

#include "protocol/base/arena.h"

#define TD_MAX_FILE_NAME 200

typedef struct {
    const void *data;
    size_t bytes;
} td_chunk;

/* Accepts a name that stays inside its folder and is not hidden: 1 to TD_MAX_FILE_NAME bytes of
 * UTF-8 without '/', '\' or control characters, which does not start with '.'. */
TD_MUST_USE td_status td_file_name_check(const char *name, td_error *error);

/* Opens root/names[0]/names[1]/..., or gives TD_NOT_FOUND. With `create` it makes the folders that
 * are missing below the root, which must exist. It checks the names. */
TD_MUST_USE td_status td_folder_open(const char *root, const char *const *names, size_t count,
                                     bool create, int *folder, td_error *error);

/* The names of the folder's entries that are not hidden, sorted, in the arena. */
TD_MUST_USE td_status td_folder_list(int folder, td_arena *arena, const char ***names,
                                     size_t *count, td_error *error);

/* Makes the writes and removals in a folder durable, and likewise in that many of its parents. Some
 * file systems refuse; the changes then stand, but a power cut may undo them. */
TD_MUST_USE td_status td_folder_flush(int folder, int parents, td_error *error);

/* Locks a file, which it makes if need be, against all other threads and processes until the caller
 * closes it. It does not wait: `*file` is -1 if someone else has the lock. */
TD_MUST_USE td_status td_file_try_lock(int folder, const char *name, int *file, td_error *error);

/* Replaces a file with the chunks. After a failure, a crash or a power cut the file is whole, and
 * either the old one or the new. A full disk is TD_RESOURCE_EXHAUSTED. */
TD_MUST_USE td_status td_file_write(int folder, const char *name, const td_chunk *chunks,
                                    size_t count, td_error *error);

/* Reads a regular file into a block from td_alloc, which the caller frees. */
TD_MUST_USE td_status td_file_read(int folder, const char *name, td_account *account, void **block,
                                   size_t *bytes, td_error *error);

/* Reads `bytes` from `offset` on into the arena. A file that ends before them is TD_DATA_LOSS. */
TD_MUST_USE td_status td_file_read_part(int folder, const char *name, size_t offset, size_t bytes,
                                        td_arena *arena, td_chunk *part, td_error *error);

/* Removes a file, with whatever an interrupted write of it left behind. */
TD_MUST_USE td_status td_file_remove(int folder, const char *name, td_error *error);

/* A draft is the temporary file of td_file_write. If the path is that of a draft whose writer was
 * killed, this removes it and gives true. A draft that any process is still writing stays. */
bool td_remove_abandoned_draft(const char *path);
