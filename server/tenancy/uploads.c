#include "server/tenancy/uploads.h"

#include <string.h>

static void destroy(td_upload *upload) {
    if (upload)
        td_free(upload->data);
    td_free(upload);
}

td_status td_upload_append(td_job *job, td_upload *upload, const void *piece, size_t piece_bytes) {
    if (piece_bytes > upload->size - upload->written)
        return TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                       "%zu bytes at offset %zu pass the upload's size of %zu", piece_bytes,
                       upload->written, upload->size);
    size_t needed = upload->written + piece_bytes;
    if (!upload->data || needed > upload->capacity) {
        char *grown = td_grow(job->account, upload->data, needed, upload->size, &upload->capacity,
                              &job->error);
        if (!grown)
            return TD_RESOURCE_EXHAUSTED;
        upload->data = grown;
    }
    if (piece)
        TD_TRY(td_parallel_copy(job, upload->data + upload->written, piece, piece_bytes));
    upload->written = needed;
    return TD_OK;
}

td_status td_uploads_begin(td_job *job, td_map *uploads, const char *name, size_t size,
                           const void *piece, size_t piece_bytes) {
    size_t name_size = strlen(name) + 1;
    td_upload *made = td_alloc(uploads->account, sizeof *made + name_size, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_upload){.size = size};
    memcpy(made->name, name, name_size);
    td_upload *replaced = td_map_get(uploads, name);
    td_status status = td_upload_append(job, made, piece, piece_bytes);
    if (status == TD_OK)
        status = td_map_put(uploads, made->name, made, &job->error);
    destroy(status == TD_OK ? replaced : made);
    return status;
}

td_status td_uploads_find(const td_map *uploads, const char *name, td_upload **upload,
                          td_error *error) {
    *upload = td_map_get(uploads, name);
    if (!*upload)
        return TD_FAIL(error, TD_NOT_FOUND, "there is no upload \"%.200s\"", name);
    return TD_OK;
}

void td_uploads_drop(td_map *uploads, const char *name) {
    destroy(td_map_remove(uploads, name));
    if (uploads->count == 0)
        td_map_clear(uploads); /* so that the session stops paying for the table */
}

void td_uploads_clear(td_map *uploads) {
    td_upload *upload = NULL;
    for (size_t at = 0; (upload = td_map_next(uploads, &at));)
        destroy(upload);
    td_map_clear(uploads);
}
