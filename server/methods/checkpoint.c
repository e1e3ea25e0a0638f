/* checkpoint.*: the variables of a scope, as safetensors files in the tenant's folder. */
#include "compute/autograd/leaf.h"
#include "compute/train/optimizer_state.h"
#include "protocol/base/text.h"
#include "protocol/safetensors/shards.h"
#include "server/methods/support/named_scope.h"
#include "server/models/checkpoint/aliases.h"
#include "server/models/checkpoint/float_conversion.h"
#include "server/models/checkpoint/repair.h"
#include "server/models/group/equalize.h"
#include "server/models/names.h"
#include "server/rpc/method.h"

#include <string.h>
#include <unistd.h>

#define FOLDER "checkpoints"
#define SUFFIX ".safetensors"
#define MOST_NAME_BYTES (TD_MAX_FILE_NAME - (sizeof SUFFIX - 1))

/* What a request shares with the thread that waits for the disk on its behalf. */
typedef struct {
    td_request *request;
    const char *name, *file; /* NULL for a file that the client sent */
    int folder;
    td_status (*work)(void *transfer);
    bool creates;

    void *block; /* what was read from the disk */
    td_chunk bytes;
    td_safetensors contents;
} transfer;

static td_status name_file(transfer *t) {
    td_error *error = t->request->error;
    t->name = td_get_string(t->request->arguments, "name", "");
    if (strlen(t->name) > MOST_NAME_BYTES)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a checkpoint's name has at most %zu bytes",
                       MOST_NAME_BYTES);
    TD_TRY(td_file_name_check(t->name, error));
    t->file = td_arena_printf(t->request->arena, error, "%s" SUFFIX, t->name);
    return t->file ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static td_status work_in_folder(void *context) {
    transfer *t = context;
    td_error *error = t->request->error;
    td_status status = td_data_folder_open(&t->request->session->tenant->data_folder, FOLDER, NULL,
                                           t->creates, &t->folder, error);
    if (status == TD_OK) {
        status = t->work(t);
        close(t->folder);
    }
    if (status == TD_NOT_FOUND && t->name && !t->creates)
        td_error_set(error, "there is no checkpoint '%s'", t->name);
    return status;
}

static td_status on_disk(transfer *t, td_status (*work)(void *)) {
    t->work = work;
    if (t->creates)
        return td_data_folder_block_as_writer(
            &t->request->job, &t->request->session->tenant->data_folder, work_in_folder, t);
    return td_job_block(&t->request->job, work_in_folder, t);
}

/* Gradients are not state, and a resumed trainer keeps the learning rate that it was made with. A
 * place in the data is saved once a step has set it. */
static bool is_saved(const td_variable *variable) {
    if (strcmp(variable->name, TD_PLACE_VARIABLE) == 0)
        return td_tensor_int(variable->value, TD_PLACE_ROW_COUNT) != 0;
    return !td_variable_is_total(variable) && strcmp(variable->name, TD_RATE_VARIABLE) != 0;
}

static td_status list_saved(td_request *request, const td_scope *scope, td_variable ***variables,
                            size_t *count) {
    size_t all = 0;
    TD_TRY(td_scope_list(scope, request->arena, variables, &all, request->error));
    *count = 0;
    for (size_t i = 0; i < all; i++) {
        td_variable *variable = (*variables)[i];
        if (is_saved(variable))
            (*variables)[(*count)++] = variable;
    }
    return TD_OK;
}

static bool is_ours(const char *key) {
    return td_starts_with(key, TD_METADATA_PREFIX);
}

