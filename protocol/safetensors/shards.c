#include "protocol/safetensors/shards.h"

#include "protocol/base/map.h"
#include "protocol/safetensors/json.h"

#include <ctype.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Reading the index. */

static td_chunk without_byte_order_mark(td_chunk file) {
    size_t length = strlen(BYTE_ORDER_MARK);
    if (file.bytes >= length && memcmp(file.data, BYTE_ORDER_MARK, length) == 0)
        return (td_chunk){(const char *)file.data + length, file.bytes - length};
    return file;
}

/* The first byte of a safetensors file may be a brace too. But its first eight are the header's
 * length, whose high bytes are zeros, and JSON has none of those. */
bool td_is_shard_index(td_chunk file) {
    if (file.bytes < sizeof(uint64_t) || memchr(file.data, 0, sizeof(uint64_t)))
        return false;
    file = without_byte_order_mark(file);
    const unsigned char *text = file.data;
    size_t at = 0;
    while (at < file.bytes && isspace(text[at]))
        at++;
    return at < file.bytes && text[at] == '{';
}

static bool stays_inside_folder(const char *path) {
    if (*path == '\0' || *path == '/')
        return false;
    for (const char *part = path; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", length) == 0)
            return false;
        part += length;
    }
    return true;
}

/* `slot_by_name` maps a shard's name to its element of the list of shards. */
static td_status read_weight_map(json_t *map, td_map *slot_by_name, td_arena *arena,
                                 td_shard_index *index, td_error *error) {
    if (!json_is_object(map))
        return TD_FAIL(error, TD_DATA_LOSS, "the index has no map \"weight_map\"");
    const char **shards = td_arena_alloc(arena, json_object_size(map), sizeof *shards, error);
    td_shard_entry *entries = td_arena_alloc(arena, json_object_size(map), sizeof *entries, error);
    if (!shards || !entries)
        return TD_RESOURCE_EXHAUSTED;
    *index = (td_shard_index){{shards}, entries};

    const char *tensor = NULL;
    json_t *value = NULL;
    json_object_foreach(map, tensor, value) {
        const char *shard = td_json_name(value);
        if (!shard || !stays_inside_folder(shard))
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "the index puts '%.200s' in no file within its folder", tensor);
        const char **slot = td_map_get(slot_by_name, shard);
        if (!slot) {
            slot = &shards[index->shards.count++];
            *slot = td_arena_string(arena, shard, strlen(shard), error);
            if (!*slot)
                return TD_RESOURCE_EXHAUSTED;
            TD_TRY(td_map_put(slot_by_name, *slot, (void *)slot, error));
        }
        td_shard_entry *entry = &entries[index->entry_count++];
        entry->shard = (size_t)(slot - shards);
        entry->tensor = td_arena_string(arena, tensor, strlen(tensor), error);
        if (!entry->tensor)
            return TD_RESOURCE_EXHAUSTED;
    }
    return TD_OK;
}

td_status td_shard_index_parse(td_chunk file, td_arena *arena, td_shard_index *index,
                               td_error *error) {
    td_parsed_json json;
    TD_TRY(td_parsed_json_load(without_byte_order_mark(file), "the index", arena->account, &json,
                               error));
    td_map slot_by_name = {.account = arena->account};
    td_status status = read_weight_map(json_object_get(json.root, "weight_map"), &slot_by_name,
                                       arena, index, error);
    td_map_clear(&slot_by_name);
    td_parsed_json_clear(&json);
    return status;
}

/* Joining the shards. */

typedef struct {
    const td_shard_index *index;
    td_safetensors *parts; /* by shard */
    td_map part_by_tensor;
    td_map keys; /* of the metadata so far */
    td_error *error;
} shard_join;

static const char *name_of(const shard_join *join, const td_safetensors *part) {
    return join->index->shards.items[part - join->parts];
}

static td_status parse_shard(shard_join *join, td_chunk file, td_arena *arena,
                             td_safetensors *part) {
    td_status status = td_safetensors_parse(file.data, file.bytes, arena, part, join->error);
    if (status == TD_OK)
        status = td_safetensors_unseal(part, arena, join->error);
    if (status != TD_OK) {
        td_error_prepend(join->error, "shard '%.200s': ", name_of(join, part));
        return status;
    }
    for (size_t i = 0; i < part->tensor_count; i++) {
        const char *name = part->tensors[i].name;
        const td_safetensors *other = td_map_get(&join->part_by_tensor, name);
        if (other)
            return TD_FAIL(join->error, TD_DATA_LOSS, "'%.200s' is in both '%.200s' and '%.200s'",
                           name, name_of(join, other), name_of(join, part));
        TD_TRY(td_map_put(&join->part_by_tensor, name, part, join->error));
    }
    return TD_OK;
}

static td_status check_entries(const shard_join *join) {
    for (size_t i = 0; i < join->index->entry_count; i++) {
        const td_shard_entry *entry = &join->index->entries[i];
        const td_safetensors *part = &join->parts[entry->shard];
        if (td_map_get(&join->part_by_tensor, entry->tensor) != part)
            return TD_FAIL(join->error, TD_DATA_LOSS,
                           "the index puts '%.200s' in '%.200s', which does not hold it",
                           entry->tensor, name_of(join, part));
    }
    return TD_OK;
}

static td_status concatenate(shard_join *join, td_arena *arena, td_safetensors *contents) {
    const td_safetensors *end = join->parts + join->index->shards.count;
    size_t metadata_count = 0;
    for (const td_safetensors *part = join->parts; part < end; part++)
        metadata_count += part->metadata_count;
    td_variable_desc *tensors =
        td_arena_alloc(arena, join->part_by_tensor.count, sizeof *tensors, join->error);
    td_metadata *metadata = td_arena_alloc(arena, metadata_count, sizeof *metadata, join->error);
    if (!tensors || !metadata)
        return TD_RESOURCE_EXHAUSTED;

    *contents = (td_safetensors){.tensors = tensors, .metadata = metadata};
    for (const td_safetensors *part = join->parts; part < end; part++) {
        for (size_t i = 0; i < part->tensor_count; i++)
            tensors[contents->tensor_count++] = part->tensors[i];
        for (size_t i = 0; i < part->metadata_count; i++) {
            if (td_map_get(&join->keys, part->metadata[i].key))
                continue;
            metadata[contents->metadata_count++] = part->metadata[i];
            TD_TRY(td_map_put(&join->keys, part->metadata[i].key, join, join->error));
        }
    }
    return TD_OK;
}

td_status td_shards_join(const td_shard_index *index, const td_chunk *files, td_arena *arena,
                         td_safetensors *contents, td_error *error) {
    td_safetensors *parts = td_arena_alloc(arena, index->shards.count, sizeof *parts, error);
    if (!parts)
        return TD_RESOURCE_EXHAUSTED;
    shard_join join = {index, parts, {arena->account}, {arena->account}, error};
    td_status status = TD_OK;
    for (size_t i = 0; i < index->shards.count && status == TD_OK; i++)
        status = parse_shard(&join, files[i], arena, &parts[i]);
    if (status == TD_OK)
        status = check_entries(&join);
    if (status == TD_OK)
        status = concatenate(&join, arena, contents);
    td_map_clear(&join.part_by_tensor);
    td_map_clear(&join.keys);
    return status;
}
