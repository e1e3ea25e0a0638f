/* upload.write and upload.drop. */
#include "server/models/name_rules.h"
#include "server/rpc/method.h"
#include "server/tenancy/uploads.h"

#include <inttypes.h>

static td_status write_first_piece(td_request *request, const char *name, td_chunk piece) {
    int64_t size = td_get_integer(request->arguments, "size", -1);
    TD_TRY(td_check_new_name(name, request->error));
    if (size < 0)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "the piece at offset 0 needs the size of the whole, of 0 or more");
    return td_uploads_begin(&request->job, &request->session->uploads, name, (size_t)size,
                            piece.data, piece.bytes);
}

static td_status upload_write(td_request *request) {
    const td_object *arguments = request->arguments, *data = td_object_get(arguments, "data");
    const char *name = td_get_string(arguments, "name", NULL);
    td_chunk piece = {data ? data->bytes : NULL, td_object_count(data)};
    int64_t offset = td_get_integer(arguments, "offset", 0);
    if (offset == 0)
        return write_first_piece(request, name, piece);
    td_upload *upload = NULL;
    TD_TRY(td_uploads_find(&request->session->uploads, name, &upload, request->error));
    int64_t size = td_get_integer(arguments, "size", (int64_t)upload->size);
    if (offset != (int64_t)upload->written || size != (int64_t)upload->size)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "the next piece is at offset %zu of %zu, not %" PRId64 " of %" PRId64,
                       upload->written, upload->size, offset, size);
    return td_upload_append(&request->job, upload, piece.data, piece.bytes);
}

static td_status upload_drop(td_request *request) {
    td_uploads_drop(&request->session->uploads, td_get_string(request->arguments, "name", NULL));
    return TD_OK;
}

static const td_method methods[] = {
    {"upload.write", upload_write, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"size", TD_FIELD_INTEGER},
                   {"offset", TD_FIELD_INTEGER},
                   {"data", TD_FIELD_BYTES}}},
    {"upload.drop", upload_drop, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true}}},
};
TD_REGISTER_METHODS(methods);