static td_status gather_metadata(td_request *request, td_safetensors *contents) {
    const td_object *map = td_object_get(request->arguments, "metadata");
    size_t count = td_object_count(map);
    td_metadata *list = td_arena_alloc(request->arena, count, sizeof *list, request->error);
    if (!list)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        const td_object *value = td_object_value(map, i);
        TD_TRY(td_object_check(value, TD_FIELD_STRING, "a value of 'metadata'", request->error));
        list[i] = (td_metadata){td_object_key(map, i)->bytes, value->bytes};
        if (is_ours(list[i].key))
            return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                           "the metadata '%s' has the reserved prefix '" TD_METADATA_PREFIX "'",
                           list[i].key);
    }
    contents->metadata = list;
    contents->metadata_count = count;
    return TD_OK;
}

static td_status gather_tensors(td_request *request, const td_scope *scope,
                                td_safetensors *contents) {
    td_variable **variables = NULL;
    size_t count = 0;
    TD_TRY(list_saved(request, scope, &variables, &count));
    td_variable_desc *list = td_arena_alloc(request->arena, count, sizeof *list, request->error);
    if (!list)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        td_tensor *held = NULL;
        list[i].name = variables[i]->name;
        TD_TRY(td_tensor_to_literal(&request->job, variables[i]->value, request->arena,
                                    &list[i].value, &held));
        TD_TRY(td_request_hold_tensor(request, held));
    }
    contents->tensors = list;
    contents->tensor_count = count;
    return TD_OK;
}

/* The change has taken effect, so the request succeeds even if the file system will not promise to
 * keep it. So short a reply fits into what the writer already has. */
static void flush(const transfer *t) {
    if (!td_data_folder_flush(&t->request->session->tenant->data_folder, t->folder, NULL))
        td_write_boolean(td_key(&t->request->reply, "durable"), false);
}

static td_status write_file(void *context) {
    transfer *t = context;
    td_request *request = t->request;
    td_chunk *chunks = NULL;
    size_t count = 0, bytes = 0;
    TD_TRY(td_safetensors_seal(&t->contents, request->arena, request->error));
    TD_TRY(td_safetensors_encode(&t->contents, request->arena, &chunks, &count, request->error));
    for (size_t i = 0; i < count; i++)
        bytes += chunks[i].bytes;
    td_write_unsigned(td_key(&request->reply, "bytes"), bytes);
    TD_TRY(request->reply.status);
    TD_TRY(td_data_folder_write(&request->session->tenant->data_folder, t->folder, t->file, chunks,
                                count, request->error));
    flush(t);
    return TD_OK;
}

static td_status save(td_request *request) {
    transfer t = {request, .creates = true};
    td_named_scope from;
    TD_TRY(name_file(&t));
    TD_TRY(td_request_scope(request, false, &from));
    TD_TRY(gather_metadata(request, &t.contents));
    TD_TRY(gather_tensors(request, from.scope, &t.contents));
    return on_disk(&t, write_file);
}

/* Fills a map from each shard's name to its bytes. Those that the index does not name are checked
 * too, since a load frees all the uploads that it was given. */
static td_status read_shards(td_request *request, const td_object *shards, td_map *given) {
    td_chunk *files = td_arena_alloc(request->arena, shards->count, sizeof *files, request->error);
    if (!files)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < shards->count; i++) {
        TD_TRY(td_request_file(request, td_object_value(shards, i), "a shard", &files[i]));
        TD_TRY(td_map_put(given, td_object_key(shards, i)->bytes, &files[i], request->error));
    }
    return TD_OK;
}

static td_status parse_shards(transfer *t, const td_object *shards) {
    td_request *request = t->request;
    td_shard_index index;
    TD_TRY(td_shard_index_parse(t->bytes, request->arena, &index, request->error));
    td_chunk *files =
        td_arena_alloc(request->arena, index.shards.count, sizeof *files, request->error);
    if (!files)
        return TD_RESOURCE_EXHAUSTED;
    td_map given = {.account = request->job.account};
    td_status status = read_shards(request, shards, &given);
    for (size_t i = 0; i < index.shards.count && status == TD_OK; i++) {
        const td_chunk *file = td_map_get(&given, index.shards.items[i]);
        if (file)
            files[i] = *file;
        else
            status = TD_FAIL(request->error, TD_NOT_FOUND,
                             "the index names the shard '%.200s', which 'shards' lacks",
                             index.shards.items[i]);
    }
    td_map_clear(&given);
    TD_TRY(status);
    return td_shards_join(&index, files, request->arena, &t->contents, request->error);
}

