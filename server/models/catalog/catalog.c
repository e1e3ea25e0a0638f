/* With a data folder, the disk is the record and the catalog is a cache of it. Every change is made
 * on the disk first (model_folder.h), and gives a new list of the name's versions, which the
 * catalog then adopts. A lookup reads that list anew if it finds nothing in memory, or if the list
 * is more than a second old. Each list carries its time, so an older one never replaces a newer.
 *
 * Without a data folder, the same changes are made to a copy of the list in memory.
 *
 * Lists are charged to no account, so that a tenant whose memory is full can still withdraw a
 * model, and see that another server has. They are small beside the versions, which count against a
 * quota. */
#include "server/models/catalog/catalog.h"

#include "server/host/log.h"
#include "server/models/job_lock.h"
#include "server/models/names.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define PRELOADED_VERSION 1
#define LIST_LIFETIME_NS 1000000000

typedef struct {
    int64_t number;
    td_named_model *named; /* NULL while it is only on the disk */
} version;

/* It outlives its versions, to remember their numbers. */
typedef struct {
    version *versions; /* ascending */
    size_t count;
    int64_t last_number;
    uint64_t as_of; /* of the list that it adopted last */
    char name[];
} entry;

struct td_catalog {
    td_data_folder *data;
    td_account *account;
    const td_map *preloaded;
    td_job_lock writer; /* held to publish, withdraw or load, which may wait for the disk */

    /* The loop thread takes `lock`, which guards the entries, so no work under it may grow with the
     * number of names. Adding a name takes `names_lock` first, which alone lets one read the map.
     */
    pthread_mutex_t names_lock, lock;
    td_map entries;
    td_batch_counts batch_counts;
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
    return catalog->data->config->data_dir != NULL;
}

static bool is_preloaded(const td_catalog *catalog, const char *name) {
    return td_map_get(catalog->preloaded, name) != NULL;
}

static void free_versions(version *versions, size_t count) {
    for (size_t i = 0; i < count; i++)
        td_named_model_release(versions[i].named);
    td_free(versions);
}

static int by_number(const void *number, const void *item) {
    int64_t left = *(const int64_t *)number, right = ((const version *)item)->number;
    return (left > right) - (left < right);
}

/* The newest if `number` is 0. The caller holds the lock. */
static version *find_version(const entry *of, int64_t number) {
    if (!of || of->count == 0)
        return NULL;
    if (number == 0)
        return &of->versions[of->count - 1];
    return bsearch(&number, of->versions, of->count, sizeof(version), by_number);
}

/* Adopting a list. */

/* The caller holds `names_lock`. */
static td_status find_or_add_entry(td_catalog *catalog, const char *name, entry **found,
                                   td_error *error) {
    if ((*found = td_map_get(&catalog->entries, name)))
        return TD_OK;
    TD_TRY(td_map_reserve_shared(&catalog->entries, 1, &catalog->lock, error));
    size_t name_size = strlen(name) + 1;
    if (!(*found = td_alloc_zeroed(catalog->entries.account, 1, sizeof(entry) + name_size, error)))
        return TD_RESOURCE_EXHAUSTED;
    memcpy((*found)->name, name, name_size);
    pthread_mutex_lock(&catalog->lock);
    td_status status = td_map_put(&catalog->entries, (*found)->name, *found, error);
    pthread_mutex_unlock(&catalog->lock);
    return status;
}

/* Moves the loaded models that are to stay in memory into the entry's next versions. */
static void carry_models_over(const td_catalog *catalog, entry *from, version *to, size_t count) {
    const version *newest = find_version(from, 0);
    for (size_t i = 0; i < count; i++) {
        version *old = find_version(from, to[i].number);
        bool is_superseded = old == newest && i + 1 < count;
        if (old && !(is_superseded && has_disk(catalog))) {
            to[i].named = old->named;
            old->named = NULL;
        }
    }
}

/* Takes the folder's list as the name's versions, unless it has a newer one. A failure changes
 * nothing. */
