/* graph.export, and download.read and download.drop, which serve its files. A session has one
 * export at a time. */
#include "compute/export/export.h"
#include "protocol/base/file.h"
#include "server/methods/support/session_models.h"
#include "server/rpc/method.h"

#include <inttypes.h>
#include <string.h>

#define MOST_READ_BYTES ((int64_t)1 << 30)

static td_status export_model(td_request *request, const td_named_model *source,
                              const td_export_options *options, td_export **export) {
    td_graph_desc desc;
    td_model_options given;
    TD_TRY(td_named_model_describe(source, request->arena, &desc, &given, request->error));
    if (!source->trainer)
        desc.outputs = td_model_outputs(source->model);
    return td_export_create(&request->job, &desc, given.variables, given.variable_count, options,
                            export);
}

static td_status reply_with_files(td_request *request, const td_export *export) {
    td_writer *reply = &request->reply;
    td_nest files = td_write_map(td_key(reply, "files"));
    for (int file = 0; file < TD_EXPORT_FILES; file++)
        if (td_export_file_name(export, file))
            td_write_unsigned(td_key(reply, td_export_file_name(export, file)),
                              td_export_file_bytes(export, file));
    td_write_end(reply, files);
    td_write_integer(td_key(reply, "opset"), td_export_opset(export));
    return reply->status;
}

static td_status graph_export(td_request *request) {
    const td_object *arguments = request->arguments;
    td_export_options options = {.file_name = td_get_string(arguments, "file", "model.onnx"),
                                 .merges = td_get_boolean(arguments, "merge", true),
                                 .is_external = td_get_boolean(arguments, "external_data", false)};
    TD_TRY(td_file_name_check(options.file_name, request->error));
    td_named_model *source = NULL;
    TD_TRY(td_request_model(request, &source));
    td_export *export = NULL;
    TD_TRY(export_model(request, source, &options, &export));
    td_status status = reply_with_files(request, export);
    if (status != TD_OK) {
        td_export_destroy(export);
        return status;
    }
    td_export_destroy(request->session->export);
    request->session->export = export;
    return TD_OK;
}

/* -1 if the session's export has no file of that name. */
static int find_file(const td_request *request, const char *name) {
    const td_export *export = request->session->export;
    for (int file = 0; export && file < TD_EXPORT_FILES; file++)
        if (td_export_file_name(export, file) && !strcmp(td_export_file_name(export, file), name))
            return file;
    return -1;
}

static td_status download_read(td_request *request) {
    const char *name = td_get_string(request->arguments, "name", NULL);
    int file = find_file(request, name);
    if (file < 0)
        return TD_FAIL(request->error, TD_NOT_FOUND, "there is no download \"%.200s\"", name);
    td_export *export = request->session->export;
    int64_t file_bytes = (int64_t)td_export_file_bytes(export, file);
    int64_t offset = td_get_integer(request->arguments, "offset", 0);
    int64_t size = td_get_integer(request->arguments, "size", 0);
    if (offset < 0 || offset > file_bytes)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "offset is %" PRId64 ", and the file has %" PRId64 " bytes", offset,
                       file_bytes);
    if (size < 0)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "size cannot be %" PRId64, size);
    size = TD_MIN(size, file_bytes - offset);
    if (size > MOST_READ_BYTES)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "%" PRId64 " bytes are past the limit of 1 GiB for one read", size);

    td_tensor *data = NULL;
    TD_TRY(td_tensor_create(&request->job, TD_UINT8, &TD_SHAPE(size), &data));
    TD_TRY(td_request_hold_tensor(request, data));
    TD_TRY(td_export_read(&request->job, export, file, (size_t)offset, (size_t)size, data->data));
    td_write_bytes(td_key(&request->reply, "data"), data->data, (size_t)size);
    return TD_OK;
}

static td_status download_drop(td_request *request) {
    td_session *session = request->session;
    int dropped = find_file(request, td_get_string(request->arguments, "name", NULL));
    if (dropped < 0)
        return TD_OK;
    td_export_drop_file(session->export, dropped);
    for (int file = 0; file < TD_EXPORT_FILES; file++)
        if (td_export_file_name(session->export, file))
            return TD_OK;
    td_export_destroy(session->export);
    session->export = NULL;
    return TD_OK;
}

static const td_method methods[] = {
    {"graph.export", graph_export, TD_ON_POOL,
     .arguments = {{"graph", TD_FIELD_STRING, .required = true},
                   {"merge", TD_FIELD_BOOLEAN},
                   {"file", TD_FIELD_STRING},
                   {"external_data", TD_FIELD_BOOLEAN}}},
    {"download.read", download_read, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"offset", TD_FIELD_INTEGER, .required = true},
                   {"size", TD_FIELD_INTEGER, .required = true}}},
    {"download.drop", download_drop, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true}}},
};
TD_REGISTER_METHODS(methods);
