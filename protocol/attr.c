#include "protocol/attr.h"

#include <assert.h>
#include <string.h>

const char *td_attr_type_name(td_attr_type type) {
    static const char *const names[] = {
        [TD_ATTR_ABSENT] = "absent",
        [TD_ATTR_INT] = "an integer",
        [TD_ATTR_FLOAT] = "a float",
        [TD_ATTR_STRING] = "a string",
        [TD_ATTR_INTS] = "a list of integers",
        [TD_ATTR_FLOATS] = "a list of floats",
        [TD_ATTR_STRINGS] = "a list of strings",
        [TD_ATTR_TENSOR] = "a tensor",
        [TD_ATTR_GRAPH] = "a graph",
    };
    return names[type];
}

static bool has_name(const td_attr *attr, const char *name) {
    return attr->name[0] == name[0] && strcmp(attr->name, name) == 0;
}

const td_attr *td_attr_find(const td_attr *attrs, const char *name) {
    for (; attrs && attrs->name; attrs++)
        if (attrs->type != TD_ATTR_ABSENT && has_name(attrs, name))
            return attrs;
    return NULL;
}

int64_t td_attr_int_or(const td_attr *attrs, const char *name, int64_t otherwise) {
    const td_attr *attr = td_attr_find(attrs, name);
    return attr && attr->type == TD_ATTR_INT ? attr->integer : otherwise;
}

static bool declares(const td_attr *end, const char *name) {
    for (size_t i = 0; i < end->declared.count; i++)
        if (has_name(&end->declared.specs[i].attr, name))
            return true;
    return false;
}

const td_attr *td_attr_get(const td_attr *attrs, const char *name) {
    assert(attrs && "the op has no attributes, or a kernel reads one as it runs");
    for (; attrs->name; attrs++)
        if (has_name(attrs, name))
            return attrs;
    assert(declares(attrs, name) && "the op declares no such attribute, or the list is unchecked");
    return NULL;
}

static const td_attr *get_typed(const td_attr *attrs, const char *name, td_attr_type type) {
    const td_attr *attr = td_attr_get(attrs, name);
    assert((!attr || attr->type == type) && "the attribute has another type");
    return attr;
}

int64_t td_attr_int(const td_attr *attrs, const char *name) {
    const td_attr *attr = get_typed(attrs, name, TD_ATTR_INT);
    return attr ? attr->integer : 0;
}

double td_attr_float(const td_attr *attrs, const char *name) {
    const td_attr *attr = get_typed(attrs, name, TD_ATTR_FLOAT);
    return attr ? attr->real : 0;
}

const char *td_attr_string(const td_attr *attrs, const char *name) {
    const td_attr *attr = get_typed(attrs, name, TD_ATTR_STRING);
    return attr ? attr->string : "";
}

bool td_attr_is(const td_attr *attrs, const char *name, const char *string) {
    return strcmp(td_attr_string(attrs, name), string) == 0;
}

td_ints td_attr_ints(const td_attr *attrs, const char *name) {
    const td_attr *attr = get_typed(attrs, name, TD_ATTR_INTS);
    return attr ? attr->ints : (td_ints){0};
}

td_floats td_attr_floats(const td_attr *attrs, const char *name) {
    const td_attr *attr = get_typed(attrs, name, TD_ATTR_FLOATS);
    return attr ? attr->floats : (td_floats){0};
}

td_strings td_attr_strings(const td_attr *attrs, const char *name) {
    const td_attr *attr = get_typed(attrs, name, TD_ATTR_STRINGS);
    return attr ? attr->strings : (td_strings){0};
}
