/* The output is one growing buffer in the arena, with two refinements.
 *
 * A long binary is not copied. The writer records a reference to it and the offset in the buffer
 * where it belongs, so the output is a series of pieces for writev: buffer, reference, buffer...
 *
 * A list or map is written before its length is known. It begins with the one-byte header of an
 * empty one, and td_write_end puts the count in. A count past 15 needs a longer header, so the body
 * is then moved up, and the offsets of its references with it. */
#include "protocol/msgpack/writer.h"

#include <msgpack/pack.h>
#include <string.h>

#define FIRST_CAPACITY 256
#define SHORTEST_REFERENCE 4096
#define LONGEST_HEADER 5
#define MOST_IN_FIRST_BYTE 15 /* the count that a list's or map's first byte can hold */
#define EMPTY_MAP '\x80'
#define EMPTY_STRING '\xa0'
#define LONGEST_SHORT_STRING 31 /* whose first byte holds its length */

/* Moves `items`, of which `count` are in use, to a place for `needed` or more. */
static void *grow(td_writer *writer, const void *items, size_t count, size_t *capacity,
                  size_t needed, size_t size) {
    if (writer->status != TD_OK)
        return NULL;
    size_t room = TD_MAX(needed, TD_MAX(FIRST_CAPACITY / size, 2 * *capacity));
    void *moved = td_arena_reserve(writer->arena, room * size, writer->error);
    if (!moved) {
        writer->status = TD_RESOURCE_EXHAUSTED;
        return NULL;
    }
    *capacity = room;
    return count > 0 ? memcpy(moved, items, count * size) : moved;
}

TD_OUT_OF_LINE static bool grow_bytes(td_writer *writer, size_t more) {
    char *moved =
        grow(writer, writer->bytes, writer->size, &writer->capacity, writer->size + more, 1);
    if (moved)
        writer->bytes = moved;
    return moved != NULL;
}

/* Makes the output `size` bytes longer, and returns where they begin. */
static inline char *extend(td_writer *writer, size_t size) {
    if (size > writer->capacity - writer->size && !grow_bytes(writer, size))
        return NULL;
    char *place = writer->bytes + writer->size;
    writer->size += size;
    writer->total += size;
    return place;
}

static inline int append(void *writer, const char *data, size_t size) {
    char *place = size > 0 ? extend(writer, size) : NULL;
    if (place)
        memcpy(place, data, size);
    return 0;
}

/* Counts one more object, and gives the packer that writes it. */
#define PACKER(writer) ((writer)->items++, (writer)->objects++, &(msgpack_packer){(writer), append})

/* For a list or map whose empty header has just been written. */
static td_nest enter(td_writer *writer) {
    td_nest nest = {.offset = writer->size - 1, .outer_items = writer->items};
    writer->items = 0;
    return nest;
}

td_nest td_write_list(td_writer *writer) {
    msgpack_pack_array(PACKER(writer), 0);
    return enter(writer);
}

td_nest td_write_map(td_writer *writer) {
    msgpack_pack_map(PACKER(writer), 0);
    return enter(writer);
}

typedef struct {
    char bytes[LONGEST_HEADER];
    size_t size;
} nest_header;

static int set_header(void *context, const char *data, size_t size) {
    nest_header *header = context;
    memcpy(header->bytes, data, size);
    header->size = size;
    return 0;
}

TD_COLD static void widen_header(td_writer *writer, size_t offset, bool is_map, size_t count) {
    nest_header header = {.size = 1};
    msgpack_packer packer = {&header, set_header};
    if (is_map)
        msgpack_pack_map(&packer, count);
    else
        msgpack_pack_array(&packer, count);
    size_t shift = header.size - 1, body = writer->size - offset - 1;
    if (!extend(writer, shift))
        return;
    char *place = writer->bytes + offset;
    memmove(place + header.size, place + 1, body);
    memcpy(place, header.bytes, header.size);
    for (size_t i = writer->reference_count; i > 0 && writer->references[i - 1].offset > offset;
         i--)
        writer->references[i - 1].offset += shift;
}

void td_write_end(td_writer *writer, td_nest nest) {
    size_t items = writer->items;
    writer->items = nest.outer_items;
    if (writer->status != TD_OK)
        return;
    char *first = &writer->bytes[nest.offset];
    bool is_map = *first == EMPTY_MAP;
    size_t count = is_map ? items / 2 : items;
    if (count <= MOST_IN_FIRST_BYTE)
        *first = (char)(*first | (char)count);
    else
        widen_header(writer, nest.offset, is_map, count);
}

void td_write_nil(td_writer *writer) {
    msgpack_pack_nil(PACKER(writer));
}

void td_write_boolean(td_writer *writer, bool value) {
    if (value)
        msgpack_pack_true(PACKER(writer));
    else
        msgpack_pack_false(PACKER(writer));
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

/* Checks, measures and copies in one pass. False, with nothing written, if the text is long or not
 * ASCII, or if there is little room. */
static bool write_short_text(td_writer *writer, const char *text) {
    if (writer->capacity - writer->size <= 1 + LONGEST_SHORT_STRING)
        return false;
    char *header = writer->bytes + writer->size;
    size_t length = 0;
    /* As a signed char, only ASCII other than NUL is positive. */
    for (; (signed char)text[length] > 0 && length < LONGEST_SHORT_STRING; length++)
        header[1 + length] = text[length];
    if (text[length])
        return false;
    *header = (char)(EMPTY_STRING | (char)length);
    writer->size += 1 + length;
    writer->total += 1 + length;
    writer->items++;
    writer->objects++;
    return true;
}

TD_OUT_OF_LINE static void write_any_text(td_writer *writer, const char *text) {
    write_text(writer, text, strlen(text), td_is_utf8(text));
}

void td_write_string(td_writer *writer, const char *text) {
    if (!text)
        td_write_nil(writer);
    else if (!write_short_text(writer, text))
        write_any_text(writer, text);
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
    size_t count = writer->reference_count;
    if (count == writer->reference_capacity) {
        td_reference *moved = grow(writer, writer->references, count, &writer->reference_capacity,
                                   count + 1, sizeof *moved);
        if (!moved)
            return;
        writer->references = moved;
    }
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
        bool is_map = object->type == TD_OBJECT_MAP;
        td_nest nest = is_map ? td_write_map(writer) : td_write_list(writer);
        for (size_t i = 0; i < (size_t)object->count * (is_map ? 2 : 1); i++)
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
    size_t copied = 0;
    for (size_t i = 0; i < writer->reference_count; i++) {
        const td_reference *reference = &writer->references[i];
        to = mempcpy(to, writer->bytes + copied, reference->offset - copied);
        to = mempcpy(to, reference->data, reference->size);
        copied = reference->offset;
    }
    if (copied < writer->size)
        memcpy(to, writer->bytes + copied, writer->size - copied);
}
