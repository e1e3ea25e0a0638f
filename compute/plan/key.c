#include "compute/plan/key.h"

#include "protocol/base/map.h"

#define MOST_NUMBER_BYTES 10

TD_OUT_OF_LINE static bool grow(td_key_writer *writer, size_t more) {
    size_t capacity = 2 * (writer->length + more);
    unsigned char *grown =
        writer->failed ? NULL : td_arena_reserve(writer->arena, capacity, writer->error);
    if (!grown) {
        writer->failed = true;
        return false;
    }
    writer->bytes = memcpy(grown, writer->bytes, writer->length);
    writer->capacity = capacity;
    return true;
}

static bool make_room(td_key_writer *writer, size_t more) {
    return more <= writer->capacity - writer->length || grow(writer, more);
}

/* A varint: seven bits to a byte, with the top bit set in all but the last. */
void td_key_add(td_key_writer *writer, uint64_t number) {
    if (!make_room(writer, MOST_NUMBER_BYTES))
        return;
    for (; number >= 0x80; number >>= 7)
        writer->bytes[writer->length++] = (unsigned char)(number | 0x80);
    writer->bytes[writer->length++] = (unsigned char)number;
}

void td_key_add_bytes(td_key_writer *writer, const void *bytes, size_t length) {
    td_key_add(writer, length);
    if (length == 0 || !make_room(writer, length))
        return;
    memcpy(writer->bytes + writer->length, bytes, length);
    writer->length += length;
}

void td_key_add_shape(td_key_writer *writer, const td_shape *shape) {
    td_key_add(writer, (uint64_t)shape->rank);
    for (int axis = 0; axis < shape->rank; axis++)
        td_key_add(writer, (uint64_t)shape->sizes[axis]);
}

static void add_string(td_key_writer *writer, const char *string) {
    td_key_add_bytes(writer, string, string ? strlen(string) : 0);
}

static void add_attr(td_key_writer *writer, const td_attr *attr) {
    td_key_add(writer, attr->type);
    switch (attr->type) {
    case TD_ATTR_INT:
        td_key_add(writer, (uint64_t)attr->integer);
        break;
    case TD_ATTR_FLOAT:
        td_key_add_bytes(writer, &attr->real, sizeof attr->real);
        break;
    case TD_ATTR_INTS:
        td_key_add_bytes(writer, attr->ints.items, attr->ints.count * sizeof(int64_t));
        break;
    case TD_ATTR_FLOATS:
        td_key_add_bytes(writer, attr->floats.items, attr->floats.count * sizeof(double));
        break;
    case TD_ATTR_STRING:
        add_string(writer, attr->string);
        td_key_add(writer, (uintptr_t)attr->loaded); /* the function that it names, if any */
        break;
    case TD_ATTR_STRINGS:
        td_key_add(writer, attr->strings.count);
        for (size_t i = 0; i < attr->strings.count; i++)
            add_string(writer, attr->strings.items[i]);
        break;
    default:
        td_key_add(writer, (uintptr_t)attr->loaded);
    }
}

void td_key_add_attrs(td_key_writer *writer, const td_attr *attrs) {
    for (; attrs && attrs->name; attrs++) {
        add_string(writer, attrs->name);
        add_attr(writer, attrs);
    }
    add_string(writer, "");
}

void td_key_begin(td_key_writer *writer, const td_target *target, td_arena *arena,
                  td_error *error) {
    /* Field by field, since an initialiser would zero `short_bytes` too. */
    writer->bytes = writer->short_bytes;
    writer->length = 0;
    writer->capacity = sizeof writer->short_bytes;
    writer->arena = arena;
    writer->error = error;
    writer->failed = false;
    td_key_add(writer, target->backend);
    td_key_add(writer, (uint64_t)target->device);
    td_key_add(writer, target->tf32);
    add_string(writer, target->variant);
}

td_status td_key_finish(const td_key_writer *writer, td_cache_key *key) {
    if (writer->failed)
        return TD_RESOURCE_EXHAUSTED;
    *key = (td_cache_key){td_hash(writer->bytes, writer->length, 0), writer->bytes, writer->length};
    return TD_OK;
}