static td_status adopt(td_catalog *catalog, const td_model_folder *folder) {
    const td_version_list *list = &folder->versions;
    size_t count = list->numbers.count;
    version *versions = td_alloc_zeroed(NULL, count, sizeof *versions, folder->error);
    if (!versions)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        versions[i].number = list->numbers.items[i];

    pthread_mutex_lock(&catalog->names_lock);
    entry *into = td_map_get(&catalog->entries, folder->name);
    td_status status = TD_OK;
    if (list->last > 0 || is_preloaded(catalog, folder->name)) /* A mistyped name leaves nothing. */
        status = find_or_add_entry(catalog, folder->name, &into, folder->error);
    pthread_mutex_unlock(&catalog->names_lock);

    entry outgoing = {versions, count};
    pthread_mutex_lock(&catalog->lock);
    if (status == TD_OK && into && list->as_of >= into->as_of) {
        carry_models_over(catalog, into, versions, count);
        outgoing = *into;
        into->versions = versions;
        into->count = count;
        into->last_number = TD_MAX(into->last_number, list->last);
        into->as_of = list->as_of;
    }
    pthread_mutex_unlock(&catalog->lock);
    free_versions(outgoing.versions, outgoing.count);
    return status;
}

/* Keeps a model in memory, if its version still exists. */
static void remember(td_catalog *catalog, td_named_model *named) {
    pthread_mutex_lock(&catalog->lock);
    version *found = find_version(td_map_get(&catalog->entries, named->name), named->version);
    if (found && !found->named)
        found->named = td_named_model_retain(named);
    pthread_mutex_unlock(&catalog->lock);
}

static td_status read_folder(void *folder) {
    return td_model_folder_read(folder);
}

static td_status refresh(td_job *job, td_catalog *catalog, const char *name) {
    if (td_file_name_check(name, &job->error) != TD_OK)
        return TD_OK; /* Nothing can have been published under it. */
    td_arena arena = {0};
    td_model_folder folder = {catalog->data, name, &arena, &job->error};
    td_status status = td_job_block(job, read_folder, &folder);
    if (status == TD_OK)
        status = adopt(catalog, &folder);
    td_arena_clear(&arena);
    return status;
}

/* Starting and ending. */

static td_status scan_name(td_catalog *catalog, const char *name, td_error *error) {
    td_arena arena = {0};
    td_model_folder folder = {catalog->data, name, &arena, error};
    td_status status = td_model_folder_recover(&folder);
    if (status == TD_OK)
        status = adopt(catalog, &folder);
    if (folder.versions.numbers.count > 0 && is_preloaded(catalog, name))
        TD_LOG(TD_ERROR, "--model has the name of a published model", "tenant",
               catalog->data->owner, "model", name);
    td_arena_clear(&arena);
    return status;
}

static td_status scan(td_catalog *catalog, td_error *error) {
    td_arena arena = {0};
    td_strings names = {0};
    td_status status = td_model_folder_names(catalog->data, &arena, &names, error);
    for (size_t i = 0; i < names.count && status == TD_OK; i++)
        if (scan_name(catalog, names.items[i], error) != TD_OK)
            TD_LOG(TD_ERROR, "cannot read a model's folder", "tenant", catalog->data->owner,
                   "model", names.items[i], "error", error->message);
    td_arena_clear(&arena);
    return status;
}

td_status td_catalog_create(td_data_folder *data, td_account *account, const td_map *preloaded,
                            td_catalog **catalog, td_error *error) {
    td_catalog *made = td_alloc(NULL, sizeof *made, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_catalog){data,
                         account,
                         preloaded,
                         .names_lock = PTHREAD_MUTEX_INITIALIZER,
                         PTHREAD_MUTEX_INITIALIZER,
                         .entries = {.account = account}};
    td_job_lock_init(&made->writer);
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
        free_versions(each->versions, each->count);
        td_free(each);
    }
    td_map_clear(&catalog->entries);
    td_free(catalog);
}

const td_batch_counts *td_catalog_batch_counts(const td_catalog *catalog) {
    return &catalog->batch_counts;
}

/* Finding. */

/* What the catalog knows of a reference. */
typedef struct {
    int64_t number;        /* of the published version that it means, or 0 */
    td_named_model *named; /* a new reference; NULL if there is none in memory */
    bool is_ambiguous;     /* it means a --model too */
    uint64_t as_of;
} finding;

static finding look_up(td_catalog *catalog, const reference *wanted) {
    td_named_model *preloaded = NULL;
    if (wanted->number <= PRELOADED_VERSION)
        preloaded = td_map_get(catalog->preloaded, wanted->name);

    pthread_mutex_lock(&catalog->lock);
    const entry *of = td_map_get(&catalog->entries, wanted->name);
    const version *published = find_version(of, wanted->number);
    finding found = {.is_ambiguous = published && preloaded, .as_of = of ? of->as_of : 0};
    if (published)
        found.number = published->number;
    if (!found.is_ambiguous)
        found.named = td_named_model_retain(published ? published->named : preloaded);
    pthread_mutex_unlock(&catalog->lock);
    return found;
}

