#include "server/models/catalog/model_file.h"

#include "protocol/base/text.h"
#include "protocol/msgpack/decode.h"
#include "protocol/msgpack/encode.h"
#include "protocol/onnx/onnx.h"
#include "protocol/safetensors/safetensors.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define FORMAT 2
#define FORMAT_1_OPSET 29
#define DESCRIPTION "model"
#define VARIABLE_PREFIX "variable."

_Static_assert(TD_ONNX_NEWEST_OPSET == FORMAT_1_OPSET,
               "read_description must upgrade the stored graphs of earlier opsets");

td_status td_published_model_build(td_job *job, td_batch_counts *counts, const char *name,
                                   const td_graph_desc *desc, const td_model_options *options,
                                   td_batching batching, td_named_model **named) {
    td_model_options checked_before = *options;
    checked_before.trusted = checked_before.for_any_device = true;
    td_named_model *made = NULL;
    TD_TRY(td_named_model_build(job, name, desc, &checked_before, &made));
    td_status status = TD_OK;
    if (batching.size > 0)
        status = td_batcher_create(job, counts, made->model, batching, &made->batcher);
    if (status == TD_OK)
        *named = made;
    else
        td_named_model_release(made);
    return status;
}

/* One version on its way to or from its file. */
typedef struct {
    td_model_folder *folder;
    int64_t version;
    td_error *error;
    td_message *message; /* whose arena holds the rest */
    td_safetensors contents;
    td_chunk description; /* for an outline, in place of `contents` */
    td_graph_desc desc;
    void *block;
} transfer;

/* It comes before the fields are checked, since a later format may have others. */
static td_status check_is_readable(const td_object *root, td_error *error) {
    const td_object *format = td_object_get(root, "format");
    const td_object *opset = td_object_get(root, "opset");
    if (!format || format->type != TD_OBJECT_INTEGER)
        return TD_FAIL(error, TD_DATA_LOSS, "its file does not say its format");
    if (format->integer < 1 || format->integer > FORMAT)
        return TD_FAIL(error, TD_UNSUPPORTED,
                       "its file has format %" PRId64 ", and this server reads formats 1 to %d",
                       format->integer, FORMAT);
    if (format->integer == 1)
        return TD_OK;
    if (!opset || opset->type != TD_OBJECT_INTEGER)
        return TD_FAIL(error, TD_DATA_LOSS, "its file does not say its opset");
    if (opset->integer != TD_ONNX_NEWEST_OPSET)
        return TD_FAIL(error, TD_UNSUPPORTED,
                       "its ops are those of ONNX opset %" PRId64 ", and this server's are of %d",
                       opset->integer, TD_ONNX_NEWEST_OPSET);
    return TD_OK;
}

static td_status read_description(transfer *file, td_chunk bytes, td_batching *batching) {
    static const td_field fields[] = {{"format", TD_FIELD_INTEGER, .required = true},
                                      {"opset", TD_FIELD_INTEGER},
                                      {"graph", TD_FIELD_MAP, .required = true},
                                      {"optimize", TD_FIELD_BOOLEAN},
                                      {"batch", TD_FIELD_MAP},
                                      {0}};
    const td_object *root = &file->message->root;
    TD_TRY(td_message_parse(file->message, bytes.data, bytes.bytes, file->error));
    TD_TRY(check_is_readable(root, file->error));
    TD_TRY(td_object_check_fields(root, fields, "its description", file->error));
    TD_TRY(td_read_batching(td_object_get(root, "batch"), batching, file->error));
    return td_decode_graph(td_object_get(root, "graph"), &file->message->arena, &file->desc,
                           file->error);
}

/* Saving. */