static td_status parse_whole(transfer *t) {
    td_error *error = t->request->error;
    if (td_is_shard_index(t->bytes))
        return TD_FAIL(error, TD_UNSUPPORTED,
                       "the file is JSON, as the index of a sharded model is, and holds no tensors "
                       "itself; give the files that it names as 'shards'");
    TD_TRY(td_safetensors_parse(t->bytes.data, t->bytes.bytes, t->request->arena, &t->contents,
                                error));
    return td_safetensors_verify(&t->contents, error);
}

static td_status parse_file(void *context) {
    transfer *t = context;
    td_error *error = t->request->error;
    const td_object *shards = td_object_get(t->request->arguments, "shards");
    td_status status = shards ? parse_shards(t, shards) : parse_whole(t);
    if (status == TD_DATA_LOSS)
        td_error_prepend(error, "the checkpoint is damaged: ");
    return status;
}

static td_status read_file(void *context) {
    transfer *t = context;
    TD_TRY(td_file_read(t->folder, t->file, t->request->job.account, &t->block, &t->bytes.bytes,
                        t->request->error));
    t->bytes.data = t->block;
    return parse_file(t);
}

typedef struct {
    const char **names;
    size_t count;
} name_list;

/* A load, between matching the file against the scope and writing the first variable. */
typedef struct {
    td_request *request;
    const td_safetensors *contents;
    td_named_model *named;
    td_scope *scope;
    td_tensor **values; /* by tensor of the file; NULL for one that is left out */
    td_variable **targets;
    size_t count; /* of both lists, in which the master copies that the file lacks come last */
    name_list missing, unexpected;
    td_variable *stale_place; /* to be cleared: the file has a trainer's state without a place */
} loading;

static bool is_training_state(const char *name) {
    return strchr(name, '@') != NULL;
}

static td_status check_fits(const td_variable_desc *tensor, const td_tensor *current,
                            td_error *error) {
    const td_literal *value = &tensor->value;
    bool are_floats =
        td_dtype_in(value->dtype, TD_FLOATS) && td_dtype_in(current->dtype, TD_FLOATS);
    if ((value->dtype != current->dtype && !are_floats) || current->kind != TD_DENSE)
        return TD_FAIL(error, TD_INVALID_TYPE, "'%s' is %s in the checkpoint, and %s %s here",
                       tensor->name, td_dtype_name(value->dtype), td_kind_name(current->kind),
                       td_dtype_name(current->dtype));
    if (!td_shape_equal(&value->shape, &current->shape))
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "'%s' has shape %s in the checkpoint, and %s here", tensor->name,
                       td_shape_text(&value->shape).text, td_shape_text(&current->shape).text);
    return TD_OK;
}

/* In the format and placement of the value that it replaces, if that is given. */
static td_status read_tensor(td_job *job, const td_literal *literal, const td_tensor *replaced,
                             td_tensor **tensor) {
    td_tensor *plain = NULL;
    TD_TRY(td_tensor_from_literal(job, literal, &plain));
    td_status status =
        replaced
            ? td_tensor_convert(job, plain, replaced->format, replaced->placement, tensor)
            : td_tensor_convert(job, plain, TD_PLAIN, td_resting_placement(job, plain), tensor);
    td_tensor_release(plain);
    return status;
}

/* In the dtype of the value that it replaces too. */
static td_status read_converted(td_job *job, const td_variable_desc *stored,
                                const td_tensor *replaced, td_tensor **tensor) {
    td_literal value = stored->value;
    void *block = NULL;
    td_status status = TD_OK;
    if (value.dtype != replaced->dtype)
        status = td_convert_floats(job, stored, replaced->dtype, &value, &block);
    if (status == TD_OK)
        status = read_tensor(job, &value, replaced, tensor);
    td_free(block);
    return status;
}

