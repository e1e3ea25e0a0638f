/* A MessagePack message as a tree of objects, and checked access to its maps. Objects belong to
 * the td_message that they were scanned into.
 *
 * Some languages cannot say which of two types they mean, so the checks take a whole float for an
 * integer (JavaScript), and an empty list for a map (Lua). Read a checked integer with
 * td_object_integer, never from the union. */
#pragma once

#include "protocol/base/arena.h"

#include <string.h>

typedef enum {
    TD_OBJECT_NIL,
    TD_OBJECT_BOOLEAN,
    TD_OBJECT_INTEGER,
    TD_OBJECT_UNSIGNED, /* an integer past INT64_MAX */
    TD_OBJECT_REAL,
    TD_OBJECT_STRING,
    TD_OBJECT_BINARY,
    TD_OBJECT_LIST,
    TD_OBJECT_MAP,
    TD_OBJECT_EXTENSION, /* which no field accepts */
} td_object_type;

typedef struct td_object {
    td_object_type type;
    uint32_t count; /* of bytes, items or pairs */
    union {
        bool boolean;
        int64_t integer;
        uint64_t unsigned_integer;
        double real;
        const char *bytes;             /* of a string or binary: aligned, and followed by a NUL */
        const struct td_object *items; /* of a map: keys and values by turns */
    };
} td_object;

static inline const td_object *td_object_key(const td_object *map, size_t pair) {
    return &map->items[2 * pair];
}

static inline const td_object *td_object_value(const td_object *map, size_t pair) {
    return &map->items[(2 * pair) + 1];
}

/* A string or a binary: the protocol takes either for the other. */
static inline bool td_object_has_bytes(const td_object *object) {
    return object->type == TD_OBJECT_STRING || object->type == TD_OBJECT_BINARY;
}

/* Always inline, so that a literal key is compared as a word or two of a known length. */
#define TD_KEYED __attribute__((always_inline)) static inline

/* These accept NULL, which stands for an absent object. */
static inline size_t td_object_count(const td_object *object) {
    return object ? object->count : 0;
}

TD_KEYED bool td_object_is(const td_object *object, const char *string) {
    return object && object->count == strlen(string) && td_object_has_bytes(object) &&
           memcmp(object->bytes, string, strlen(string)) == 0;
}

/* NULL when `map` is no map, or the key is absent or nil. */
TD_KEYED const td_object *td_object_get(const td_object *map, const char *key) {
    if (!map || map->type != TD_OBJECT_MAP)
        return NULL;
    const td_object *pair = map->items;
    for (uint32_t left = map->count; left > 0; left--, pair += 2)
        if (td_object_is(&pair[0], key))
            return pair[1].type == TD_OBJECT_NIL ? NULL : &pair[1];
    return NULL;
}

/* The value of an integer or a float. */
double td_object_number(const td_object *object);

/* Whether it is a whole float below 2^53 in size. A larger one may be a rounded integer. */
bool td_object_is_exact_whole(const td_object *object);

/* Whether TD_FIELD_INTEGER accepts it. */
static inline bool td_object_is_integer(const td_object *object) {
    return object->type == TD_OBJECT_INTEGER || td_object_is_exact_whole(object);
}

/* The value of such an object. */
static inline int64_t td_object_integer(const td_object *object) {
    return object->type == TD_OBJECT_REAL ? (int64_t)object->real : object->integer;
}

static inline bool td_object_is_empty_list(const td_object *object) {
    return object->type == TD_OBJECT_LIST && object->count == 0;
}

/* Whether TD_FIELD_MAP accepts it, whatever its keys. */
static inline bool td_object_is_map(const td_object *object) {
    return object->type == TD_OBJECT_MAP || td_object_is_empty_list(object);
}

/* An entry of a map whose fields were checked, or what stands in for an absent one. */
TD_KEYED bool td_get_boolean(const td_object *map, const char *key, bool otherwise) {
    const td_object *value = td_object_get(map, key);
    return value ? value->boolean : otherwise;
}

TD_KEYED int64_t td_get_integer(const td_object *map, const char *key, int64_t otherwise) {
    const td_object *value = td_object_get(map, key);
    return value ? td_object_integer(value) : otherwise;
}

TD_KEYED double td_get_number(const td_object *map, const char *key, double otherwise) {
    const td_object *value = td_object_get(map, key);
    return value ? td_object_number(value) : otherwise;
}

TD_KEYED const char *td_get_string(const td_object *map, const char *key, const char *otherwise) {
    const td_object *value = td_object_get(map, key);
    return value ? value->bytes : otherwise;
}

typedef enum {
    TD_FIELD_ANY,
    TD_FIELD_BOOLEAN,
    TD_FIELD_INTEGER,
    TD_FIELD_NUMBER, /* an integer or a float */
    TD_FIELD_STRING, /* UTF-8 without a NUL, so that `bytes` is a C string */
    TD_FIELD_BYTES,
    TD_FIELD_LIST,
    TD_FIELD_STRINGS,  /* a list of those */
    TD_FIELD_INTEGERS, /* likewise */
    TD_FIELD_MAP,      /* with strings for keys */
} td_field_type;

/* A list of fields ends at one without a name, and has at most 64. */
typedef struct {
    const char *name;
    td_field_type type;
    bool required;
} td_field;

/* Fails with TD_INVALID_TYPE, in a message that calls the object `what`. */
TD_MUST_USE td_status td_object_check(const td_object *object, td_field_type type, const char *what,
                                      td_error *error);

/* Checks that `map` is one, that its keys are among `fields` and do not repeat, and that its values
 * are nil or have their field's type. NULL is an empty map. `what` is such as "a node". */
TD_MUST_USE td_status td_object_check_fields(const td_object *map, const td_field *fields,
                                             const char *what, td_error *error);

/* The items of a checked TD_FIELD_STRINGS or TD_FIELD_INTEGERS, as an array in the arena; NULL when
 * that is full. */
TD_MUST_USE const char **td_object_strings(const td_object *list, td_arena *arena, td_error *error);
TD_MUST_USE int64_t *td_object_integers(const td_object *list, td_arena *arena, td_error *error);
