#include "protocol/msgpack/object.h"

#include <math.h>

double td_object_number(const td_object *object) {
    if (object->type == TD_OBJECT_UNSIGNED)
        return (double)object->unsigned_integer;
    return object->type == TD_OBJECT_INTEGER ? (double)object->integer : object->real;
}

static bool is_whole_float(const td_object *object) {
    return object->type == TD_OBJECT_REAL && isfinite(object->real) &&
           object->real == trunc(object->real);
}

bool td_object_is_exact_whole(const td_object *object) {
    return is_whole_float(object) && fabs(object->real) < 0x1p53;
}

#define IS(type) (1U << TD_OBJECT_##type)

static const struct {
    const char *name;
    unsigned accepts;
} field_types[] = {
    [TD_FIELD_ANY] = {"a plain object", ~IS(EXTENSION)},
    [TD_FIELD_BOOLEAN] = {"a boolean", IS(BOOLEAN)},
    [TD_FIELD_INTEGER] = {"an integer", IS(INTEGER)},
    [TD_FIELD_NUMBER] = {"a number", IS(INTEGER) | IS(UNSIGNED) | IS(REAL)},
    [TD_FIELD_STRING] = {"a string", IS(STRING) | IS(BINARY)},
    [TD_FIELD_BYTES] = {"bytes", IS(STRING) | IS(BINARY)},
    [TD_FIELD_LIST] = {"a list", IS(LIST)},
    [TD_FIELD_STRINGS] = {"a list of strings", IS(LIST)},
    [TD_FIELD_INTEGERS] = {"a list of integers", IS(LIST)},
    [TD_FIELD_MAP] = {"a map", IS(MAP)},
};

static const char *const object_types[] = {
    [TD_OBJECT_NIL] = "nil",
    [TD_OBJECT_BOOLEAN] = "a boolean",
    [TD_OBJECT_INTEGER] = "an integer",
    [TD_OBJECT_UNSIGNED] = "one past 2^63 - 1",
    [TD_OBJECT_REAL] = "a float",
    [TD_OBJECT_STRING] = "a string",
    [TD_OBJECT_BINARY] = "bytes",
    [TD_OBJECT_LIST] = "a list",
    [TD_OBJECT_MAP] = "a map",
    [TD_OBJECT_EXTENSION] = "an extension type",
};

static inline bool is_ascii_without_nul(const td_object *object) {
    size_t length = 0;
    while ((signed char)object->bytes[length] > 0)
        length++;
    return length == object->count;
}

/* For an object whose type is not its field's. Some are accepted all the same; see object.h. */
TD_COLD static td_status check_other_type(const td_object *object, td_field_type type,
                                          const char *what, td_error *error, const char *part) {
    if (type == TD_FIELD_MAP && td_object_is_map(object))
        return TD_OK;
    if (type == TD_FIELD_INTEGER && td_object_is_integer(object))
        return TD_OK;
    if (type == TD_FIELD_INTEGER && is_whole_float(object))
        return TD_FAIL(error, TD_INVALID_TYPE,
                       "%s%s must be an integer, not a float of 2^53 or more, which may have been "
                       "rounded",
                       part, what);
    return TD_FAIL(error, TD_INVALID_TYPE, "%s%s must be %s, not %s", part, what,
                   field_types[type].name, object_types[object->type]);
}

TD_OUT_OF_LINE static td_status check_unicode(const td_object *object, const char *what,
                                              td_error *error, const char *part) {
    if (strlen(object->bytes) == object->count && td_is_utf8(object->bytes))
        return TD_OK;
    return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s%s must be UTF-8 without a NUL", part, what);
}

static inline td_status check_one(const td_object *object, td_field_type type, const char *part,
                                  const char *what, td_error *error) {
    if (!(field_types[type].accepts & (1U << object->type)))
        return check_other_type(object, type, what, error, part);
    if (type == TD_FIELD_STRING && !is_ascii_without_nul(object))
        return check_unicode(object, what, error, part);
    return TD_OK;
}