/* A session takes any name. A graph takes those that it has, and only a trainer takes state. */
static td_status prepare_tensor(loading *l, size_t index) {
    td_job *job = &l->request->job;
    const td_variable_desc *tensor = &l->contents->tensors[index];
    if (is_training_state(tensor->name) && !(l->named && l->named->trainer))
        return TD_OK;
    if (!l->named) {
        TD_TRY(td_check_new_name(tensor->name, &job->error));
        TD_TRY(td_scope_declare(l->scope, tensor->name, &l->targets[index], &job->error));
        return read_tensor(job, &tensor->value, NULL, &l->values[index]);
    }
    td_variable *target = td_scope_find_local(l->scope, tensor->name);
    if (!target || strcmp(tensor->name, TD_RATE_VARIABLE) == 0) {
        l->unexpected.names[l->unexpected.count++] = tensor->name;
        return TD_OK;
    }
    l->targets[index] = target;
    TD_TRY(check_fits(tensor, target->value, &job->error));
    return read_converted(job, tensor, target->value, &l->values[index]);
}

/* `prepared` leads from the name of each variable that is loaded to its entry in `values`. */
static td_status prepare_master(loading *l, size_t index, const td_map *prepared) {
    td_request *request = l->request;
    td_variable *master = NULL;
    TD_TRY(td_trainer_find_master(l->named->trainer, l->targets[index]->name, request->arena,
                                  &master, request->error));
    if (!master)
        return TD_OK;
    td_tensor **value = td_map_get(prepared, master->name);
    if (!value) {
        l->targets[l->count] = master;
        value = &l->values[l->count++];
    }
    td_tensor *saved = *value;
    *value = NULL;
    td_status status = td_master_copy(&request->job, l->values[index], saved, value);
    td_tensor_release(saved);
    return status;
}

/* A half parameter's master copy follows the weights, whether the file has one or not. */
static td_status prepare_masters(loading *l, td_map *prepared) {
    size_t count = l->contents->tensor_count;
    for (size_t i = 0; i < count; i++)
        if (l->targets[i])
            TD_TRY(td_map_put(prepared, l->targets[i]->name, &l->values[i], l->request->error));
    for (size_t i = 0; i < count; i++)
        if (l->targets[i] && td_dtype_in(l->values[i]->dtype, TD_HALVES))
            TD_TRY(prepare_master(l, i, prepared));
    return TD_OK;
}

/* A file of weights alone is complete, also for a trainer. */
static td_status find_missing(loading *l, td_map *in_file) {
    td_request *request = l->request;
    bool has_state = false;
    for (size_t i = 0; i < l->contents->tensor_count; i++) {
        const char *name = l->contents->tensors[i].name;
        has_state |= is_training_state(name);
        TD_TRY(td_map_put(in_file, name, l, request->error));
    }
    td_variable **variables = NULL;
    size_t count = 0;
    TD_TRY(list_saved(request, l->scope, &variables, &count));
    if (!(l->missing.names = td_arena_alloc(request->arena, count, sizeof(char *), request->error)))
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        const char *name = variables[i]->name;
        if (td_map_get(in_file, name) || td_is_master_name(name) ||
            (!has_state && is_training_state(name)))
            continue;
        if (strcmp(name, TD_PLACE_VARIABLE) == 0)
            l->stale_place = variables[i];
        else
            l->missing.names[l->missing.count++] = name;
    }
    return TD_OK;
}

static void describe_names(const name_list *list, const char *what, td_error *error) {
    enum { MOST_SHOWN = 5 };
    for (size_t i = 0; i < TD_MIN(list->count, MOST_SHOWN); i++)
        td_error_append(error, "%s'%s'", i == 0 ? what : ", ", list->names[i]);
    if (list->count > MOST_SHOWN)
        td_error_append(error, " and %zu more", list->count - MOST_SHOWN);
}

