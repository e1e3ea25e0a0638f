/* checkpoint.save, checkpoint.load, checkpoint.list and checkpoint.drop. How they work is in
 * server/models/checkpoint/files.h.
 *
 * A save and a drop reply after the change, which is safe because so short a reply fits into the
 * memory that the writer already has. */
#include "protocol/base/text.h"
#include "server/methods/support/scope_argument.h"
#include "server/models/catalog/catalog.h"
#include "server/models/checkpoint/restore.h"
#include "server/models/checkpoint/snapshot.h"
#include "server/rpc/method.h"

static td_checkpoint_file file_of(td_request *request) {
    return (td_checkpoint_file){.job = &request->job,
                                .arena = request->arena,
                                .data = &request->session->tenant->data_folder,
                                .name = td_get_string(request->arguments, "name", NULL)};
}

static void reply_durability(td_request *request, const td_checkpoint_file *file) {
    if (!file->is_durable)
        td_write_boolean(td_key(&request->reply, "durable"), false);
}

static bool is_reserved(const char *key) {
    return td_starts_with(key, TD_METADATA_PREFIX);
}

static td_status read_metadata(td_request *request, td_safetensors *contents) {
    const td_object *map = td_object_get(request->arguments, "metadata");
    size_t count = td_object_count(map);
    td_metadata *list = td_arena_alloc(request->arena, count, sizeof *list, request->error);
    if (!list)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        const td_object *value = td_object_value(map, i);
        TD_TRY(td_object_check(value, TD_FIELD_STRING, "a value of 'metadata'", request->error));
        list[i] = (td_metadata){td_object_key(map, i)->bytes, value->bytes};
        if (is_reserved(list[i].key))
            return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                           "the metadata '%s' has the reserved prefix '" TD_METADATA_PREFIX "'",
                           list[i].key);
    }
    contents->metadata = list;
    contents->metadata_count = count;
    return TD_OK;
}

static td_status checkpoint_save(td_request *request) {
    td_checkpoint_file file = file_of(request);
    td_named_scope from;
    TD_TRY(td_checkpoint_check_name(file.name, request->error));
    TD_TRY(td_request_scope(request, false, &from));
    TD_TRY(read_metadata(request, &file.contents));
    TD_TRY(td_catalog_tidy(&request->job, request->session->tenant->catalog));
    TD_TRY(td_checkpoint_save(&file, &from));
    td_write_unsigned(td_key(&request->reply, "bytes"), file.bytes.bytes);
    reply_durability(request, &file);
    return TD_OK;
}

/* Fills a map from each shard's name to its bytes. Those that the index does not name are checked
 * too, since a load frees all the uploads that it was given. */
static td_status read_shards(td_request *request, const td_object *shards, td_map *by_name) {
    td_chunk *files = td_arena_alloc(request->arena, shards->count, sizeof *files, request->error);
    if (!files)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < shards->count; i++) {
        TD_TRY(td_request_file(request, td_object_value(shards, i), "a shard", &files[i]));
        TD_TRY(td_map_put(by_name, td_object_key(shards, i)->bytes, &files[i], request->error));
    }
    return TD_OK;
}

/* Gets the file's contents from the client's `data` and `shards`, or without them from the disk. */
static td_status read_contents(td_request *request, const td_object *data, const td_object *shards,
                               td_checkpoint_file *file) {
    if (!data) {
        TD_TRY(td_checkpoint_check_name(file->name, request->error));
        return td_checkpoint_read(file);
    }
    TD_TRY(td_request_file(request, data, "'data'", &file->bytes));
    if (!shards)
        return td_checkpoint_parse(file, NULL);
    td_map by_name = {.account = request->job.account};
    td_status status = read_shards(request, shards, &by_name);
    if (status == TD_OK)
        status = td_checkpoint_parse(file, &by_name);
    td_map_clear(&by_name);
    return status;
}

static td_status reply_restored(td_writer *reply, const td_restore *restore) {
    td_write_integer(td_key(reply, "step"), restore->step);
    td_nest map = td_write_map(td_key(reply, "metadata"));
    for (size_t i = 0; i < restore->contents.metadata_count; i++) {
        const td_metadata *entry = &restore->contents.metadata[i];
        td_object value = {TD_OBJECT_STRING, (uint32_t)entry->value_bytes, .bytes = entry->value};
        if (!is_reserved(entry->key))
            td_write_object(td_key(reply, entry->key), &value);
    }
    td_write_end(reply, map);
    td_write_strings(td_key(reply, "missing"), restore->missing.names, restore->missing.count);
    td_write_strings(td_key(reply, "unexpected"), restore->unexpected.names,
                     restore->unexpected.count);
    return reply->status;
}

static td_status restore_and_reply(td_request *request, td_named_scope into,
                                   const td_safetensors *contents) {
    td_restore restore = {.job = &request->job,
                          .arena = request->arena,
                          .into = into,
                          .contents = *contents,
                          .is_strict = td_get_boolean(request->arguments, "strict", true)};
    td_status status = td_restore_prepare(&restore);
    if (status == TD_OK)
        status = reply_restored(&request->reply, &restore);
    return td_restore_finish(&restore, status);
}

static td_status checkpoint_load(td_request *request) {
    const td_object *data = td_object_get(request->arguments, "data");
    const td_object *shards = td_object_get(request->arguments, "shards");
    td_checkpoint_file file = file_of(request);
    if ((data != NULL) == (file.name != NULL))
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "give one of 'name' and 'data'");
    if (shards && !data)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "'shards' needs their index as 'data'");
    td_named_scope into;
    TD_TRY(td_request_scope(request, true, &into));

    td_status status = read_contents(request, data, shards, &file);
    if (status == TD_OK)
        status = restore_and_reply(request, into, &file.contents);
    td_free(file.block);
    TD_TRY(status);

    td_request_consume_file(request, data);
    for (size_t i = 0; i < td_object_count(shards); i++)
        td_request_consume_file(request, td_object_value(shards, i));
    return TD_OK;
}

static td_status checkpoint_list(td_request *request) {
    td_strings names;
    TD_TRY(td_checkpoint_list(&request->job, &request->session->tenant->data_folder, request->arena,
                              &names));
    td_write_strings(td_key(&request->reply, "checkpoints"), names.items, names.count);
    return TD_OK;
}

static td_status checkpoint_drop(td_request *request) {
    td_checkpoint_file file = file_of(request);
    TD_TRY(td_checkpoint_check_name(file.name, request->error));
    TD_TRY(td_checkpoint_remove(&file));
    reply_durability(request, &file);
    return TD_OK;
}

static const td_method methods[] = {
    {"checkpoint.save", checkpoint_save, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"scope", TD_FIELD_STRING},
                   {"metadata", TD_FIELD_MAP}}},
    {"checkpoint.load", checkpoint_load, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING},
                   {"data", TD_FIELD_ANY},
                   {"shards", TD_FIELD_MAP},
                   {"scope", TD_FIELD_STRING},
                   {"strict", TD_FIELD_BOOLEAN}}},
    {"checkpoint.list", checkpoint_list, TD_ON_POOL},
    {"checkpoint.drop", checkpoint_drop, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true}}},
};
TD_REGISTER_METHODS(methods);
