/* Writes MessagePack into an arena. A failure sticks, and later calls do no harm, so the caller
 * looks at `status` once, at the end. One thread at a time. */
#pragma once

#include "protocol/msgpack/object.h"

#include <sys/uio.h>

typedef struct {
    size_t offset; /* in the writer's own bytes, where it belongs */
    const void *data;
    size_t size;
} td_reference;

/* `td_writer writer = {.arena = arena, .error = error};` is an empty writer. */
typedef struct {
    td_arena *arena;
    td_error *error;
    td_status status;
    size_t total;   /* bytes written or referred to */
    size_t objects; /* likewise */

    /* The rest is private. */
    char *bytes;
    size_t size, capacity;
    td_reference *references;
    size_t reference_count, reference_capacity;
    size_t items; /* so far, of the innermost open list or map */
} td_writer;

/* An open list or map. */
typedef struct {
    size_t offset, outer_items;
} td_nest;

/* What is written until td_write_end are the items, or keys and values by turns. */
TD_MUST_USE td_nest td_write_list(td_writer *writer);
TD_MUST_USE td_nest td_write_map(td_writer *writer);
void td_write_end(td_writer *writer, td_nest nest);

void td_write_nil(td_writer *writer);
void td_write_boolean(td_writer *writer, bool value);
void td_write_integer(td_writer *writer, int64_t value);
void td_write_unsigned(td_writer *writer, uint64_t value);
void td_write_real(td_writer *writer, double value);

/* NULL is written as nil, and text that is not UTF-8 as a binary. */
void td_write_string(td_writer *writer, const char *text);
void td_write_integers(td_writer *writer, const int64_t *items, size_t count);
void td_write_strings(td_writer *writer, const char *const *items, size_t count);

/* A binary. Long data is referred to rather than copied, so it must outlive the writer. */
void td_write_bytes(td_writer *writer, const void *data, size_t size);

/* A scanned object, which must outlive the writer. An extension is written as nil. */
void td_write_object(td_writer *writer, const td_object *object);

/* Writes a key, and returns the writer: `td_write_integer(td_key(writer, "step"), step)`. */
td_writer *td_key(td_writer *writer, const char *key);

/* The output is these pieces, in order. Some may be empty. */
size_t td_writer_piece_count(const td_writer *writer);
struct iovec td_writer_piece(const td_writer *writer, size_t index);

/* Copies all `total` bytes of the output. */
void td_writer_copy(const td_writer *writer, void *to);
