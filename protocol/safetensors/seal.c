/* Safetensors has no checksum or version of its own, so the files that tensord saves are sealed
 * with two keys of metadata, which other readers ignore:
 *
 *     tensord.format     the version of what tensord puts in the file
 *     tensord.checksum   the sum of an XXH3 hash of each tensor (name, dtype, shape and elements)
 *                        and of each other key with its value
 *
 * A sum does not depend on the order, so a tool may rewrite the file without breaking the seal. The
 * checksum is verified before the version, and is computed in the same way in every version. That
 * is how a newer file is told from a damaged one. A seal detects accidents, not tampering.
 *
 * Safetensors has no 4-bit integers either. Such a tensor is stored as a vector of its bytes, and
 * the key tensord.type.NAME has its dtype and sizes, as in "int4 2 3". Only a file that has one is
 * in format 2, so that a server which knows format 1 still reads the others.
 *
 * Likewise, only a file with a key tensord.frozen.NAME is in format 3. It lacks that tensor on
 * purpose, which a server that knows format 2 would take for another kind of gap. */
#include "protocol/safetensors/safetensors.h"

#include "protocol/base/map.h"
#include "protocol/base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define FORMAT_KEY TD_METADATA_PREFIX "format"
#define CHECKSUM_KEY TD_METADATA_PREFIX "checksum"
#define TYPE_PREFIX TD_METADATA_PREFIX "type."
#define PLAIN_FORMAT "1"
#define NIBBLE_FORMAT "2"
#define FROZEN_FORMAT "3"

typedef struct {
    char text[sizeof "xxh3:" + 16];
} checksum_text;

static uint64_t hash_string(const char *text, uint64_t seed) {
    return XXH3_64bits_withSeed(text, strlen(text), seed);
}

static uint64_t hash_tensor(const td_variable_desc *tensor) {
    const td_literal *value = &tensor->value;
    uint64_t hash = hash_string(td_dtype_name(value->dtype), hash_string(tensor->name, 0));
    hash =
        XXH3_64bits_withSeed(value->shape.sizes, (size_t)value->shape.rank * sizeof(int64_t), hash);
    return XXH3_64bits_withSeed(value->data, value->bytes, hash);
}

static checksum_text checksum_of(const td_safetensors *contents) {
    uint64_t sum = 0;
    for (size_t i = 0; i < contents->tensor_count; i++)
        sum += hash_tensor(&contents->tensors[i]);
    for (size_t i = 0; i < contents->metadata_count; i++) {
        const td_metadata *entry = &contents->metadata[i];
        if (strcmp(entry->key, CHECKSUM_KEY) != 0)
            sum += hash_string(entry->value, hash_string(entry->key, 0));
    }
    checksum_text checksum;
    (void)snprintf(checksum.text, sizeof checksum.text, "xxh3:%016" PRIx64, sum);
    return checksum;
}

const char *td_safetensors_type_text(td_dtype dtype, const td_shape *shape, td_arena *arena,
                                     td_error *error) {
    const char *text = td_dtype_name(dtype);
    for (int axis = 0; text && axis < shape->rank; axis++)
        text = td_arena_printf(arena, error, "%s %" PRId64, text, shape->sizes[axis]);
    return text;
}

