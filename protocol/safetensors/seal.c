/* Safetensors has no checksum or version of its own, so the files that tensord saves are sealed
 * with two keys of metadata, which other readers ignore:
 *
 *     tensord.format     the version of what tensord puts in the file
 *     tensord.checksum   the sum of an XXH3 hash of each tensor (name, dtype, shape and elements)
 *                        and of each other key with its value
 *
 * A sum does not depend on the order, so a tool may rewrite the file without breaking the seal. The
 * checksum is verified before the version, and is computed in the same way in every version. That
 * is how a newer file is told from a damaged one. A seal detects accidents, not tampering. */
#include "protocol/safetensors/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#define FORMAT_KEY TD_METADATA_PREFIX "format"
#define CHECKSUM_KEY TD_METADATA_PREFIX "checksum"
#define FORMAT "1"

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

td_status td_safetensors_seal(td_safetensors *contents, td_arena *arena, td_error *error) {
    td_metadata *list = td_arena_alloc(arena, contents->metadata_count + 2, sizeof *list, error);
    checksum_text *checksum = td_arena_alloc(arena, 1, sizeof *checksum, error);
    if (!list || !checksum)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < contents->metadata_count; i++)
        list[i] = contents->metadata[i];
    contents->metadata = list;
    list[contents->metadata_count++] = (td_metadata){FORMAT_KEY, FORMAT};
    *checksum = checksum_of(contents);
    list[contents->metadata_count++] = (td_metadata){CHECKSUM_KEY, checksum->text};
    return TD_OK;
}

td_status td_safetensors_verify(const td_safetensors *contents, td_error *error) {
    const char *format = td_safetensors_metadata(contents, FORMAT_KEY);
    const char *checksum = td_safetensors_metadata(contents, CHECKSUM_KEY);
    if (!format && !checksum)
        return TD_OK;
    if (!format || !checksum || strcmp(checksum, checksum_of(contents).text) != 0)
        return TD_FAIL(error, TD_DATA_LOSS, "the contents do not match their checksum");
    if (strcmp(format, FORMAT) != 0)
        return TD_FAIL(error, TD_UNSUPPORTED,
                       "the file is in format %s, and this server reads format " FORMAT, format);
    return TD_OK;
}
