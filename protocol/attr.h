/* A node's attributes, as plain data that owns nothing. */
#pragma once

#include "protocol/literal.h"

typedef enum {
    TD_ATTR_ABSENT,
    TD_ATTR_INT,
    TD_ATTR_FLOAT,
    TD_ATTR_STRING,
    TD_ATTR_INTS, /* also an empty list, of any type, until it is checked against a schema */
    TD_ATTR_FLOATS,
    TD_ATTR_STRINGS,
    TD_ATTR_TENSOR,
    TD_ATTR_GRAPH,
} td_attr_type;

typedef struct {
    const double *items;
    size_t count;
} td_floats;

typedef struct {
    const char *const *items;
    size_t count;
} td_strings;

/* A list of attributes ends at one without a name. NULL is an empty list. */
typedef struct {
    const char *name;
    td_attr_type type;
    union {
        int64_t integer;
        double real;
        const char *string;
        td_ints ints;
        td_floats floats;
        td_strings strings;
        const td_literal *literal;
        const struct td_graph_desc *graph;
    };
    void *loaded; /* the engine's form of the literal, graph or function, once it has one */
} td_attr;

/* TD_ATTRS(TD_INT("axis", 1), TD_INTS("perm", perm, 3)) is a list with automatic storage. */
#define TD_ATTRS(...) ((const td_attr[]){__VA_ARGS__, {0}})
// clang-format off
#define TD_INT(key, value) {.name = (key), .type = TD_ATTR_INT, .integer = (value)}
#define TD_FLOAT(key, value) {.name = (key), .type = TD_ATTR_FLOAT, .real = (value)}
#define TD_STRING(key, value) {.name = (key), .type = TD_ATTR_STRING, .string = (value)}
#define TD_INTS(key, list, n) {.name = (key), .type = TD_ATTR_INTS, .ints = {(list), (size_t)(n)}}
#define TD_REALS(key, list, n)                                                                     \
    {.name = (key), .type = TD_ATTR_FLOATS, .floats = {(list), (size_t)(n)}}
// clang-format on

/* "an integer", "a list of floats" and so on, for messages. */
const char *td_attr_type_name(td_attr_type type);

/* NULL when the attribute is absent. */
const td_attr *td_attr_find(const td_attr *attrs, const char *name);

/* For a list that was checked against a schema, which fixes the types and fills in the defaults.
 * An absent attribute reads as 0, "" or an empty list. */
int64_t td_attr_int(const td_attr *attrs, const char *name);
double td_attr_float(const td_attr *attrs, const char *name);
const char *td_attr_string(const td_attr *attrs, const char *name);
bool td_attr_is(const td_attr *attrs, const char *name, const char *string);
td_ints td_attr_ints(const td_attr *attrs, const char *name);
td_floats td_attr_floats(const td_attr *attrs, const char *name);
td_strings td_attr_strings(const td_attr *attrs, const char *name);