static td_status write_description(transfer *file, const td_named_model *named, td_literal *bytes) {
    td_writer writer = {.arena = &file->message->arena, .error = file->error};
    td_nest map = td_write_map(&writer);
    td_write_integer(td_key(&writer, "format"), FORMAT);
    td_write_integer(td_key(&writer, "opset"), TD_ONNX_NEWEST_OPSET);
    td_encode_graph(td_key(&writer, "graph"), &file->desc);
    td_write_boolean(td_key(&writer, "optimize"), td_model_is_optimized(named->model));
    if (named->batcher)
        td_write_batching(td_key(&writer, "batch"), td_batcher_settings(named->batcher));
    td_write_end(&writer, map);
    TD_TRY(writer.status);
    void *data = td_arena_alloc(writer.arena, writer.total, 1, file->error);
    if (!data)
        return TD_RESOURCE_EXHAUSTED;
    td_writer_copy(&writer, data);
    *bytes = (td_literal){TD_DENSE, TD_UINT8, TD_SHAPE((int64_t)writer.total), data, writer.total};

    /* What could not be read back, such as a graph past a message's limits, is refused now. */
    td_batching ignored;
    return read_description(file, (td_chunk){data, writer.total}, &ignored);
}

/* `held` has room for each variable. Those that safetensors cannot hold stay in the graph. */
static td_status gather_contents(td_job *job, transfer *file, const td_named_model *named,
                                 td_tensor **held) {
    const td_loaded_graph *graph = td_model_graph(named->model);
    td_arena *arena = &file->message->arena;
    size_t room = graph->variable_count + 1, dense_count = 1, other_count = 0;
    td_variable_desc *dense = td_arena_alloc(arena, 2 * room, sizeof *dense, file->error);
    if (!dense)
        return TD_RESOURCE_EXHAUSTED;
    td_variable_desc *others = dense + room;
    for (size_t i = 0; i < graph->variable_count; i++) {
        const char *name = graph->variables[i]->name;
        td_tensor *value = td_scope_find_local(td_model_variables(named->model), name)->value;
        td_variable_desc *to =
            value->kind == TD_DENSE ? &dense[dense_count++] : &others[other_count++];
        TD_TRY(td_tensor_to_literal(job, value, arena, &to->value, &held[i]));
        to->name = td_arena_printf(arena, file->error, "%s%s",
                                   value->kind == TD_DENSE ? VARIABLE_PREFIX : "", name);
        if (!to->name)
            return TD_RESOURCE_EXHAUSTED;
    }
    file->desc = *graph->desc;
    file->desc.outputs = td_model_outputs(named->model); /* with the types that were inferred */
    file->desc.variables = others;
    file->desc.variable_count = other_count;
    file->contents = (td_safetensors){dense, dense_count};
    dense[0].name = DESCRIPTION;
    return write_description(file, named, &dense[0].value);
}

static td_status write_file(void *context) {
    transfer *file = context;
    td_arena *arena = &file->message->arena;
    td_chunk *chunks = NULL;
    size_t count = 0;
    TD_TRY(td_safetensors_seal(&file->contents, arena, file->error));
    TD_TRY(td_safetensors_encode(&file->contents, arena, &chunks, &count, file->error));
    return td_model_folder_add(file->folder, chunks, count);
}

td_status td_model_file_save(td_job *job, td_model_folder *folder, const td_named_model *named) {
    td_message message = {.arena = {.account = job->account}};
    transfer file = {folder, .error = &job->error, .message = &message};
    size_t count = td_model_graph(named->model)->variable_count;
    td_tensor **held = td_arena_alloc(&message.arena, count, sizeof(td_tensor *), file.error);
    if (!held)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = gather_contents(job, &file, named, held);
    if (status == TD_OK)
        status = td_job_poll(job);
    if (status == TD_OK)
        status = td_data_folder_block_as_writer(job, folder->data, write_file, &file);
    td_tensors_release(held, count);
    td_message_clear(&message);
    return status;
}

/* Loading. */