static td_status check_complete(loading *l) {
    td_request *request = l->request;
    td_map in_file = {.account = request->job.account};
    td_status status = TD_OK;
    if (l->named)
        status = td_checkpoint_list_optional(l->named->model, &in_file, request->error);
    if (l->named && status == TD_OK)
        status = find_missing(l, &in_file);
    td_map_clear(&in_file);
    TD_TRY(status);
    if (l->missing.count + l->unexpected.count == 0 ||
        !td_get_boolean(request->arguments, "strict", true))
        return TD_OK;
    td_error_set(request->error, "the checkpoint does not match '%s'", l->named->name);
    describe_names(&l->missing, "; it lacks ", request->error);
    describe_names(&l->unexpected, "; the graph has no ", request->error);
    if (l->unexpected.count > 0 &&
        td_checkpoint_is_tied_head(l->named->model, l->unexpected.names[0]))
        td_error_append(request->error, "; that is a head which the graph ties to its table, "
                                        "unless the ONNX file is loaded with repair: false");
    td_error_append(request->error, "; strict: false loads the rest");
    return TD_INVALID_ARGUMENT;
}

static void write_metadata(td_writer *reply, const td_metadata *entry) {
    td_object value = {TD_OBJECT_STRING, (uint32_t)entry->value_bytes, .bytes = entry->value};
    td_write_object(td_key(reply, entry->key), &value);
}

static void reply_loaded(const loading *l) {
    const td_safetensors *contents = l->contents;
    td_writer *reply = &l->request->reply;
    int64_t step = 0;
    for (size_t i = 0; i < contents->tensor_count; i++) {
        const td_literal *value = &contents->tensors[i].value;
        if (strcmp(contents->tensors[i].name, TD_STEP_VARIABLE) == 0 && value->bytes == sizeof step)
            memcpy(&step, value->data, sizeof step);
    }
    td_write_integer(td_key(reply, "step"), step);
    td_nest metadata = td_write_map(td_key(reply, "metadata"));
    for (size_t i = 0; i < contents->metadata_count; i++)
        if (!is_ours(contents->metadata[i].key))
            write_metadata(reply, &contents->metadata[i]);
    td_write_end(reply, metadata);
    td_write_strings(td_key(reply, "missing"), l->missing.names, l->missing.count);
    td_write_strings(td_key(reply, "unexpected"), l->unexpected.names, l->unexpected.count);
}

static void write_variable(const loading *l, td_variable *variable, td_tensor *value) {
    td_variable_set(variable, value);
    td_variable_written(variable);
    td_replica_note_write(l->request->session->group, variable);
}

static td_status load_contents(loading *l) {
    td_request *request = l->request;
    size_t count = l->count = l->contents->tensor_count;
    l->values = td_arena_alloc(request->arena, 2 * count, sizeof(td_tensor *), request->error);
    l->targets = td_arena_alloc(request->arena, 2 * count, sizeof(td_variable *), request->error);
    l->unexpected.names = td_arena_alloc(request->arena, count, sizeof(char *), request->error);
    if (!l->values || !l->targets || !l->unexpected.names)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = TD_OK;
    for (size_t i = 0; i < count && status == TD_OK; i++)
        status = prepare_tensor(l, i);
    if (status == TD_OK)
        status = check_complete(l);
    if (status == TD_OK && l->named && l->named->trainer) {
        td_map prepared = {.account = request->job.account};
        status = prepare_masters(l, &prepared);
        td_map_clear(&prepared);
    }
    td_tensor *no_place = NULL;
    if (status == TD_OK && l->stale_place)
        status = td_tensor_from_data(&request->job, TD_INT64, &TD_SHAPE(TD_PLACE_SIZE),
                                     (int64_t[TD_PLACE_SIZE]){0}, &no_place);
    if (status == TD_OK) {
        reply_loaded(l);
        status = request->reply.status;
    }
    if (status == TD_OK && no_place)
        write_variable(l, l->stale_place, no_place);
    td_tensor_release(no_place);
    for (size_t i = 0; i < l->count; i++) {
        if (l->targets[i] && status == TD_OK)
            write_variable(l, l->targets[i], l->values[i]);
        else if (l->targets[i] && !l->named)
            td_scope_abandon(l->scope, l->contents->tensors[i].name);
    }
    td_tensors_release(l->values, l->count);
    if (status == TD_OK && l->named) {
        td_named_model_written(l->named);
        l->named->has_unchecked_state = l->named->trainer != NULL;
    }
    return status;
}

