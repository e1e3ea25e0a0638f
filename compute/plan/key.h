/* The keys of plans and of derived tensors. A key is a string of bytes that spells out all that
 * the cached thing depends on, with a hash of them to make most comparisons quick. Two keys are the
 * same only if their bytes are. One thread at a time for a writer. */
#pragma once

#include "compute/core/target.h"

#include <string.h>

/* It borrows the bytes. */
typedef struct {
    uint64_t hash;
    const unsigned char *bytes;
    size_t length;
} td_cache_key;

static inline bool td_cache_key_equal(const td_cache_key *a, const td_cache_key *b) {
    return a->hash == b->hash && a->length == b->length &&
           memcmp(a->bytes, b->bytes, a->length) == 0;
}

/* The same key, with its bytes in `room`. */
static inline td_cache_key td_cache_key_copy(const td_cache_key *key, void *room) {
    return (td_cache_key){key->hash, memcpy(room, key->bytes, key->length), key->length};
}

/* A tensor's type takes about 10 bytes, so this holds the key of a graph with 200 inputs. */
#define TD_SHORT_KEY_BYTES 2048

/* Lives on the stack, and allocates only for a key that outgrows `short_bytes`. */
typedef struct {
    unsigned char *bytes;
    size_t length, capacity;
    td_arena *arena; /* for a long key */
    td_error *error;
    bool failed; /* to allocate; td_key_finish reports it */
    unsigned char short_bytes[TD_SHORT_KEY_BYTES];
} td_key_writer;

/* Every key starts with the target, since nothing that is cached serves two. */
void td_key_begin(td_key_writer *writer, const td_target *target, td_arena *arena, td_error *error);

/* A reader could tell where each of these ends. For keys to be unambiguous, the caller must do as
 * much for its own lists, with a count before them or a mark after. */
void td_key_add(td_key_writer *writer, uint64_t number);
void td_key_add_bytes(td_key_writer *writer, const void *bytes, size_t length);
void td_key_add_shape(td_key_writer *writer, const td_shape *shape);
/* Of a checked list. A tensor or a graph is known by its address. */
void td_key_add_attrs(td_key_writer *writer, const td_attr *attrs);

/* The key points into the writer, or into its arena. */
TD_MUST_USE td_status td_key_finish(const td_key_writer *writer, td_cache_key *key);
