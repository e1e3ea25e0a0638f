/* Mutates requests as trees. Most changes to their bytes only break the framing, or a tensor's
 * length, and never reach an op. */
#include "compute/core/op.h"
#include "protocol/msgpack/decode.h"
#include "protocol/msgpack/scanner.h"
#include "protocol/msgpack/writer.h"

#include <math.h>
#include <stdlib.h>

#define MOST_MESSAGES 16
#define MOST_OBJECTS 2048
/* Of one list or map, so that a tensor's numbers do not take every turn. */
#define MOST_CHILDREN 32
#define MOST_DATA 1024
#define PICK(of, array) (array)[below(of, TD_COUNT_OF(array))]

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed);

typedef struct {
    unsigned seed;
    td_error error;
    td_arena arena;
    td_message messages[MOST_MESSAGES];
    size_t message_count;
    td_object *objects[MOST_OBJECTS]; /* the values within the arguments, and not their keys */
    size_t object_count;
} forest;

static size_t below(forest *of, size_t end) {
    return (size_t)rand_r(&of->seed) % end;
}

static void collect(forest *of, const td_object *container) {
    bool is_map = container->type == TD_OBJECT_MAP;
    size_t count = TD_MIN(container->count, MOST_CHILDREN);
    for (size_t i = 0; (is_map || container->type == TD_OBJECT_LIST) && i < count; i++) {
        const td_object *child = is_map ? td_object_value(container, i) : &container->items[i];
        if (of->object_count < MOST_OBJECTS)
            of->objects[of->object_count++] = (td_object *)child;
        collect(of, child);
    }
}

static void scan(forest *of, const uint8_t *bytes, size_t size) {
    for (size_t used = 0; size > 0 && of->message_count < MOST_MESSAGES;
         bytes += used, size -= used) {
        td_message *message = &of->messages[of->message_count];
        td_scanner scanner;
        td_scanner_start(&scanner, message, (td_message_limits){size, size, TD_MAX_NESTING});
        if (td_scanner_feed(&scanner, bytes, size, &used, &of->error) != TD_OK || !scanner.done) {
            td_message_clear(message);
            return;
        }
        of->message_count++;
        if (message->root.type == TD_OBJECT_LIST && message->root.count > 0)
            collect(of, &message->root.items[message->root.count - 1]);
    }
}

/* A copy of `count` items, which repeat if there are fewer. */
static void *resized(forest *of, const void *items, size_t had, size_t count, size_t size) {
    char *copy = td_arena_alloc(&of->arena, count + 1, size, &of->error);
    for (size_t i = 0; had > 0 && i < count; i++)
        memcpy(copy + (i * size), (const char *)items + (i % had * size), size);
    return copy;
}

static const char *other_name(forest *of, const td_object *name) {
    size_t count = 0;
    const td_op *const *ops = td_op_list(&count);
    if (td_dtype_from_name(name->bytes, name->count) != TD_NO_DTYPE)
        return td_dtype_name((td_dtype)(1 + below(of, TD_DTYPE_COUNT - 1)));
    if (td_op_find(name->bytes))
        return ops[below(of, count)]->name;
    const td_object *donor = of->objects[below(of, of->object_count)];
    return donor->type == TD_OBJECT_STRING ? donor->bytes : "";
}

static void mutate(forest *of, td_object *object) {
    static const int64_t integers[] = {
        0,  1,     2,         3,         4,         5,         7,         16,        17,       -1,
        -2, 65536, INT32_MAX, INT32_MIN, 1LL << 32, 1LL << 47, 1LL << 62, INT64_MAX, INT64_MIN};
    static const double reals[] = {0, -1, 0.5, 1e-30, 1e30, INFINITY, NAN};
    if (object->type == TD_OBJECT_INTEGER) {
        object->integer = PICK(of, integers);
    } else if (object->type == TD_OBJECT_REAL) {
        object->real = PICK(of, reals);
    } else if (object->type == TD_OBJECT_BOOLEAN) {
        object->boolean = !object->boolean;
    } else if (object->type == TD_OBJECT_STRING) {
        object->bytes = other_name(of, object);
        object->count = (uint32_t)strlen(object->bytes);
    } else if (object->type == TD_OBJECT_BINARY && object->count >= sizeof(int64_t)) {
        memcpy((int64_t *)object->bytes + below(of, object->count / sizeof(int64_t)),
               &PICK(of, integers), sizeof(int64_t));
    } else if (object->type == TD_OBJECT_LIST) {
        size_t count = below(of, object->count + 3);
        object->items = resized(of, object->items, object->count, count, sizeof *object);
        object->count = (uint32_t)count;
    } else {
        *object = (td_object){TD_OBJECT_NIL};
    }
}

/* Gives a small tensor as many bytes as its dtype and shape now take. */
static void mend(forest *of, const td_object *tensor) {
    td_object *data = (td_object *)td_object_get(tensor, "data");
    const td_object *name = td_object_get(tensor, "dtype");
    td_dtype dtype = TD_NO_DTYPE;
    td_shape shape;
    if (!data || !name || data->type != TD_OBJECT_BINARY ||
        td_decode_dtype(name, &dtype, &of->error) != TD_OK ||
        td_decode_shape(td_object_get(tensor, "shape"), &shape, &of->error) != TD_OK)
        return;
    size_t bytes = td_shape_bytes(&shape, dtype);
    if (bytes > MOST_DATA)
        return;
    data->bytes = resized(of, data->bytes, data->count, bytes, 1);
    data->count = (uint32_t)bytes;
}

/* Returns the new size, or 0 if it left the bytes alone. */
static size_t rewrite(forest *of, uint8_t *bytes, size_t room) {
    if (of->object_count == 0)
        return 0;
    for (size_t changes = 1 + below(of, 2); changes > 0; changes--)
        mutate(of, of->objects[below(of, of->object_count)]);
    for (size_t i = 0; i < of->object_count; i++)
        mend(of, of->objects[i]);
    td_writer writer = {.arena = &of->arena, .error = &of->error};
    for (size_t i = 0; i < of->message_count; i++)
        td_write_object(&writer, &of->messages[i].root);
    if (writer.status != TD_OK || writer.total > room)
        return 0;
    td_writer_copy(&writer, bytes);
    return writer.total;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed) {
    forest of = {seed};
    if (below(&of, 4) > 0)
        scan(&of, bytes, size);
    size_t rewritten = rewrite(&of, bytes, room);
    for (size_t i = 0; i < of.message_count; i++)
        td_message_clear(&of.messages[i]);
    td_arena_clear(&of.arena);
    return rewritten > 0 ? rewritten : LLVMFuzzerMutate(bytes, size, room);
}