static td_status load(td_request *request) {
    const td_object *data = td_object_get(request->arguments, "data");
    if (!data == !td_object_get(request->arguments, "name"))
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "give one of 'name' and 'data'");
    const td_object *shards = td_object_get(request->arguments, "shards");
    if (shards && !data)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "'shards' needs their index as 'data'");
    transfer t = {request};
    td_named_scope into;
    TD_TRY(td_request_scope(request, true, &into));
    loading l = {request, &t.contents, into.named, into.scope};
    TD_TRY(data ? td_request_file(request, data, "'data'", &t.bytes) : name_file(&t));
    td_status status = data ? td_job_block(&request->job, parse_file, &t) : on_disk(&t, read_file);
    if (status == TD_OK && into.named)
        status = td_checkpoint_resolve_names(into.named->model, request->arena, &t.contents,
                                             request->error);
    if (status == TD_OK)
        status = load_contents(&l);
    if (status == TD_OK && data)
        td_request_consume_file(request, data);
    for (size_t i = 0; status == TD_OK && i < td_object_count(shards); i++)
        td_request_consume_file(request, td_object_value(shards, i));
    td_free(t.block);
    return status;
}

static td_status reply_names(void *context) {
    const transfer *t = context;
    td_request *request = t->request;
    const char **files = NULL;
    size_t count = 0, suffix = strlen(SUFFIX);
    TD_TRY(td_folder_list(t->folder, request->arena, &files, &count, request->error));
    for (size_t i = 0; i < count; i++) {
        size_t length = strlen(files[i]);
        if (length <= suffix || strcmp(files[i] + length - suffix, SUFFIX) != 0)
            continue;
        const char *name =
            td_arena_string(request->arena, files[i], length - suffix, request->error);
        if (!name)
            return TD_RESOURCE_EXHAUSTED;
        td_write_string(&request->reply, name);
    }
    return TD_OK;
}

static td_status list(td_request *request) {
    td_nest names = td_write_list(td_key(&request->reply, "checkpoints"));
    td_status status = on_disk(&(transfer){request}, reply_names);
    td_write_end(&request->reply, names);
    return status == TD_NOT_FOUND ? TD_OK : status;
}

static td_status remove_file(void *context) {
    const transfer *t = context;
    TD_TRY(td_file_remove(t->folder, t->file, t->request->error));
    flush(t);
    return TD_OK;
}

static td_status drop(td_request *request) {
    transfer t = {request};
    TD_TRY(name_file(&t));
    TD_TRY(request->reply.status);
    return on_disk(&t, remove_file);
}

static const td_method methods[] = {
    {"checkpoint.save", save, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"scope", TD_FIELD_STRING},
                   {"metadata", TD_FIELD_MAP}}},
    {"checkpoint.load", load, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING},
                   {"data", TD_FIELD_ANY},
                   {"shards", TD_FIELD_MAP},
                   {"scope", TD_FIELD_STRING},
                   {"strict", TD_FIELD_BOOLEAN}}},
    {"checkpoint.list", list, TD_ON_POOL},
    {"checkpoint.drop", drop, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true}}},
};
TD_REGISTER_METHODS(methods);