TD_OUT_OF_LINE static td_status check_with_items(const td_object *object, td_field_type type,
                                                 const char *what, td_error *error) {
    TD_TRY(check_one(object, type, "", what, error));
    for (size_t i = 0; i < object->count; i++)
        if (type == TD_FIELD_MAP)
            TD_TRY(check_one(td_object_key(object, i), TD_FIELD_STRING, "a key of ", what, error));
        else if (type == TD_FIELD_STRINGS)
            TD_TRY(check_one(&object->items[i], TD_FIELD_STRING, "an item of ", what, error));
        else
            TD_TRY(check_one(&object->items[i], TD_FIELD_INTEGER, "an item of ", what, error));
    return TD_OK;
}

static inline td_status check(const td_object *object, td_field_type type, const char *what,
                              td_error *error) {
    bool has_typed_items =
        type == TD_FIELD_MAP || type == TD_FIELD_STRINGS || type == TD_FIELD_INTEGERS;
    return has_typed_items ? check_with_items(object, type, what, error)
                           : check_one(object, type, "", what, error);
}

td_status td_object_check(const td_object *object, td_field_type type, const char *what,
                          td_error *error) {
    return check(object, type, what, error);
}

/* Compares in place of strcmp, since most names differ from the key in their first byte. */
static const td_field *find_field(const td_field *fields, const td_object *key) {
    if (!td_object_has_bytes(key))
        return NULL;
    for (const td_field *field = fields; field->name; field++)
        for (size_t i = 0; field->name[i] == key->bytes[i]; i++)
            if (!field->name[i])
                return i == key->count ? field : NULL;
    return NULL;
}

TD_COLD static td_status refuse_key(const td_object *key, const td_field *fields, const char *what,
                                    td_error *error) {
    TD_TRY(check_one(key, TD_FIELD_STRING, "a key of ", what, error));
    td_error_set(error, "%s has no \"%.200s\"; it takes %s", what, key->bytes,
                 fields->name ? "" : "nothing");
    for (const td_field *field = fields; field->name; field++)
        td_error_append(error, "%s%s", field == fields ? "" : ", ", field->name);
    return TD_INVALID_ARGUMENT;
}

td_status td_object_check_fields(const td_object *map, const td_field *fields, const char *what,
                                 td_error *error) {
    if (map)
        TD_TRY(check_one(map, TD_FIELD_MAP, "", what, error));
    uint64_t seen = 0, given = 0; /* a bit for each field: it is there, and it is not nil */
    for (size_t pair = 0; pair < td_object_count(map); pair++) {
        const td_object *key = td_object_key(map, pair), *value = td_object_value(map, pair);
        const td_field *field = find_field(fields, key);
        if (!field)
            return refuse_key(key, fields, what, error);
        uint64_t bit = (uint64_t)1 << (field - fields);
        if (seen & bit)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s has %s twice", what, field->name);
        seen |= bit;
        if (value->type == TD_OBJECT_NIL)
            continue;
        given |= bit;
        TD_TRY(check(value, field->type, field->name, error));
    }
    for (const td_field *field = fields; field->name; field++, given >>= 1)
        if (field->required && !(given & 1))
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s needs %s", what, field->name);
    return TD_OK;
}

const char **td_object_strings(const td_object *list, td_arena *arena, td_error *error) {
    const char **strings = td_arena_alloc(arena, td_object_count(list), sizeof *strings, error);
    for (size_t i = 0; strings && i < td_object_count(list); i++)
        strings[i] = list->items[i].bytes;
    return strings;
}

int64_t *td_object_integers(const td_object *list, td_arena *arena, td_error *error) {
    int64_t *integers = td_arena_alloc(arena, td_object_count(list), sizeof *integers, error);
    for (size_t i = 0; integers && i < td_object_count(list); i++)
        integers[i] = td_object_integer(&list->items[i]);
    return integers;
}
