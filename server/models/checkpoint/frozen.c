#include "server/models/checkpoint/frozen.h"

#include "compute/adapt/adapters.h"
#include "protocol/base/text.h"
#include "server/models/digest.h"

#include <string.h>

#define SCALE_PREFIX TD_METADATA_PREFIX "scale."

/* An entry's value, such as "float32 2 3 sha256:9f86...". */
static td_status describe(td_job *job, td_tensor *value, td_arena *arena, const char **text) {
    td_digest digest;
    TD_TRY(td_digest_of_tensor(job, value, &digest));
    const char *type = td_safetensors_type_text(value->dtype, &value->shape, arena, &job->error);
    if (!type)
        return TD_RESOURCE_EXHAUSTED;
    *text = td_arena_printf(arena, &job->error, "%s sha256:%s", type, td_digest_text(&digest).text);
    return *text ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

/* A frozen weight is one that a new trainer of the same graph would have too: no step updates it,
 * and no client has written it. Names with '@' are the trainer's own state. An adapter's
 * matrices are in no base, as they start random. */
static bool is_frozen(const td_model *model, const td_variable *variable) {
    return variable->value->kind == TD_DENSE && !variable->is_overwritten &&
           !strchr(variable->name, '@') && !td_is_adapter_name(variable->name) &&
           !td_model_updates(model, variable->name);
}

/* An entry for each adapter. */
static td_status list_scales(td_job *job, const td_model *model, td_arena *arena,
                             td_metadata **entries, size_t *count) {
    td_adapter *adapters = NULL;
    TD_TRY(td_list_adapters(job, model, arena, &adapters, count));
    *entries = td_arena_alloc(arena, *count, sizeof **entries, &job->error);
    for (size_t i = 0; *entries && i < *count; i++) {
        td_metadata *entry = &(*entries)[i];
        entry->key = td_arena_printf(arena, &job->error, SCALE_PREFIX "%s", adapters[i].module);
        entry->value = td_arena_printf(arena, &job->error, "%g", adapters[i].scale);
        if (!entry->key || !entry->value)
            return TD_RESOURCE_EXHAUSTED;
    }
    return *entries ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

td_status td_frozen_leave_out(td_job *job, const td_named_model *named, td_arena *arena,
                              td_variable **variables, size_t *count, td_safetensors *contents) {
    if (!named || !named->trainer || !td_has_adapters(td_model_graph(named->model)))
        return TD_OK;
    td_metadata *scales = NULL;
    size_t scale_count = 0;
    TD_TRY(list_scales(job, named->model, arena, &scales, &scale_count));
    td_metadata *entries = td_arena_alloc(arena, contents->metadata_count + scale_count + *count,
                                          sizeof *entries, &job->error);
    if (!entries)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < contents->metadata_count; i++)
        entries[i] = contents->metadata[i];
    for (size_t i = 0; i < scale_count; i++)
        entries[contents->metadata_count++] = scales[i];
    contents->metadata = entries;

    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        td_variable *variable = variables[i];
        if (!is_frozen(named->model, variable)) {
            variables[kept++] = variable;
            continue;
        }
        td_metadata *entry = &entries[contents->metadata_count++];
        entry->key = td_arena_printf(arena, &job->error, TD_FROZEN_PREFIX "%s", variable->name);
        if (!entry->key)
            return TD_RESOURCE_EXHAUSTED;
        TD_TRY(describe(job, variable->value, arena, &entry->value));
    }
    *count = kept;
    return TD_OK;
}

const char *td_frozen_name(const td_metadata *entry) {
    return td_starts_with(entry->key, TD_FROZEN_PREFIX) ? entry->key + strlen(TD_FROZEN_PREFIX)
                                                        : NULL;
}

td_status td_frozen_matches(td_job *job, const td_metadata *entry, td_tensor *value,
                            td_arena *arena, bool *matches) {
    *matches = false;
    if (value->kind != TD_DENSE)
        return TD_OK;
    const char *text = NULL;
    TD_TRY(describe(job, value, arena, &text));
    *matches = strcmp(text, entry->value) == 0;
    return TD_OK;
}

static td_status compare_scales(td_job *job, const td_model *model, td_arena *arena,
                                const td_map *saved) {
    td_metadata *scales = NULL;
    size_t count = 0;
    TD_TRY(list_scales(job, model, arena, &scales, &count));
    for (const td_metadata *own = scales; own < scales + count; own++) {
        const char *theirs = td_map_get(saved, own->key);
        if (theirs && strcmp(theirs, own->value) != 0)
            return TD_FAIL(
                &job->error, TD_INVALID_ARGUMENT,
                "the adapter of '%.200s' was trained with alpha / rank = %.30s, and here "
                "that is %s; adapt with the same alpha, or load with strict: false",
                own->key + strlen(SCALE_PREFIX), theirs, own->value);
    }
    return TD_OK;
}

td_status td_frozen_check_scales(td_job *job, const td_model *model, const td_safetensors *contents,
                                 td_arena *arena) {
    td_map saved = {.account = job->account};
    td_status status = TD_OK;
    for (size_t i = 0; i < contents->metadata_count && status == TD_OK; i++) {
        const td_metadata *entry = &contents->metadata[i];
        if (td_starts_with(entry->key, SCALE_PREFIX))
            status = td_map_put(&saved, entry->key, (void *)entry->value, &job->error);
    }
    if (status == TD_OK && saved.count > 0)
        status = compare_scales(job, model, arena, &saved);
    td_map_clear(&saved);
    return status;
}
