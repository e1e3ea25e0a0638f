#include "protocol/msgpack/writer.h"

#include <msgpack/pack.h>
#include <string.h>

#define FIRST_CAPACITY 128
#define SHORTEST_REFERENCE 4096
#define LONGEST_HEADER 5

/* Moves `*items`, of which `count` are in use, to a place for `needed` or more. */
static bool reserve(td_writer *writer, void **items, size_t count, size_t *capacity, size_t needed,
                    size_t size) {
    if (writer->status != TD_OK || needed <= *capacity)
        return writer->status == TD_OK;
    size_t room = TD_MAX(needed, TD_MAX(FIRST_CAPACITY / size, 2 * *capacity));
    void *moved = td_arena_alloc(writer->arena, room, size, writer->error);
    if (!moved) {
        writer->status = TD_RESOURCE_EXHAUSTED;
        return false;
    }
    if (count > 0)
        memcpy(moved, *items, count * size);
    *items = moved;
    *capacity = room;
    return true;
}

/* Makes the output `size` bytes longer, and returns where they begin. */
static inline char *extend(td_writer *writer, size_t size) {
    if (size > writer->capacity - writer->size || writer->status != TD_OK) {
        void *bytes = writer->bytes;
        if (!reserve(writer, &bytes, writer->size, &writer->capacity, writer->size + size, 1))
            return NULL;
        writer->bytes = bytes;
    }
    writer->size += size;
    writer->total += size;
    return writer->bytes + writer->size - size;
}

static inline int append(void *writer, const char *data, size_t size) {
    char *place = size > 0 ? extend(writer, size) : NULL;
    if (place)
        memcpy(place, data, size);
    return 0;
}

/* Counts one more object, and gives the packer that writes it. */
#define PACKER(writer) ((writer)->items++, (writer)->objects++, &(msgpack_packer){(writer), append})

static td_nest open_nest(td_writer *writer, bool is_map) {
    size_t offset = writer->size;
    td_write_nil(writer); /* holds the place of the header */
    td_nest nest = {.offset = offset, .outer_items = writer->items, .is_map = is_map};
    writer->items = 0;
    return nest;
}

td_nest td_write_list(td_writer *writer) {
    return open_nest(writer, false);
}

td_nest td_write_map(td_writer *writer) {
    return open_nest(writer, true);
}

typedef struct {
    char bytes[LONGEST_HEADER];
    size_t size;
} nest_header;

static int set_header(void *context, const char *data, size_t size) {
    nest_header *header = context;
    memcpy(header->bytes, data, header->size = size);
    return 0;
}

void td_write_end(td_writer *writer, td_nest nest) {
    nest_header header = {.size = 1};
    msgpack_packer packer = {&header, set_header};
    if (nest.is_map)
        msgpack_pack_map(&packer, writer->items / 2);
    else
        msgpack_pack_array(&packer, writer->items);
    writer->items = nest.outer_items;

    size_t shift = header.size - 1, body = writer->size - nest.offset - 1;
    if (!extend(writer, shift))
        return;
    char *place = writer->bytes + nest.offset;
    if (shift > 0) {
        memmove(place + header.size, place + 1, body);
        for (size_t i = writer->reference_count; i-- && writer->references[i].offset > nest.offset;)
            writer->references[i].offset += shift;
    }
    memcpy(place, header.bytes, header.size);
}

void td_write_nil(td_writer *writer) {
    msgpack_pack_nil(PACKER(writer));
}

void td_write_boolean(td_writer *writer, bool value) {
    (value ? msgpack_pack_true : msgpack_pack_false)(PACKER(writer));
}

void td_write_integer(td_writer *writer, int64_t value) {
    msgpack_pack_int64(PACKER(writer), value);
}

void td_write_unsigned(td_writer *writer, uint64_t value) {
    msgpack_pack_uint64(PACKER(writer), value);
}

void td_write_real(td_writer *writer, double value) {
    msgpack_pack_double(PACKER(writer), value);
}

