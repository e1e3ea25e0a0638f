/* The frame scanner must agree with itself however its input is cut, and with msgpack-c. What the
 * writer makes of the result must read back the same. */
#include "protocol/msgpack/scanner.h"
#include "protocol/msgpack/writer.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>
#include <msgpack.h>

static bool agree(const td_object *ours, const msgpack_object *theirs);

static bool items_agree(const td_object *ours, const msgpack_object *theirs) {
    bool same = true;
    for (size_t i = 0; same && i < ours->count; i++)
        same = ours->type == TD_OBJECT_LIST
                   ? agree(&ours->items[i], &theirs->via.array.ptr[i])
                   : agree(td_object_key(ours, i), &theirs->via.map.ptr[i].key) &&
                         agree(td_object_value(ours, i), &theirs->via.map.ptr[i].val);
    return same;
}

static bool agree(const td_object *ours, const msgpack_object *theirs) {
    if (ours->type == TD_OBJECT_EXTENSION) /* which is written as nil */
        return theirs->type == MSGPACK_OBJECT_EXT || theirs->type == MSGPACK_OBJECT_NIL;
    switch (theirs->type) {
    case MSGPACK_OBJECT_BOOLEAN:
        return ours->type == TD_OBJECT_BOOLEAN && ours->boolean == theirs->via.boolean;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return ours->type ==
                   (theirs->via.u64 > INT64_MAX ? TD_OBJECT_UNSIGNED : TD_OBJECT_INTEGER) &&
               ours->unsigned_integer == theirs->via.u64;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return ours->type == TD_OBJECT_INTEGER && ours->integer == theirs->via.i64;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return ours->type == TD_OBJECT_REAL &&
               (ours->real == theirs->via.f64 || (isnan(ours->real) && isnan(theirs->via.f64)));
    case MSGPACK_OBJECT_STR:
    case MSGPACK_OBJECT_BIN:
        return ours->type ==
                   (theirs->type == MSGPACK_OBJECT_STR ? TD_OBJECT_STRING : TD_OBJECT_BINARY) &&
               ours->count == theirs->via.bin.size && ours->bytes[ours->count] == '\0' &&
               (ours->count == 0 || memcmp(ours->bytes, theirs->via.bin.ptr, ours->count) == 0);
    case MSGPACK_OBJECT_ARRAY:
        return ours->type == TD_OBJECT_LIST && ours->count == theirs->via.array.size &&
               items_agree(ours, theirs);
    case MSGPACK_OBJECT_MAP:
        return ours->type == TD_OBJECT_MAP && ours->count == theirs->via.map.size &&
               items_agree(ours, theirs);
    default:
        return ours->type == TD_OBJECT_NIL && theirs->type == MSGPACK_OBJECT_NIL;
    }
}

static void check_against_library(const td_object *ours, const void *bytes, size_t size) {
    msgpack_unpacked theirs;
    msgpack_unpacked_init(&theirs);
    size_t used = 0;
    msgpack_unpack_return outcome = msgpack_unpack_next(&theirs, bytes, size, &used);
    if (outcome != MSGPACK_UNPACK_NOMEM_ERROR) /* which is how it refuses to nest past 32 */
        assert(outcome == MSGPACK_UNPACK_SUCCESS && used == size && agree(ours, &theirs.data));
    msgpack_unpacked_destroy(&theirs);
}

static void check_rewritten(td_message *message) {
    td_error error;
    td_writer writer = {.arena = &message->arena, .error = &error};
    td_write_object(&writer, &message->root);
    void *bytes = td_arena_alloc(&message->arena, writer.total, 1, &error);
    if (!bytes || writer.status != TD_OK)
        return;
    td_writer_copy(&writer, bytes);
    check_against_library(&message->root, bytes, writer.total);
}

/* Returns the length of the message, or 0 if there is none. */
static size_t scan_in_pieces(const uint8_t *bytes, size_t size, size_t piece) {
    td_message message = {.arena = td_fuzz_begin()};
    td_scanner scanner;
    td_error error;
    td_scanner_start(&scanner, &message, TD_WIDEST_LIMITS);
    size_t total = 0, used = 0;
    while (total < size && !scanner.done &&
           !td_scanner_feed(&scanner, bytes + total, TD_MIN(piece, size - total), &used, &error))
        total += used;
    if (scanner.done && message.status == TD_OK) {
        assert(message.bytes == total);
        check_against_library(&message.root, bytes, total);
        check_rewritten(&message);
    }
    td_message_clear(&message);
    td_fuzz_end(&message.arena);
    return scanner.done ? total : 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    size_t whole = scan_in_pieces(bytes, size, size);
    size_t cut = scan_in_pieces(bytes, size, 1 + (size % 7));
    assert(whole == cut);
    return 0;
}
