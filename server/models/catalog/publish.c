/* The changes to a catalog: publishing a version, and withdrawing one or all.
 *
 * A change holds the catalog's job lock throughout. It starts from a copy of the name's list in the
 * table. With a data folder it is made on the disk, which gives the new list; without one it is
 * made to the copy. The table then adopts that list. */
#include "server/host/log.h"
#include "server/models/catalog/assemble.h"
#include "server/models/catalog/catalog_state.h"
#include "server/models/catalog/disk_changes.h"
#include "server/models/name_rules.h"

#include <inttypes.h>

typedef struct {
    td_job *job;
    td_catalog *catalog;
    td_catalog_guard guard;
    td_arena arena;         /* for lists of versions, which are charged to no account */
    td_model_folder folder; /* carries the name and its list, also without a disk */
} change;

static void end_change(change *edit) {
    td_catalog_unlock(edit->job, edit->catalog, &edit->guard);
    td_arena_clear(&edit->arena);
}

static td_status begin_change(td_job *job, td_catalog *catalog, const char *name, change *edit) {
    *edit = (change){.job = job, .catalog = catalog};
    edit->folder = (td_model_folder){
        .data = catalog->data, .name = name, .arena = &edit->arena, .error = &job->error};
    TD_TRY(td_catalog_lock(job, catalog, &edit->guard));
    td_status status = td_version_table_list(&catalog->table, name, &edit->arena,
                                             &edit->folder.versions, &job->error);
    if (status != TD_OK)
        end_change(edit);
    return status;
}

/* A change on the disk has happened even if there is no memory to note it. The table then forgets
 * the name's versions, so that the next lookup reads them from the disk. */
static td_status commit(const change *edit, const char *event, int64_t number) {
    td_catalog *catalog = edit->catalog;
    td_status status = td_catalog_adopt(catalog, &edit->folder);
    if (status != TD_OK && !td_catalog_has_disk(catalog))
        return status;
    if (status != TD_OK)
        td_version_table_forget(&catalog->table, edit->folder.name);
    char text[24];
    (void)snprintf(text, sizeof text, "%" PRId64, number);
    TD_LOG(TD_INFO, event, "tenant", catalog->data->owner, "model", edit->folder.name, "version",
           number > 0 ? text : "all");
    return TD_OK;
}

/* An update of an input writes the session of whoever runs it, and so is no change to the model. */
static td_status check_is_constant(const td_named_model *source, const td_graph_desc *desc,
                                   td_error *error) {
    for (size_t i = 0; i < desc->update_count; i++)
        if (td_scope_find_local(td_model_variables(source->model), desc->updates[i].variable))
            return TD_FAIL(error, TD_FAILED_PRECONDITION,
                           "the graph updates its variable \"%.200s\", and a published version "
                           "never changes",
                           desc->updates[i].variable);
    return TD_OK;
}

static td_status check_name(const td_catalog *catalog, const char *name, td_error *error) {
    TD_TRY(td_check_new_name(name, error));
    TD_TRY(td_file_name_check(name, error));
    if (td_catalog_is_preloaded(catalog, name))
        return TD_FAIL(error, TD_ALREADY_EXISTS,
                       "\"%s\" is served by --model, whose file a published version would hide; "
                       "publish under another name",
                       name);
    return TD_OK;
}

/* The session would otherwise go on paying for weights that it has dropped. Those of --model stay
 * the server's. The catalog's account is the parent of the session's, and so has room for them. */
static td_status take_over_weights(const td_version_parts *parts, td_account *account,
                                   td_error *error) {
    for (size_t i = 0; i < parts->count; i++) {
        td_storage *storage = parts->items[i].value->storage;
        void *block = storage && storage->block ? storage->block : storage;
        if (block && td_account_within(td_block_account(block), account))
            TD_TRY(td_recharge(block, account, error));
    }
    return TD_OK;
}