bool td_catalog_peek(td_catalog *catalog, const char *name, int64_t *batch_size) {
    reference wanted;
    *batch_size = 0;
    if (!parse_reference(name, &wanted))
        return false;
    finding found = look_up(catalog, &wanted);
    bool exists = found.number > 0 || found.named;
    if (found.named && found.named->batcher)
        *batch_size = td_batcher_settings(found.named->batcher).size;
    td_named_model_release(found.named);
    return exists;
}

static td_status refuse_missing(const td_catalog *catalog, const char *name, td_error *error) {
    size_t kept = catalog->data->config->keep_versions;
    td_error_set(error, "there is no graph or published model \"%.300s\"", name);
    if (strchr(name, '@') && kept != TD_UNLIMITED)
        td_error_append(error, "; a model's newest %zu versions are kept (--keep-versions)", kept);
    return TD_NOT_FOUND;
}

static td_status refuse_ambiguous(const char *name, int64_t published, td_error *error) {
    return TD_FAIL(error, TD_FAILED_PRECONDITION,
                   "\"%s\" is both a --model of the server and a published model, here of version "
                   "%" PRId64 "; give --model another name, or withdraw the published one with "
                   "graph.unpublish",
                   name, published);
}

/* Runs a change, whose memory is the tenant's to pay for. */
static td_status change(td_job *job, td_catalog *catalog,
                        td_status (*function)(td_job *job, void *context), void *context) {
    td_account *session = job->account;
    job->account = catalog->account;
    td_lock_ticket ticket;
    td_status status = td_job_lock_acquire(job, &catalog->writer, &ticket);
    if (status == TD_OK) {
        status = function(job, context);
        td_job_lock_release(&catalog->writer, &ticket);
    }
    job->account = session;
    return status;
}

typedef struct {
    td_catalog *catalog;
    td_named_model_outline *outline; /* to read in place of the whole, or NULL */
    reference wanted;
    td_named_model *named;
} lookup;

static td_status read_version(td_job *job, lookup *of, int64_t number) {
    td_model_folder folder = {of->catalog->data, of->wanted.name, .error = &job->error};
    if (!of->outline) {
        TD_TRY(td_model_file_load(job, &folder, number, &of->catalog->batch_counts, &of->named));
        remember(of->catalog, of->named);
        return TD_OK;
    }
    td_status status = td_model_file_outline(job, &folder, number, of->outline);
    if (status != TD_OK) {
        td_message_clear(&of->outline->message);
        *of->outline = (td_named_model_outline){0};
    }
    return status;
}

static bool is_listed(td_catalog *catalog, const char *name, int64_t number) {
    pthread_mutex_lock(&catalog->lock);
    bool is_found = find_version(td_map_get(&catalog->entries, name), number) != NULL;
    pthread_mutex_unlock(&catalog->lock);
    return is_found;
}

/* It looks again, since another job may have loaded or withdrawn the version meanwhile. Another
 * server may have deleted its file too, which is no damage: the name then means something else. */
static td_status load(td_job *job, void *context) {
    lookup *of = context;
    for (;;) {
        finding found = look_up(of->catalog, &of->wanted);
        of->named = found.named;
        if (found.is_ambiguous)
            return refuse_ambiguous(of->wanted.name, found.number, &job->error);
        if (found.named || found.number == 0)
            return TD_OK;
        td_status status = read_version(job, of, found.number);
        if (status != TD_DATA_LOSS)
            return status;
        TD_TRY(refresh(job, of->catalog, of->wanted.name));
        if (is_listed(of->catalog, of->wanted.name, found.number))
            return status;
        TD_TRY(td_job_poll(job));
    }
}

/* As look_up, but from a list that is recent enough. */
static td_status look_up_afresh(td_job *job, td_catalog *catalog, const reference *wanted,
                                finding *found) {
    *found = look_up(catalog, wanted);
    if (!has_disk(catalog) || (found->named && td_now() - found->as_of < LIST_LIFETIME_NS))
        return TD_OK;
    td_status status = refresh(job, catalog, wanted->name);
    if (status == TD_OK) {
        td_named_model_release(found->named);
        *found = look_up(catalog, wanted);
    } else if (found->named) {
        /* A failing disk need not stop a model that is in memory. */
        TD_LOG(TD_DEBUG, "cannot read a model's folder", "tenant", catalog->data->owner, "model",
               wanted->name, "error", job->error.message);
        return TD_OK;
    }
    return status;
}

