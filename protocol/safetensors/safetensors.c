/* A safetensors file has three parts:
 *
 *     | N, in 8 little-endian bytes | a header of N bytes of JSON | the tensors' elements |
 *
 * The header maps each tensor's name to its "dtype", "shape" and "data_offsets", which count from
 * the end of the header. The name "__metadata__" has a map of strings instead. The tensors must
 * cover the last part exactly, without gaps or overlaps. Elements are never copied here: parsing
 * points into the file, and encoding points at the tensors. */
#include "protocol/safetensors/safetensors.h"

#include "protocol/safetensors/json.h"

#include <stdlib.h>
#include <string.h>

#define METADATA_KEY "__metadata__"
#define LENGTH_BYTES sizeof(uint64_t)
#define LONGEST_VALID_HEADER 100000000 /* which the format allows */

#define DAMAGED(error, ...) TD_FAIL(error, TD_DATA_LOSS, __VA_ARGS__)

static const char *const dtype_names[TD_DTYPE_COUNT] = {
    [TD_BOOL] = "BOOL",   [TD_INT8] = "I8",     [TD_INT16] = "I16",     [TD_INT32] = "I32",
    [TD_INT64] = "I64",   [TD_UINT8] = "U8",    [TD_UINT16] = "U16",    [TD_UINT32] = "U32",
    [TD_UINT64] = "U64",  [TD_FLOAT16] = "F16", [TD_BFLOAT16] = "BF16", [TD_FLOAT32] = "F32",
    [TD_FLOAT64] = "F64",
};

/* Dtypes that the format has and tensord lacks. */
static const char *const unsupported_dtypes[] = {"F4",          "F6_E2M3",     "F6_E3M2",
                                                 "F8_E4M3",     "F8_E4M3FNUZ", "F8_E5M2",
                                                 "F8_E5M2FNUZ", "F8_E8M0",     "C64"};

static td_status parse_dtype(const char *name, td_dtype *dtype, td_error *error) {
    if (!name)
        return DAMAGED(error, "its dtype is not a name");
    for (*dtype = TD_BOOL; *dtype < TD_DTYPE_COUNT; (*dtype)++)
        if (dtype_names[*dtype] && strcmp(name, dtype_names[*dtype]) == 0)
            return TD_OK;
    for (size_t i = 0; i < TD_COUNT_OF(unsupported_dtypes); i++)
        if (strcmp(name, unsupported_dtypes[i]) == 0)
            return TD_FAIL(error, TD_UNSUPPORTED, "the dtype %s is not supported", name);
    return DAMAGED(error, "'%s' is no dtype", name);
}

static td_status parse_shape(const json_t *sizes, td_shape *shape, td_error *error) {
    if (!json_is_array(sizes))
        return DAMAGED(error, "its shape is not a list");
    bool is_empty = false;
    for (size_t axis = 0; axis < json_array_size(sizes); axis++) {
        const json_t *size = json_array_get(sizes, axis);
        if (!json_is_integer(size) || json_integer_value(size) < 0)
            return DAMAGED(error, "a size is not a whole number");
        is_empty |= json_integer_value(size) == 0;
        if (td_shape_append(shape, json_integer_value(size), error) != TD_OK)
            return TD_UNSUPPORTED;
    }
    if (td_shape_check(shape, error) == TD_OK)
        return TD_OK;
    /* No file can hold that many elements, but an empty tensor may have any other sizes. */
    return is_empty ? TD_UNSUPPORTED : TD_DATA_LOSS;
}

static td_status parse_tensor(json_t *entry, td_chunk elements, td_literal *tensor,
                              td_error *error) {
    json_t *dtype = NULL, *shape = NULL;
    json_int_t begin = 0, end = 0;
    json_error_t fault;
    if (json_unpack_ex(entry, &fault, 0, "{s:o, s:o, s:[II!]}", "dtype", &dtype, "shape", &shape,
                       "data_offsets", &begin, &end) != 0)
        return DAMAGED(error, "%s", fault.text);
    TD_TRY(parse_dtype(td_json_name(dtype), &tensor->dtype, error));
    TD_TRY(parse_shape(shape, &tensor->shape, error));
    if (begin < 0 || end < begin || (size_t)end > elements.bytes)
        return DAMAGED(error, "its offsets %lld to %lld lie outside the %zu bytes of data", begin,
                       end, elements.bytes);
    tensor->data = (const char *)elements.data + begin;
    tensor->bytes = (size_t)(end - begin);
    return td_literal_check(tensor, error) == TD_OK ? TD_OK : TD_DATA_LOSS;
}

static const char *copy_string(td_arena *arena, const char *text, td_error *error) {
    return td_arena_string(arena, text, strlen(text), error);
}