static void write_text(td_writer *writer, const char *text, size_t length, bool is_utf8) {
    if (is_utf8)
        msgpack_pack_str(PACKER(writer), length);
    else
        msgpack_pack_bin(PACKER(writer), length);
    append(writer, text, length);
}

void td_write_string(td_writer *writer, const char *text) {
    if (text)
        write_text(writer, text, strlen(text), td_is_utf8(text));
    else
        td_write_nil(writer);
}

td_writer *td_key(td_writer *writer, const char *key) {
    td_write_string(writer, key);
    return writer;
}

void td_write_integers(td_writer *writer, const int64_t *items, size_t count) {
    td_nest list = td_write_list(writer);
    for (size_t i = 0; i < count; i++)
        td_write_integer(writer, items[i]);
    td_write_end(writer, list);
}

void td_write_strings(td_writer *writer, const char *const *items, size_t count) {
    td_nest list = td_write_list(writer);
    for (size_t i = 0; i < count; i++)
        td_write_string(writer, items[i]);
    td_write_end(writer, list);
}

void td_write_bytes(td_writer *writer, const void *data, size_t size) {
    if (size > UINT32_MAX && writer->status == TD_OK)
        writer->status = TD_FAIL(writer->error, TD_RESOURCE_EXHAUSTED,
                                 "%zu bytes pass MessagePack's limit of 4 GiB for a binary", size);
    msgpack_pack_bin(PACKER(writer), size);
    if (size < SHORTEST_REFERENCE) {
        append(writer, data, size);
        return;
    }
    void *references = writer->references;
    if (!reserve(writer, &references, writer->reference_count, &writer->reference_capacity,
                 writer->reference_count + 1, sizeof(td_reference)))
        return;
    writer->references = references;
    writer->references[writer->reference_count++] = (td_reference){writer->size, data, size};
    writer->total += size;
}

void td_write_object(td_writer *writer, const td_object *object) {
    switch (object->type) {
    case TD_OBJECT_BOOLEAN:
        td_write_boolean(writer, object->boolean);
        break;
    case TD_OBJECT_INTEGER:
        td_write_integer(writer, object->integer);
        break;
    case TD_OBJECT_UNSIGNED:
        td_write_unsigned(writer, object->unsigned_integer);
        break;
    case TD_OBJECT_REAL:
        td_write_real(writer, object->real);
        break;
    case TD_OBJECT_STRING:
        write_text(writer, object->bytes, object->count, true);
        break;
    case TD_OBJECT_BINARY:
        td_write_bytes(writer, object->bytes, object->count);
        break;
    case TD_OBJECT_LIST:
    case TD_OBJECT_MAP: {
        td_nest nest = open_nest(writer, object->type == TD_OBJECT_MAP);
        for (size_t i = 0; i < (size_t)object->count * (nest.is_map ? 2 : 1); i++)
            td_write_object(writer, &object->items[i]);
        td_write_end(writer, nest);
        break;
    }
    default:
        td_write_nil(writer);
    }
}

size_t td_writer_piece_count(const td_writer *writer) {
    return writer->size == 0 ? 0 : (2 * writer->reference_count) + 1;
}

struct iovec td_writer_piece(const td_writer *writer, size_t index) {
    size_t at = index / 2;
    if (index % 2 == 1)
        return (struct iovec){(void *)writer->references[at].data, writer->references[at].size};
    size_t first = at > 0 ? writer->references[at - 1].offset : 0;
    size_t end = at < writer->reference_count ? writer->references[at].offset : writer->size;
    return (struct iovec){writer->bytes + first, end - first};
}

void td_writer_copy(const td_writer *writer, void *to) {
    for (size_t i = 0; i < td_writer_piece_count(writer); i++) {
        struct iovec piece = td_writer_piece(writer, i);
        to = mempcpy(to, piece.iov_base, piece.iov_len);
    }
}