td_status td_catalog_browse(td_job *job, td_catalog *catalog, const char *name,
                            td_named_model **named, td_named_model_outline *outline) {
    lookup of = {catalog, outline};
    finding found = {0};
    if (parse_reference(name, &of.wanted))
        TD_TRY(look_up_afresh(job, catalog, &of.wanted, &found));
    of.named = found.named;
    if (found.number > 0 && !found.named)
        TD_TRY(change(job, catalog, load, &of));
    *named = of.named;
    if (*named || (outline && outline->version > 0))
        return TD_OK;
    return refuse_missing(catalog, name, &job->error);
}

td_status td_catalog_find(td_job *job, td_catalog *catalog, const char *name,
                          td_named_model **named) {
    return td_catalog_browse(job, catalog, name, named, NULL);
}

/* Listing. */

typedef struct {
    td_catalog *catalog;
    td_arena *arena;
    td_error *error;
    td_strings names;
} listing;

static td_status list_on_disk(void *context) {
    listing *of = context;
    return td_model_folder_names(of->catalog->data, of->arena, &of->names, of->error);
}

/* Entries are never removed, so their names need no copy. */
static td_status list_in_memory(listing *of) {
    td_catalog *catalog = of->catalog;
    pthread_mutex_lock(&catalog->names_lock);
    const char **names =
        td_arena_alloc(of->arena, catalog->entries.count, sizeof *names, of->error);
    const entry *each = NULL;
    for (size_t at = 0; names && (each = td_map_next(&catalog->entries, &at));)
        names[of->names.count++] = each->name;
    pthread_mutex_unlock(&catalog->names_lock);
    of->names.items = names;
    return names ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

td_status td_catalog_names(td_job *job, td_catalog *catalog, td_arena *arena, const char ***names,
                           size_t *count) {
    listing published = {catalog, arena, &job->error};
    TD_TRY(has_disk(catalog) ? td_job_block(job, list_on_disk, &published)
                             : list_in_memory(&published));
    *count = 0;
    *names = td_arena_alloc(arena, published.names.count + catalog->preloaded->count,
                            sizeof(char *), &job->error);
    if (!*names)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < published.names.count; i++)
        if (!is_preloaded(catalog, published.names.items[i]))
            (*names)[(*count)++] = published.names.items[i];
    const td_named_model *named = NULL;
    for (size_t at = 0; (named = td_map_next(catalog->preloaded, &at));)
        (*names)[(*count)++] = named->name;
    return TD_OK;
}

/* Changing. */

typedef struct {
    td_catalog *catalog;
    td_model_folder folder;
    int64_t number; /* to withdraw */

    const td_graph_desc *desc; /* to publish */
    const td_model_options *options;
    td_batching batching;
    td_batch_obstacle obstacle;
} edit;