static td_status parse_metadata(json_t *object, td_arena *arena, td_safetensors *contents,
                                td_error *error) {
    if (!json_is_object(object))
        return json_is_null(object) ? TD_OK : DAMAGED(error, "the metadata is not a map");
    td_metadata *list = td_arena_alloc(arena, json_object_size(object), sizeof *list, error);
    if (!list)
        return TD_RESOURCE_EXHAUSTED;
    contents->metadata = list;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        if (!json_is_string(value))
            return DAMAGED(error, "the metadata '%s' is not a string", key);
        td_metadata *entry = &list[contents->metadata_count++];
        entry->key = copy_string(arena, key, error);
        entry->value_bytes = json_string_length(value);
        entry->value = td_arena_string(arena, json_string_value(value), entry->value_bytes, error);
        if (!entry->key || !entry->value)
            return TD_RESOURCE_EXHAUSTED;
    }
    return TD_OK;
}

static int compare_offsets(const void *a, const void *b) {
    const td_literal *first = &((const td_variable_desc *)a)->value;
    const td_literal *second = &((const td_variable_desc *)b)->value;
    if (first->data != second->data)
        return first->data < second->data ? -1 : 1;
    return (first->bytes > second->bytes) - (first->bytes < second->bytes);
}

/* The format allows no overlap, which would let a small file stand for a great many elements. */
static td_status check_coverage(td_variable_desc *tensors, size_t count, td_chunk elements,
                                td_error *error) {
    qsort(tensors, count, sizeof *tensors, compare_offsets);
    size_t covered = 0;
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].value.data != (const char *)elements.data + covered)
            return DAMAGED(error, "tensor '%s' does not start where the one before it ends",
                           tensors[i].name);
        covered += tensors[i].value.bytes;
    }
    if (covered != elements.bytes)
        return DAMAGED(error, "%zu bytes follow the last tensor", elements.bytes - covered);
    return TD_OK;
}

static td_status parse_header(json_t *header, td_chunk elements, td_arena *arena,
                              td_safetensors *contents, td_error *error) {
    if (!json_is_object(header))
        return DAMAGED(error, "the header is not a map");
    td_variable_desc *list = td_arena_alloc(arena, json_object_size(header), sizeof *list, error);
    if (!list)
        return TD_RESOURCE_EXHAUSTED;
    contents->tensors = list;
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, METADATA_KEY) == 0) {
            TD_TRY(parse_metadata(entry, arena, contents, error));
            continue;
        }
        td_variable_desc *tensor = &list[contents->tensor_count++];
        tensor->name = copy_string(arena, name, error);
        if (!tensor->name)
            return TD_RESOURCE_EXHAUSTED;
        td_status status = parse_tensor(entry, elements, &tensor->value, error);
        if (status != TD_OK) {
            td_error_prepend(error, "tensor '%s': ", name);
            return status;
        }
    }
    return check_coverage(list, contents->tensor_count, elements, error);
}

static td_status check_header_length(uint64_t length, td_error *error) {
    if (length <= TD_MAX_SAFETENSORS_HEADER)
        return TD_OK;
    return TD_FAIL(error, length > LONGEST_VALID_HEADER ? TD_DATA_LOSS : TD_UNSUPPORTED,
                   "the header is past the limit of %zu bytes", TD_MAX_SAFETENSORS_HEADER);
}

td_status td_safetensors_parse(const void *file, size_t bytes, td_arena *arena,
                               td_safetensors *contents, td_error *error) {
    *contents = (td_safetensors){0};
    uint64_t length = 0;
    if (bytes < LENGTH_BYTES)
        return DAMAGED(error, "%zu bytes are too few for a safetensors file", bytes);
    memcpy(&length, file, LENGTH_BYTES);
    if (length > bytes - LENGTH_BYTES)
        return DAMAGED(error, "the header is longer than the file: it is cut, or is neither "
                              "safetensors nor an index in plain JSON");
    TD_TRY(check_header_length(length, error));
    td_chunk text = {(const char *)file + LENGTH_BYTES, length};
    td_chunk elements = {(const char *)text.data + length, bytes - LENGTH_BYTES - length};
    td_parsed_json header;
    TD_TRY(td_parsed_json_load(text, "the header", arena->account, &header, error));
    td_status status = parse_header(header.root, elements, arena, contents, error);
    td_parsed_json_clear(&header);
    return status;
}

td_status td_safetensors_read_one(int folder, const char *file, const char *tensor, td_arena *arena,
                                  td_chunk *elements, td_error *error) {
    uint64_t length = 0;
    td_chunk text;
    td_parsed_json header;
    TD_TRY(td_file_read_part(folder, file, 0, LENGTH_BYTES, arena, &text, error));
    memcpy(&length, text.data, LENGTH_BYTES);
    TD_TRY(check_header_length(length, error));
    TD_TRY(td_file_read_part(folder, file, LENGTH_BYTES, length, arena, &text, error));
    TD_TRY(td_parsed_json_load(text, "the header", arena->account, &header, error));
    json_int_t begin = 0, end = 0;
    int failure = json_unpack(header.root, "{s:{s:[II!]}}", tensor, "data_offsets", &begin, &end);
    td_parsed_json_clear(&header);
    if (failure || begin < 0 || end < begin)
        return DAMAGED(error, "the header has no place for a tensor '%s'", tensor);
    return td_file_read_part(folder, file, LENGTH_BYTES + length + (size_t)begin,
                             (size_t)(end - begin), arena, elements, error);
}

