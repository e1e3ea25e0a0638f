#include "server/catalog.h"

#include "server/job_lock.h"
#include "server/log.h"

#include <inttypes.h>
#include <string.h>

#define PRELOADED_VERSION 1

typedef struct version {
    struct version *older;
    int64_t number;
    td_model *model; /* NULL while it is only on the disk */
} version;

/* It outlives its versions, to remember their numbers. */
typedef struct {
    version *newest;
    int64_t last_number;
    char name[];
} entry;

struct td_catalog {
    td_tenant *tenant;
    const td_map *preloaded;
    td_job_lock writer;   /* held to change anything, which may wait for the disk */
    pthread_mutex_t lock; /* held too for the moment of a change, and to read without `writer` */
    td_map entries;
};

/* What a client asks for. */
typedef struct {
    char name[TD_MAX_FILE_NAME + 1];
    int64_t number; /* 0 for the newest */
} reference;

static bool parse_reference(const char *text, reference *parsed) {
    size_t length = strcspn(text, "@");
    const char *rest = text + length;
    if (length > TD_MAX_FILE_NAME)
        return false;
    *(char *)mempcpy(parsed->name, text, length) = '\0';
    parsed->number = *rest ? td_parse_version(rest + 1, &rest) : 0;
    return !*rest && (parsed->number > 0 || !text[length]);
}

static bool has_disk(const td_catalog *catalog) {
    return catalog->tenant->config->data_dir != NULL;
}

static void free_versions(version *first) {
    for (version *older = NULL; first; first = older) {
        older = first->older;
        td_model_release(first->model);
        td_free(first);
    }
}