static td_status save_version(change *edit, td_version_parts *parts, const td_model *model) {
    const td_graph_desc *desc = td_model_graph(model)->desc;
    parts->stored.graph = (td_graph_desc){.inputs = desc->inputs,
                                          .input_count = desc->input_count,
                                          .outputs = td_model_outputs(model),
                                          .output_count = desc->output_count};
    TD_TRY(td_disk_add_version(edit->job, &edit->folder, parts));
    for (size_t i = 0; i < parts->count; i++)
        if (parts->items[i].stamp.bytes > 0)
            td_weight_cache_note_stamp(&edit->catalog->weights, &parts->items[i]);
    return TD_OK;
}

static td_status add_version(change *edit, td_version_parts *parts, td_named_model *named) {
    td_catalog *catalog = edit->catalog;
    td_model_folder *folder = &edit->folder;
    TD_TRY(td_job_poll(edit->job));
    if (td_catalog_has_disk(catalog))
        TD_TRY(save_version(edit, parts, named->model));
    else
        TD_TRY(td_version_list_append(&folder->versions, catalog->data->config->keep_versions,
                                      folder->arena, folder->error));
    named->version = folder->versions.last;
    TD_TRY(commit(edit, "published", named->version));
    td_version_table_keep(&catalog->table, named);
    return TD_OK;
}

td_status td_catalog_publish(td_job *job, td_catalog *catalog, const char *name,
                             const td_named_model *source, td_batching batching, td_arena *arena,
                             td_catalog_receipt *receipt) {
    td_graph_desc desc;
    td_model_options options;
    TD_TRY(td_named_model_describe(source, arena, &desc, &options, &job->error));
    TD_TRY(check_is_constant(source, &desc, &job->error));
    TD_TRY(check_name(catalog, name, &job->error));
    if (batching.size == 0)
        batching = td_batcher_settings(source->batcher);

    change edit;
    td_version_parts parts = {
        .stored = {.batching = batching, .memory.arena.account = catalog->account}};
    td_named_model *named = NULL;
    TD_TRY(begin_change(job, catalog, name, &edit));
    td_status status = td_version_parts_split(job, &desc, &options, &parts);
    if (status == TD_OK)
        status = td_assemble_version(job, &catalog->weights, name, &parts, &catalog->batch_counts,
                                     &named);
    if (status == TD_OK) {
        receipt->obstacle = td_batcher_obstacle(named->batcher);
        status = add_version(&edit, &parts, named);
    }
    if (status == TD_OK)
        status = take_over_weights(&parts, catalog->account, &job->error);
    td_version_parts_clear(&parts);
    receipt->version = edit.folder.versions.last;
    receipt->is_durable = edit.folder.is_durable;
    td_named_model_release(named);
    end_change(&edit);
    return status;
}

static td_status remove_versions(change *edit, int64_t number) {
    td_model_folder *folder = &edit->folder;
    if (td_catalog_has_disk(edit->catalog))
        TD_TRY(td_disk_withdraw(edit->job, folder, number));
    else
        TD_TRY(td_version_list_remove(&folder->versions, folder->name, number, folder->arena,
                                      folder->error));
    return commit(edit, "unpublished", number);
}

td_status td_catalog_unpublish(td_job *job, td_catalog *catalog, const char *name,
                               td_catalog_receipt *receipt) {
    td_version_reference wanted;
    if (!td_parse_version_reference(name, &wanted) ||
        td_file_name_check(wanted.name, &job->error) != TD_OK)
        return TD_FAIL(&job->error, TD_NOT_FOUND, "there is no published model \"%.300s\"", name);
    change edit;
    TD_TRY(begin_change(job, catalog, wanted.name, &edit));
    td_status status = remove_versions(&edit, wanted.number);
    *receipt =
        (td_catalog_receipt){.is_durable = edit.folder.is_durable || !td_catalog_has_disk(catalog)};
    end_change(&edit);
    if (status == TD_NOT_FOUND && td_catalog_is_preloaded(catalog, wanted.name))
        return TD_FAIL(&job->error, TD_PERMISSION_DENIED,
                       "\"%s\" is served by --model, and is not the tenant's to withdraw",
                       wanted.name);
    return status;
}