static td_status read_file(void *context) {
    transfer *file = context;
    td_arena *arena = &file->message->arena;
    int folder = -1;
    size_t bytes = 0;
    td_version_file name;
    TD_TRY(td_model_folder_locate(file->folder, file->version, &folder, &name));
    td_status status =
        td_file_read(folder, name.text, arena->account, &file->block, &bytes, file->error);
    close(folder);
    TD_TRY(status);
    TD_TRY(td_safetensors_parse(file->block, bytes, arena, &file->contents, file->error));
    return td_safetensors_verify(&file->contents, file->error);
}

static td_status add_variables(transfer *file) {
    const td_safetensors *contents = &file->contents;
    td_graph_desc *desc = &file->desc;
    td_variable_desc *all =
        td_arena_alloc(&file->message->arena, desc->variable_count + contents->tensor_count,
                       sizeof *all, file->error);
    if (!all)
        return TD_RESOURCE_EXHAUSTED;
    memcpy(all, desc->variables, desc->variable_count * sizeof *all);
    desc->variables = all;
    for (size_t i = 0; i < contents->tensor_count; i++) {
        const td_variable_desc *tensor = &contents->tensors[i];
        if (td_starts_with(tensor->name, VARIABLE_PREFIX))
            all[desc->variable_count++] =
                (td_variable_desc){tensor->name + strlen(VARIABLE_PREFIX), tensor->value};
    }
    return TD_OK;
}

static td_status build_from_contents(td_job *job, transfer *file, td_batch_counts *counts,
                                     td_named_model **named) {
    const td_variable_desc *found = file->contents.tensors;
    const td_variable_desc *end = found + file->contents.tensor_count;
    while (found < end && strcmp(found->name, DESCRIPTION) != 0)
        found++;
    if (found == end)
        return TD_FAIL(file->error, TD_DATA_LOSS, "its file describes no model");
    td_batching batching;
    TD_TRY(read_description(file, (td_chunk){found->value.data, found->value.bytes}, &batching));
    TD_TRY(add_variables(file));
    td_model_options options = {.optimize = td_get_boolean(&file->message->root, "optimize", true)};
    TD_TRY(td_published_model_build(job, counts, file->folder->name, &file->desc, &options,
                                    batching, named));
    (*named)->version = file->version;
    return TD_OK;
}

/* The file was sound when it was written, so whatever is wrong with it now is damage. */
static td_status blame_file(const transfer *file, td_status status) {
    if (status != TD_OK)
        td_error_prepend(file->error, "loading %s@%" PRId64 ": ", file->folder->name,
                         file->version);
    bool is_damaged =
        status == TD_INVALID_ARGUMENT || status == TD_INVALID_TYPE || status == TD_NOT_FOUND;
    return is_damaged ? TD_DATA_LOSS : status;
}

td_status td_model_file_load(td_job *job, td_model_folder *folder, int64_t version,
                             td_batch_counts *counts, td_named_model **named) {
    td_message message = {.arena = {.account = job->account}};
    transfer file = {folder, version, &job->error, &message};
    td_status status = td_job_block(job, read_file, &file);
    if (status == TD_OK)
        status = build_from_contents(job, &file, counts, named);
    td_message_clear(&message);
    td_free(file.block);
    return blame_file(&file, status);
}

static td_status read_outline(void *context) {
    transfer *file = context;
    int folder = -1;
    td_version_file name;
    TD_TRY(td_model_folder_locate(file->folder, file->version, &folder, &name));
    td_status status = td_safetensors_read_one(
        folder, name.text, DESCRIPTION, &file->message->arena, &file->description, file->error);
    close(folder);
    return status;
}

td_status td_model_file_outline(td_job *job, td_model_folder *folder, int64_t version,
                                td_named_model_outline *outline) {
    *outline = (td_named_model_outline){version, .message = {.arena = {.account = job->account}}};
    transfer file = {folder, version, &job->error, &outline->message};
    td_status status = td_job_block(job, read_outline, &file);
    if (status == TD_OK)
        status = read_description(&file, file.description, &outline->batching);
    outline->desc = file.desc;
    return blame_file(&file, status);
}
