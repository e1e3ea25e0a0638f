/* upload.write and upload.drop. */
#include "server/tenancy/upload.h"

#include "server/models/names.h"
#include "server/rpc/method.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    char *data;
    size_t size, written;
    size_t room; /* which grows with the pieces, so that a size alone holds no memory */
    char name[];
} upload;

static void destroy(upload *of) {
    if (of)
        td_free(of->data);
    td_free(of);
}

static void drop(td_session *session, const char *name) {
    destroy(td_map_remove(&session->uploads, name));
    if (session->uploads.count == 0)
        td_map_clear(&session->uploads);
}

void td_uploads_clear(td_session *session) {
    upload *each = NULL;
    for (size_t at = 0; (each = td_map_next(&session->uploads, &at));)
        destroy(each);
    td_map_clear(&session->uploads);
}

static td_status find(td_request *request, const char *name, upload **found) {
    if (!(*found = td_map_get(&request->session->uploads, name)))
        return TD_FAIL(request->error, TD_NOT_FOUND, "there is no upload \"%.200s\"", name);
    return TD_OK;
}

td_status td_request_file(td_request *request, const td_object *object, const char *what,
                          td_chunk *file) {
    static const td_field fields[] = {{"upload", TD_FIELD_STRING, .required = true}, {0}};
    if (object->type != TD_OBJECT_MAP) {
        TD_TRY(td_object_check(object, TD_FIELD_BYTES, what, request->error));
        *file = (td_chunk){object->bytes, object->count};
        return TD_OK;
    }
    upload *found = NULL;
    TD_TRY(td_object_check_fields(object, fields, what, request->error));
    TD_TRY(find(request, td_get_string(object, "upload", NULL), &found));
    if (found->written < found->size)
        return TD_FAIL(request->error, TD_FAILED_PRECONDITION,
                       "the upload \"%.200s\" has %zu of its %zu bytes", found->name,
                       found->written, found->size);
    *file = (td_chunk){found->data, found->size};
    return TD_OK;
}

void td_request_consume_file(td_request *request, const td_object *object) {
    const char *name = td_get_string(object, "upload", NULL);
    if (name)
        drop(request->session, name);
}

static td_status append(td_request *request, upload *to, const td_object *data) {
    if (td_object_count(data) > to->size - to->written)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "%zu bytes at offset %zu pass the upload's size of %zu",
                       td_object_count(data), to->written, to->size);
    size_t needed = to->written + td_object_count(data);
    if (!to->data || needed > to->room) {
        char *grown = td_grow(request->session->account, to->data, needed, to->size, &to->room,
                              request->error);
        if (!grown)
            return TD_RESOURCE_EXHAUSTED;
        to->data = grown;
    }
    if (data)
        TD_TRY(td_parallel_copy(&request->job, to->data + to->written, data->bytes, data->count));
    to->written = needed;
    return TD_OK;
}

static td_status begin(td_request *request, const char *name, int64_t size, const td_object *data) {
    td_map *uploads = &request->session->uploads;
    TD_TRY(td_check_new_name(name, request->error));
    if (size < 0)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "the piece at offset 0 needs the size of the whole, of 0 or more");
    size_t name_size = strlen(name) + 1;
    upload *made = td_alloc(uploads->account, sizeof *made + name_size, request->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (upload){.size = (size_t)size};
    memcpy(made->name, name, name_size);
    upload *replaced = td_map_get(uploads, name);
    td_status status = append(request, made, data);
    if (status == TD_OK)
        status = td_map_put(uploads, made->name, made, request->error);
    destroy(status == TD_OK ? replaced : made);
    return status;
}

static td_status upload_write(td_request *request) {
    const td_object *arguments = request->arguments, *data = td_object_get(arguments, "data");
    const char *name = td_get_string(arguments, "name", NULL);
    int64_t offset = td_get_integer(arguments, "offset", 0);
    if (offset == 0)
        return begin(request, name, td_get_integer(arguments, "size", -1), data);
    upload *found = NULL;
    TD_TRY(find(request, name, &found));
    int64_t size = td_get_integer(arguments, "size", (int64_t)found->size);
    if (offset != (int64_t)found->written || size != (int64_t)found->size)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "the next piece is at offset %zu of %zu, not %" PRId64 " of %" PRId64,
                       found->written, found->size, offset, size);
    return append(request, found, data);
}

static td_status upload_drop(td_request *request) {
    drop(request->session, td_get_string(request->arguments, "name", NULL));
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
