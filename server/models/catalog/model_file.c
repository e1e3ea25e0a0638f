#include "server/models/catalog/model_file.h"

#include "protocol/base/text.h"
#include "protocol/safetensors/safetensors.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define DESCRIPTION "model"
#define VARIABLE_PREFIX "variable."

/* One version on its way to or from its file. The job shares it with a blocking thread. */
typedef struct {
    td_model_folder *folder;
    int64_t version;
    td_error *error;
    td_stored_description stored;
    td_arena *arena; /* that of `stored`, which holds the rest too */
    td_safetensors contents;
    td_chunk description; /* the encoded form of `stored` */
    td_chunk *chunks;     /* the file, to be written */
    size_t chunk_count;
    void *block; /* the file, as it was read */
} file_io;

static void init_file_io(file_io *file, td_job *job, td_model_folder *folder, int64_t version) {
    *file = (file_io){.folder = folder, .version = version, .error = &job->error};
    file->arena = &file->stored.memory.arena;
    file->arena->account = job->account;
}

/* Saving. */

/* `held` gets a reference for each variable, which keeps the elements in `contents` alive. The
 * first of the dense tensors is the description. */
static td_status gather_contents(td_job *job, file_io *file, const td_named_model *named,
                                 td_tensor **held) {
    const td_loaded_graph *graph = td_model_graph(named->model);
    td_arena *arena = file->arena;
    size_t room = graph->variable_count + 1, dense_count = 1, other_count = 0;
    td_variable_desc *dense = td_arena_alloc(arena, 2 * room, sizeof *dense, file->error);
    if (!dense)
        return TD_RESOURCE_EXHAUSTED;
    td_variable_desc *others = dense + room;
    for (size_t i = 0; i < graph->variable_count; i++) {
        const char *name = graph->variables[i]->name;
        td_tensor *value = td_scope_find_local(td_model_variables(named->model), name)->value;
        td_literal literal;
        TD_TRY(td_tensor_to_literal(job, value, arena, &literal, &held[i]));
        if (value->kind != TD_DENSE) {
            others[other_count++] = (td_variable_desc){name, literal};
            continue;
        }
        const char *key = td_arena_printf(arena, file->error, VARIABLE_PREFIX "%s", name);
        if (!key)
            return TD_RESOURCE_EXHAUSTED;
        dense[dense_count++] = (td_variable_desc){key, literal};
    }
    file->stored.graph = *graph->desc;
    file->stored.graph.outputs = td_model_outputs(named->model); /* with their inferred types */
    file->stored.graph.variables = others;
    file->stored.graph.variable_count = other_count;
    file->stored.optimize = td_model_is_optimized(named->model);
    file->stored.batching = td_batcher_settings(named->batcher);
    TD_TRY(td_stored_description_encode(&file->stored, &file->description, file->error));

    dense[0].name = DESCRIPTION;
    dense[0].value = (td_literal){.kind = TD_DENSE,
                                  .dtype = TD_UINT8,
                                  .shape = TD_SHAPE((int64_t)file->description.bytes),
                                  .data = file->description.data,
                                  .bytes = file->description.bytes};
    file->contents = (td_safetensors){.tensors = dense, .tensor_count = dense_count};
    return TD_OK;
}

/* Sealing hashes all the weights and cannot yield, so it is not for a worker. */
static td_status encode_file(void *context) {
    file_io *file = context;
    TD_TRY(td_safetensors_seal(&file->contents, file->arena, file->error));
    return td_safetensors_encode(&file->contents, file->arena, &file->chunks, &file->chunk_count,
                                 file->error);
}

static td_status save(td_job *job, file_io *file, const td_named_model *named, td_tensor **held) {
    TD_TRY(gather_contents(job, file, named, held));
    TD_TRY(td_job_poll(job));
    TD_TRY(td_job_block(job, encode_file, file));
    return td_model_folder_add(job, file->folder, file->chunks, file->chunk_count);
}

