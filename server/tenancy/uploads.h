/* Files that a client sends in pieces, since one message holds 4 GiB at most and cannot be
 * cancelled halfway. A session's map of them, by name, owns them, and its account pays. They are
 * part of the session's contents, so only the request that holds the session may use them. */
#pragma once

#include "compute/runtime/job.h"
#include "protocol/base/map.h"

typedef struct {
    char *data;
    size_t size, written;
    size_t capacity; /* grows with the pieces, so that announcing a size takes no memory */
    char name[];
} td_upload;

/* Starts a file of `size` bytes with its first piece, in place of any of that name. */
TD_MUST_USE td_status td_uploads_begin(td_job *job, td_map *uploads, const char *name, size_t size,
                                       const void *piece, size_t piece_bytes);

TD_MUST_USE td_status td_upload_append(td_job *job, td_upload *upload, const void *piece,
                                       size_t piece_bytes);

TD_MUST_USE td_status td_uploads_find(const td_map *uploads, const char *name, td_upload **upload,
                                      td_error *error);

/* It need not exist. */
void td_uploads_drop(td_map *uploads, const char *name);

void td_uploads_clear(td_map *uploads);