static td_status find_or_add_entry(td_catalog *catalog, const char *name, entry **found,
                                   td_error *error) {
    if ((*found = td_map_get(&catalog->entries, name)))
        return TD_OK;
    size_t name_size = strlen(name) + 1;
    entry *made = td_alloc_zeroed(catalog->entries.account, 1, sizeof *made + name_size, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    memcpy(made->name, name, name_size);
    pthread_mutex_lock(&catalog->lock);
    td_status status = td_map_put(&catalog->entries, made->name, made, error);
    pthread_mutex_unlock(&catalog->lock);
    if (status == TD_OK)
        *found = made;
    else
        td_free(made);
    return status;
}

static void remove_if_unused(td_catalog *catalog, entry *of) {
    if (of->last_number > 0)
        return;
    pthread_mutex_lock(&catalog->lock);
    td_map_remove(&catalog->entries, of->name);
    pthread_mutex_unlock(&catalog->lock);
    td_free(of);
}

static td_status scan_name(td_catalog *catalog, const char *name, td_arena *arena,
                           td_error *error) {
    td_ints numbers;
    entry *of = NULL;
    TD_TRY(find_or_add_entry(catalog, name, &of, error));
    TD_TRY(
        td_model_files_versions(catalog->tenant, name, arena, &numbers, &of->last_number, error));
    for (size_t i = 0; i < numbers.count; i++) {
        version *found = td_alloc(catalog->entries.account, sizeof *found, error);
        if (!found)
            return TD_RESOURCE_EXHAUSTED;
        *found = (version){of->newest, numbers.items[i]};
        of->newest = found;
    }
    return TD_OK;
}

static td_status scan(td_catalog *catalog, td_error *error) {
    td_arena arena = {0};
    td_strings names = {0};
    td_status status = td_model_files_names(catalog->tenant, &arena, &names, error);
    for (size_t i = 0; i < names.count && status == TD_OK; i++)
        if (scan_name(catalog, names.items[i], &arena, error) != TD_OK)
            TD_LOG(TD_ERROR, "cannot read a model's folder", "tenant", catalog->tenant->name,
                   "model", names.items[i], "error", error->message);
    td_arena_clear(&arena);
    return status;
}

td_status td_catalog_create(td_tenant *tenant, const td_map *preloaded, td_catalog **catalog,
                            td_error *error) {
    td_catalog *made = td_alloc(NULL, sizeof *made, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_catalog){tenant, preloaded, TD_JOB_LOCK_INITIALIZER, PTHREAD_MUTEX_INITIALIZER,
                         .entries = {.account = tenant->account}};
    td_status status = has_disk(made) ? scan(made, error) : TD_OK;
    if (status == TD_OK)
        *catalog = made;
    else
        td_catalog_destroy(made);
    return status;
}

void td_catalog_destroy(td_catalog *catalog) {
    if (!catalog)
        return;
    entry *each = NULL;
    for (size_t at = 0; (each = td_map_next(&catalog->entries, &at));) {
        free_versions(each->newest);
        td_free(each);
    }
    td_map_clear(&catalog->entries);
    td_free(catalog);
}

/* Finding. */

static version *find_version(const td_catalog *catalog, const reference *wanted) {
    const entry *of = td_map_get(&catalog->entries, wanted->name);
    version *found = of ? of->newest : NULL;
    while (found && wanted->number != 0 && found->number != wanted->number)
        found = found->older;
    return found;
}

/* Whether it exists. `*model` is borrowed, and NULL if it is only on the disk. */
static bool look_up(const td_catalog *catalog, const reference *wanted, td_model **model) {
    const version *found = find_version(catalog, wanted);
    if (found)
        *model = found->model;
    else if (wanted->number <= PRELOADED_VERSION)
        *model = td_map_get(catalog->preloaded, wanted->name);
    return found || *model;
}

bool td_catalog_peek(td_catalog *catalog, const char *name, int64_t *batch_size) {
    reference wanted;
    td_model *model = NULL;
    pthread_mutex_lock(&catalog->lock);
    bool exists = parse_reference(name, &wanted) && look_up(catalog, &wanted, &model);
    *batch_size = model && model->batcher ? td_batcher_settings(model->batcher).size : 0;
    pthread_mutex_unlock(&catalog->lock);
    return exists;
}

static td_status refuse_missing(const td_catalog *catalog, const char *name, bool has_number,
                                td_error *error) {
    td_error_set(error, "there is no graph or published model \"%.300s\"", name);
    if (has_number)
        td_error_append(error, "; a model's newest %zu versions are kept (--keep-versions)",
                        catalog->tenant->config->keep_versions);
    return TD_NOT_FOUND;
}

/* Runs a change, whose memory is the tenant's to pay for. */
static td_status change(td_job *job, td_catalog *catalog,
                        td_status (*function)(td_job *job, void *context), void *context) {
    td_account *session = job->account;
    job->account = catalog->tenant->account;
    td_status status = td_with_job_lock(job, &catalog->writer, function, context);
    job->account = session;
    return status;
}

typedef struct {
    td_catalog *catalog;
    td_model_outline *outline; /* to read in place of the whole, or NULL */
    reference wanted;
    td_model *model;
} lookup;

static td_status load(td_job *job, void *context) {
    lookup *of = context;
    td_catalog *catalog = of->catalog;
    version *found = find_version(catalog, &of->wanted);
    if (found && !found->model && of->outline)
        return td_model_file_outline(job, catalog->tenant, of->wanted.name, found->number,
                                     of->outline);
    if (found && !found->model) {
        td_model *model = NULL;
        TD_TRY(td_model_file_load(job, catalog->tenant, of->wanted.name, found->number, &model));
        pthread_mutex_lock(&catalog->lock);
        found->model = model;
        pthread_mutex_unlock(&catalog->lock);
    }
    if (look_up(catalog, &of->wanted, &of->model))
        td_model_retain(of->model);
    return TD_OK;
}

td_status td_catalog_browse(td_job *job, td_catalog *catalog, const char *name, td_model **model,
                            td_model_outline *outline) {
    lookup of = {catalog, outline};
    pthread_mutex_lock(&catalog->lock);
    bool exists = parse_reference(name, &of.wanted) && look_up(catalog, &of.wanted, &of.model);
    td_model_retain(of.model);
    pthread_mutex_unlock(&catalog->lock);
    if (exists && !of.model)
        TD_TRY(change(job, catalog, load, &of));
    *model = of.model;
    if (*model || (outline && outline->version > 0))
        return TD_OK;
    return refuse_missing(catalog, name, of.wanted.number > 0, &job->error);
}

td_status td_catalog_find(td_job *job, td_catalog *catalog, const char *name, td_model **model) {
    return td_catalog_browse(job, catalog, name, model, NULL);
}

static td_status copy_names(const td_catalog *catalog, td_arena *arena, const char **names,
                            size_t *count, td_error *error) {
    const entry *each = NULL;
    for (size_t at = 0; (each = td_map_next(&catalog->entries, &at));)
        if (each->newest && !td_map_get(catalog->preloaded, each->name) &&
            !(names[(*count)++] = td_arena_string(arena, each->name, strlen(each->name), error)))
            return TD_RESOURCE_EXHAUSTED;
    const td_model *model = NULL;
    for (size_t at = 0; (model = td_map_next(catalog->preloaded, &at));)
        names[(*count)++] = model->name;
    return TD_OK;
}

td_status td_catalog_names(td_catalog *catalog, td_arena *arena, const char ***names, size_t *count,
                           td_error *error) {
    pthread_mutex_lock(&catalog->lock);
    *count = 0;
    *names = td_arena_alloc(arena, catalog->entries.count + catalog->preloaded->count,
                            sizeof(char *), error);
    td_status status =
        *names ? copy_names(catalog, arena, *names, count, error) : TD_RESOURCE_EXHAUSTED;
    pthread_mutex_unlock(&catalog->lock);
    return status;
}

/* Changing. */

typedef struct {
    td_catalog *catalog;
    const char *name;
    td_error *error;
    int64_t number, first_kept;

    const td_graph_desc *desc;
    const td_program_options *options;
    td_batching batching;
} edit;

static td_status prune_files(void *context) {
    const edit *of = context;
    td_model_files_prune(of->catalog->tenant, of->name, of->first_kept);
    return TD_OK;
}

/* After a change has been made, and cannot fail any more. */
static void clean_up(td_job *job, edit *of, version *dropped, const char *event) {
    char number[24];
    snprintf(number, sizeof number, "%" PRId64, of->number);
    TD_LOG(TD_INFO, event, "tenant", of->catalog->tenant->name, "model", of->name, "version",
           number);
    if (dropped && has_disk(of->catalog) && td_job_block(job, prune_files, of) != TD_OK)
        prune_files(of);
    free_versions(dropped);
}

/* The session would otherwise go on paying for weights that it has dropped. Those of --model stay
 * the server's. */
static td_status charge_weights_to_tenant(const td_program_options *options, td_account *tenant,
                                          td_error *error) {
    for (size_t i = 0; i < options->variable_count; i++) {
        td_storage *storage = options->variables[i].value->storage;
        void *block = storage && storage->block ? storage->block : storage;
        if (block && td_account_within(td_block_account(block), tenant))
            TD_TRY(td_recharge(block, tenant, error));
    }
    return TD_OK;
}

static void install(td_job *job, edit *of, entry *into, version *made) {
    td_catalog *catalog = of->catalog;
    td_model *superseded = NULL;
    pthread_mutex_lock(&catalog->lock);
    made->older = into->newest;
    into->newest = made;
    into->last_number = made->number;
    if (made->older && has_disk(catalog)) {
        superseded = made->older->model;
        made->older->model = NULL;
    }
    version *oldest = made;
    for (size_t kept = 1; oldest->older && kept < catalog->tenant->config->keep_versions; kept++)
        oldest = oldest->older;
    version *dropped = oldest->older;
    oldest->older = NULL;
    pthread_mutex_unlock(&catalog->lock);

    td_model_release(superseded);
    of->first_kept = oldest->number;
    clean_up(job, of, dropped, "published");
}

static td_status make_version(td_job *job, const edit *of, version *made) {
    td_tenant *tenant = of->catalog->tenant;
    *made = (version){.number = of->number};
    TD_TRY(td_published_model_build(job, tenant, of->name, of->desc, of->options, of->batching,
                                    &made->model));
    made->model->version = made->number;
    TD_TRY(has_disk(of->catalog) ? td_model_file_save(job, tenant, made->model) : td_job_poll(job));
    /* The tenant's account has them already, through the session's, so this cannot fail. */
    return charge_weights_to_tenant(of->options, tenant->account, of->error);
}

static td_status publish(td_job *job, void *context) {
    edit *of = context;
    entry *into = NULL;
    TD_TRY(find_or_add_entry(of->catalog, of->name, &into, of->error));
    bool is_preloaded = td_map_get(of->catalog->preloaded, of->name) != NULL;
    of->number = TD_MAX(into->last_number, is_preloaded ? PRELOADED_VERSION : 0) + 1;
    version *made = td_alloc(job->account, sizeof *made, of->error);
    td_status status = made ? make_version(job, of, made) : TD_RESOURCE_EXHAUSTED;
    if (status == TD_OK) {
        install(job, of, into, made);
    } else {
        free_versions(made);
        remove_if_unused(of->catalog, into);
    }
    return status;
}

td_status td_catalog_publish(td_job *job, td_catalog *catalog, const char *name,
                             const td_graph_desc *desc, const td_program_options *options,
                             td_batching batching, int64_t *number) {
    TD_TRY(td_check_new_name(name, &job->error));
    TD_TRY(td_file_name_check(name, &job->error));
    edit of = {catalog, name, &job->error, .desc = desc, .options = options, .batching = batching};
    TD_TRY(change(job, catalog, publish, &of));
    *number = of.number;
    return TD_OK;
}

static td_status retire_files(void *context) {
    const edit *of = context;
    return td_model_files_retire(of->catalog->tenant, of->name, of->number, of->error);
}

static td_status unpublish(td_job *job, void *context) {
    edit *of = context;
    td_catalog *catalog = of->catalog;
    entry *from = td_map_get(&catalog->entries, of->name);
    version *dropped = from ? from->newest : NULL;
    if (!dropped && td_map_get(catalog->preloaded, of->name))
        return TD_FAIL(of->error, TD_PERMISSION_DENIED,
                       "\"%s\" is served by --model, and is not the tenant's to withdraw",
                       of->name);
    if (!dropped)
        return TD_FAIL(of->error, TD_NOT_FOUND, "there is no published model \"%.300s\"", of->name);
    of->number = from->last_number;
    of->first_kept = of->number + 1;
    if (has_disk(catalog))
        TD_TRY(td_job_block(job, retire_files, of));
    pthread_mutex_lock(&catalog->lock);
    from->newest = NULL;
    pthread_mutex_unlock(&catalog->lock);
    clean_up(job, of, dropped, "unpublished");
    return TD_OK;
}

td_status td_catalog_unpublish(td_job *job, td_catalog *catalog, const char *name) {
    return change(job, catalog, unpublish, &(edit){catalog, name, &job->error});
}