/* Takes over `value`, which is NULL if it could not be made. */
static td_status add_member(json_t *object, const char *key, json_t *value, td_error *error) {
    if (json_object_get(object, key)) {
        json_decref(value);
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the name '%s' is repeated or reserved", key);
    }
    if (json_object_set_new(object, key, value) != 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "'%s' or its value is not UTF-8", key);
    return TD_OK;
}

static json_t *header_entry(const td_literal *tensor, size_t offset) {
    json_t *shape = json_array();
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        json_array_append_new(shape, json_integer(tensor->shape.sizes[axis]));
    return json_pack("{s:s, s:o, s:[II]}", "dtype", dtype_names[tensor->dtype], "shape", shape,
                     "data_offsets", (json_int_t)offset,
                     (json_int_t)offset + (json_int_t)tensor->bytes);
}

static td_status build_header(const td_safetensors *contents, json_t *header, td_chunk *chunks,
                              td_error *error) {
    json_t *metadata = json_object();
    TD_TRY(add_member(header, METADATA_KEY, metadata, error));
    for (size_t i = 0; i < contents->metadata_count; i++) {
        const td_metadata *entry = &contents->metadata[i];
        TD_TRY(add_member(metadata, entry->key, json_string(entry->value), error));
    }
    /* Wider elements go first, so that a reader who maps the file finds every tensor aligned. */
    size_t offset = 0;
    for (size_t width = sizeof(double); width > 0; width /= 2)
        for (size_t i = 0; i < contents->tensor_count; i++) {
            const td_variable_desc *tensor = &contents->tensors[i];
            if (tensor->value.kind != TD_DENSE)
                return TD_FAIL(error, TD_INVALID_TYPE, "'%s' is %s, and safetensors are dense",
                               tensor->name, td_kind_name(tensor->value.kind));
            if (!dtype_names[tensor->value.dtype])
                return TD_FAIL(error, TD_INVALID_TYPE, "'%s' is %s, which safetensors lack",
                               tensor->name, td_dtype_name(tensor->value.dtype));
            if (td_dtype_size(tensor->value.dtype) != width)
                continue;
            TD_TRY(add_member(header, tensor->name, header_entry(&tensor->value, offset), error));
            *chunks++ = (td_chunk){tensor->value.data, tensor->value.bytes};
            offset += tensor->value.bytes;
        }
    return TD_OK;
}

static td_status print_header(const json_t *header, td_arena *arena, td_chunk *chunk,
                              td_error *error) {
    size_t printed = json_dumpb(header, NULL, 0, JSON_COMPACT);
    uint64_t length = (printed + 7) / 8 * 8;
    if (printed == 0 || length > TD_MAX_SAFETENSORS_HEADER)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED,
                       "the names and metadata do not fit into a header of %zu bytes",
                       TD_MAX_SAFETENSORS_HEADER);
    char *data = td_arena_alloc(arena, LENGTH_BYTES + length, 1, error);
    if (!data)
        return TD_RESOURCE_EXHAUSTED;
    memcpy(data, &length, LENGTH_BYTES);
    memset(data + LENGTH_BYTES, ' ', length);
    json_dumpb(header, data + LENGTH_BYTES, printed, JSON_COMPACT);
    *chunk = (td_chunk){data, LENGTH_BYTES + length};
    return TD_OK;
}

/* The most that Jansson allocates for a header. */
static size_t header_memory_bound(const td_safetensors *contents) {
    enum { PER_ENTRY = 256, PER_TENSOR = 1024, PER_AXIS = 64 };
    size_t bytes = 0;
    for (size_t i = 0; i < contents->metadata_count; i++)
        bytes +=
            PER_ENTRY + strlen(contents->metadata[i].key) + strlen(contents->metadata[i].value);
    for (size_t i = 0; i < contents->tensor_count; i++) {
        const td_variable_desc *tensor = &contents->tensors[i];
        bytes += PER_TENSOR + strlen(tensor->name) + (PER_AXIS * (size_t)tensor->value.shape.rank);
    }
    return bytes;
}

td_status td_safetensors_encode(const td_safetensors *contents, td_arena *arena, td_chunk **chunks,
                                size_t *count, td_error *error) {
    *count = 1 + contents->tensor_count;
    *chunks = td_arena_alloc(arena, *count, sizeof **chunks, error);
    if (!*chunks)
        return TD_RESOURCE_EXHAUSTED;
    size_t charged = header_memory_bound(contents);
    TD_TRY(td_account_charge(arena->account, charged, error));
    json_t *header = json_object();
    td_status status = build_header(contents, header, *chunks + 1, error);
    if (status == TD_OK)
        status = print_header(header, arena, *chunks, error);
    json_decref(header);
    td_json_refund(arena->account, charged);
    return status;
}

const char *td_safetensors_metadata(const td_safetensors *contents, const char *key) {
    for (size_t i = 0; i < contents->metadata_count; i++)
        if (strcmp(contents->metadata[i].key, key) == 0)
            return contents->metadata[i].value;
    return NULL;
}