/* Starts the folder's list from what the catalog remembers. */
static td_status recall_versions(edit *of) {
    td_model_folder *folder = &of->folder;
    pthread_mutex_lock(&of->catalog->lock);
    const entry *known = td_map_get(&of->catalog->entries, folder->name);
    size_t count = known ? known->count : 0;
    int64_t *numbers = td_arena_alloc(folder->arena, count, sizeof *numbers, folder->error);
    for (size_t i = 0; numbers && i < count; i++)
        numbers[i] = known->versions[i].number;
    folder->versions = (td_version_list){{numbers, count}, known ? known->last_number : 0};
    pthread_mutex_unlock(&of->catalog->lock);
    return numbers ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static void forget_versions(td_catalog *catalog, const char *name) {
    pthread_mutex_lock(&catalog->lock);
    entry *known = td_map_get(&catalog->entries, name), outgoing = {0};
    if (known) {
        outgoing = *known;
        known->versions = NULL;
        known->count = 0;
        known->as_of = td_now();
    }
    pthread_mutex_unlock(&catalog->lock);
    free_versions(outgoing.versions, outgoing.count);
}

/* A change on the disk has happened even if there is no memory to note it; the next lookup then
 * finds it there. */
static td_status commit(edit *of, const char *event, int64_t number) {
    td_status status = adopt(of->catalog, &of->folder);
    if (status != TD_OK && !has_disk(of->catalog))
        return status;
    if (status != TD_OK)
        forget_versions(of->catalog, of->folder.name);
    char text[24];
    (void)snprintf(text, sizeof text, "%" PRId64, number);
    TD_LOG(TD_INFO, event, "tenant", of->catalog->data->owner, "model", of->folder.name, "version",
           number > 0 ? text : "all");
    return TD_OK;
}

/* The session would otherwise go on paying for weights that it has dropped. Those of --model stay
 * the server's. */
static td_status charge_weights_to_tenant(const td_model_options *options, td_account *tenant,
                                          td_error *error) {
    for (size_t i = 0; i < options->variable_count; i++) {
        td_storage *storage = options->variables[i].value->storage;
        void *block = storage && storage->block ? storage->block : storage;
        if (block && td_account_within(td_block_account(block), tenant))
            TD_TRY(td_recharge(block, tenant, error));
    }
    return TD_OK;
}

static td_status add_version(td_job *job, edit *of, td_named_model *named) {
    td_model_folder *folder = &of->folder;
    TD_TRY(td_job_poll(job));
    TD_TRY(has_disk(of->catalog)
               ? td_model_file_save(job, folder, named)
               : td_version_list_append(&folder->versions, of->catalog->data->config->keep_versions,
                                        folder->arena, folder->error));
    named->version = folder->versions.last;
    TD_TRY(commit(of, "published", named->version));
    remember(of->catalog, named);
    /* The tenant's account has them already, through the session's, so this cannot fail. */
    return charge_weights_to_tenant(of->options, of->catalog->account, folder->error);
}

static td_status publish(td_job *job, void *context) {
    edit *of = context;
    td_named_model *named = NULL;
    TD_TRY(recall_versions(of));
    TD_TRY(td_published_model_build(job, &of->catalog->batch_counts, of->folder.name, of->desc,
                                    of->options, of->batching, &named));
    of->obstacle = td_batcher_obstacle(named->batcher);
    td_status status = add_version(job, of, named);
    td_named_model_release(named);
    return status;
}

td_status td_catalog_publish(td_job *job, td_catalog *catalog, const char *name,
                             const td_graph_desc *desc, const td_model_options *options,
                             td_batching batching, td_catalog_receipt *receipt) {
    TD_TRY(td_check_new_name(name, &job->error));
    TD_TRY(td_file_name_check(name, &job->error));
    if (is_preloaded(catalog, name))
        return TD_FAIL(&job->error, TD_ALREADY_EXISTS,
                       "\"%s\" is served by --model, whose file a published version would hide; "
                       "publish under another name",
                       name);
    td_arena arena = {0};
    edit of = {catalog,
               {catalog->data, name, &arena, &job->error, job},
               .desc = desc,
               .options = options,
               .batching = batching};
    td_status status = change(job, catalog, publish, &of);
    *receipt = (td_catalog_receipt){of.folder.versions.last, of.folder.is_durable, of.obstacle};
    td_arena_clear(&arena);
    return status;
}

static td_status withdraw_on_disk(void *context) {
    edit *of = context;
    return td_model_folder_withdraw(&of->folder, of->number);
}

static td_status unpublish(td_job *job, void *context) {
    edit *of = context;
    td_model_folder *folder = &of->folder;
    TD_TRY(recall_versions(of));
    TD_TRY(has_disk(of->catalog)
               ? td_job_block(job, withdraw_on_disk, of)
               : td_version_list_remove(&folder->versions, folder->name, of->number, folder->arena,
                                        folder->error));
    return commit(of, "unpublished", of->number);
}

td_status td_catalog_unpublish(td_job *job, td_catalog *catalog, const char *name,
                               td_catalog_receipt *receipt) {
    reference wanted;
    if (!parse_reference(name, &wanted) || td_file_name_check(wanted.name, &job->error) != TD_OK)
        return TD_FAIL(&job->error, TD_NOT_FOUND, "there is no published model \"%.300s\"", name);
    td_arena arena = {0};
    edit of = {catalog, {catalog->data, wanted.name, &arena, &job->error, job}, wanted.number};
    td_status status = change(job, catalog, unpublish, &of);
    *receipt = (td_catalog_receipt){.is_durable = of.folder.is_durable || !has_disk(catalog)};
    td_arena_clear(&arena);
    if (status == TD_NOT_FOUND && is_preloaded(catalog, wanted.name))
        return TD_FAIL(&job->error, TD_PERMISSION_DENIED,
                       "\"%s\" is served by --model, and is not the tenant's to withdraw",
                       wanted.name);
    return status;
}