td_status td_model_file_save(td_job *job, td_model_folder *folder, const td_named_model *named) {
    file_io file;
    init_file_io(&file, job, folder, 0);
    size_t count = td_model_graph(named->model)->variable_count;
    td_tensor **held = td_arena_alloc(file.arena, count, sizeof(td_tensor *), file.error);
    if (!held)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = save(job, &file, named, held);
    td_tensors_release(held, count);
    td_stored_description_clear(&file.stored);
    return status;
}

/* Loading. */

static td_status read_file(void *context) {
    file_io *file = context;
    td_arena *arena = file->arena;
    int folder = -1;
    size_t bytes = 0;
    td_version_file name;
    TD_TRY(td_model_folder_locate(file->folder, file->version, &folder, &name));
    td_status status =
        td_file_read(folder, name.text, arena->account, &file->block, &bytes, file->error);
    close(folder);
    TD_TRY(status);
    TD_TRY(td_safetensors_parse(file->block, bytes, arena, &file->contents, file->error));
    return td_safetensors_unseal(&file->contents, arena, file->error);
}

static td_status add_variables(file_io *file) {
    const td_safetensors *contents = &file->contents;
    td_graph_desc *desc = &file->stored.graph;
    td_variable_desc *all = td_arena_alloc(
        file->arena, desc->variable_count + contents->tensor_count, sizeof *all, file->error);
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

static td_status build_from_contents(td_job *job, file_io *file, td_batch_counts *counts,
                                     td_named_model **named) {
    const td_variable_desc *found = file->contents.tensors;
    const td_variable_desc *end = found + file->contents.tensor_count;
    while (found < end && strcmp(found->name, DESCRIPTION) != 0)
        found++;
    if (found == end)
        return TD_FAIL(file->error, TD_DATA_LOSS, "its file describes no model");
    file->description = (td_chunk){found->value.data, found->value.bytes};
    TD_TRY(td_stored_description_decode(&file->stored, file->description, file->error));
    TD_TRY(add_variables(file));
    td_model_options options = {.optimize = file->stored.optimize};
    TD_TRY(td_named_model_build_published(job, file->folder->name, &file->stored.graph, &options,
                                          file->stored.batching, counts, named));
    (*named)->version = file->version;
    return TD_OK;
}

/* The file was sound when it was written, so whatever is wrong with it now is damage. */
static td_status report_damage(const file_io *file, td_status status) {
    if (status != TD_OK)
        td_error_prepend(file->error, "loading %s@%" PRId64 ": ", file->folder->name,
                         file->version);
    bool is_damaged =
        status == TD_INVALID_ARGUMENT || status == TD_INVALID_TYPE || status == TD_NOT_FOUND;
    return is_damaged ? TD_DATA_LOSS : status;
}

td_status td_model_file_load(td_job *job, td_model_folder *folder, int64_t version,
                             td_batch_counts *counts, td_named_model **named) {
    file_io file;
    init_file_io(&file, job, folder, version);
    td_status status = td_job_block(job, read_file, &file);
    if (status == TD_OK)
        status = build_from_contents(job, &file, counts, named);
    td_stored_description_clear(&file.stored);
    td_free(file.block);
    return report_damage(&file, status);
}

static td_status read_outline(void *context) {
    file_io *file = context;
    int folder = -1;
    td_version_file name;
    TD_TRY(td_model_folder_locate(file->folder, file->version, &folder, &name));
    td_status status = td_safetensors_read_one(folder, name.text, DESCRIPTION, file->arena,
                                               &file->description, file->error);
    close(folder);
    return status;
}

td_status td_model_file_outline(td_job *job, td_model_folder *folder, int64_t version,
                                td_model_outline *outline) {
    file_io file;
    init_file_io(&file, job, folder, version);
    td_status status = td_job_block(job, read_outline, &file);
    if (status == TD_OK)
        status = td_stored_description_decode(&file.stored, file.description, file.error);
    if (status == TD_OK)
        *outline = (td_model_outline){.version = version, .stored = file.stored};
    else
        td_stored_description_clear(&file.stored);
    return report_damage(&file, status);
}