static td_status store_as_bytes(td_variable_desc *tensor, td_metadata *type, td_arena *arena,
                                td_error *error) {
    td_literal *value = &tensor->value;
    type->key = td_arena_printf(arena, error, TYPE_PREFIX "%s", tensor->name);
    type->value = td_safetensors_type_text(value->dtype, &value->shape, arena, error);
    value->dtype = TD_UINT8;
    value->shape = TD_SHAPE((int64_t)value->bytes);
    return type->key && type->value ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

td_status td_safetensors_seal(td_safetensors *contents, td_arena *arena, td_error *error) {
    size_t count = contents->tensor_count;
    td_variable_desc *tensors =
        td_arena_copy(arena, contents->tensors, count, sizeof *tensors, error);
    td_metadata *list =
        td_arena_alloc(arena, contents->metadata_count + count + 2, sizeof *list, error);
    checksum_text *checksum = td_arena_alloc(arena, 1, sizeof *checksum, error);
    if (!tensors || !list || !checksum)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < contents->metadata_count; i++)
        list[i] = contents->metadata[i];
    contents->tensors = tensors;
    contents->metadata = list;
    const char *format = PLAIN_FORMAT;
    for (size_t i = 0; i < count; i++)
        if (td_dtype_in(tensors[i].value.dtype, TD_NIBBLES)) {
            TD_TRY(store_as_bytes(&tensors[i], &list[contents->metadata_count++], arena, error));
            format = NIBBLE_FORMAT;
        }
    for (size_t i = 0; i < contents->metadata_count; i++)
        if (td_starts_with(list[i].key, TD_FROZEN_PREFIX))
            format = FROZEN_FORMAT;
    list[contents->metadata_count++] = (td_metadata){FORMAT_KEY, format};
    *checksum = checksum_of(contents);
    list[contents->metadata_count++] = (td_metadata){CHECKSUM_KEY, checksum->text};
    return TD_OK;
}

/* False unless the text is a 4-bit type that fits the bytes. */
static bool restore_type(td_literal *value, const char *type, td_error *error) {
    size_t name_length = strcspn(type, " ");
    value->dtype = td_dtype_from_name(type, name_length);
    value->shape = (td_shape){0};
    char *rest = (char *)type + name_length;
    while (*rest == ' ')
        if (td_shape_append(&value->shape, strtoll(rest + 1, &rest, 10), error) != TD_OK)
            return false;
    return !*rest && td_dtype_in(value->dtype, TD_NIBBLES) &&
           td_literal_check(value, error) == TD_OK;
}

/* `types` starts empty, and is filled with the text for each tensor's name. */
static td_status restore_types(td_safetensors *contents, td_map *types, td_arena *arena,
                               td_error *error) {
    for (size_t i = 0; i < contents->metadata_count; i++) {
        const td_metadata *entry = &contents->metadata[i];
        if (td_starts_with(entry->key, TYPE_PREFIX))
            TD_TRY(
                td_map_put(types, entry->key + strlen(TYPE_PREFIX), (void *)entry->value, error));
    }
    td_variable_desc *tensors =
        td_arena_copy(arena, contents->tensors, contents->tensor_count, sizeof *tensors, error);
    if (!tensors)
        return TD_RESOURCE_EXHAUSTED;
    contents->tensors = tensors;
    for (size_t i = 0; i < contents->tensor_count; i++) {
        const char *type = td_map_get(types, tensors[i].name);
        if (type && !restore_type(&tensors[i].value, type, error))
            return TD_FAIL(error, TD_DATA_LOSS, "tensor '%s' cannot have the type \"%.100s\"",
                           tensors[i].name, type);
    }
    return TD_OK;
}

td_status td_safetensors_unseal(td_safetensors *contents, td_arena *arena, td_error *error) {
    const char *format = td_safetensors_metadata(contents, FORMAT_KEY);
    const char *checksum = td_safetensors_metadata(contents, CHECKSUM_KEY);
    if (!format && !checksum)
        return TD_OK;
    if (!format || !checksum || strcmp(checksum, checksum_of(contents).text) != 0)
        return TD_FAIL(error, TD_DATA_LOSS, "the contents do not match their checksum");
    if (strcmp(format, PLAIN_FORMAT) == 0)
        return TD_OK;
    if (strcmp(format, NIBBLE_FORMAT) != 0 && strcmp(format, FROZEN_FORMAT) != 0)
        return TD_FAIL(
            error, TD_UNSUPPORTED,
            "the file is in format %s, and this server reads formats up to " FROZEN_FORMAT, format);
    td_map types = {.account = arena->account};
    td_status status = restore_types(contents, &types, arena, error);
    td_map_clear(&types);
    return status;
}
