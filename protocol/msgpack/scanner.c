#include "protocol/msgpack/scanner.h"

#include <string.h>

/* A container starts small and grows as its items come, so a header alone reserves little. */
#define FIRST_CAPACITY 64
#define GROWTH 8

/* Takes the first TD_ALIGNMENT bytes of its block. */
typedef struct td_message_block {
    struct td_message_block *next, **link;
} block_header;

static void *allocate(td_message *message, size_t bytes, td_error *error) {
    if (bytes < TD_BLOCK_BYTES)
        return td_arena_alloc(&message->arena, bytes, 1, error);
    block_header *block = td_alloc(message->arena.account, TD_ALIGNMENT + bytes, error);
    if (!block)
        return NULL;
    *block = (block_header){.next = message->blocks, .link = &message->blocks};
    if (block->next)
        block->next->link = &block->next;
    message->blocks = block;
    return (char *)block + TD_ALIGNMENT;
}

void *td_object_block(const td_object *object) {
    bool is_large = td_object_has_bytes(object) && object->count >= TD_BLOCK_BYTES;
    return is_large ? (char *)object->bytes - TD_ALIGNMENT : NULL;
}

void td_message_disown(void *block) {
    block_header *header = block;
    *header->link = header->next;
    if (header->next)
        header->next->link = header->link;
}

void td_message_free_blocks(td_message *message) {
    for (block_header *block = message->blocks, *next = NULL; block; block = next) {
        next = block->next;
        td_free(block);
    }
    message->blocks = NULL;
}

void td_message_clear(td_message *message) {
    td_message_free_blocks(message);
    td_arena_clear(&message->arena);
    *message = (td_message){.arena = message->arena};
}

typedef struct {
    td_object_type type;
    uint8_t width; /* of the big-endian number after the first byte */
    uint8_t extra; /* bytes of payload besides those that the number counts */
} format;

/* For first bytes from 0xc0 to 0xdf; the rest hold their number themselves. */
// clang-format off
static const format formats[32] = {
    {TD_OBJECT_NIL}, {TD_OBJECT_NIL}, {TD_OBJECT_BOOLEAN}, {TD_OBJECT_BOOLEAN},
    {TD_OBJECT_BINARY, 1}, {TD_OBJECT_BINARY, 2}, {TD_OBJECT_BINARY, 4},
    {TD_OBJECT_EXTENSION, 1, 1}, {TD_OBJECT_EXTENSION, 2, 1}, {TD_OBJECT_EXTENSION, 4, 1},
    {TD_OBJECT_REAL, 4}, {TD_OBJECT_REAL, 8},
    {TD_OBJECT_UNSIGNED, 1}, {TD_OBJECT_UNSIGNED, 2},
    {TD_OBJECT_UNSIGNED, 4}, {TD_OBJECT_UNSIGNED, 8},
    {TD_OBJECT_INTEGER, 1}, {TD_OBJECT_INTEGER, 2}, {TD_OBJECT_INTEGER, 4}, {TD_OBJECT_INTEGER, 8},
    {TD_OBJECT_EXTENSION, 0, 2}, {TD_OBJECT_EXTENSION, 0, 3}, {TD_OBJECT_EXTENSION, 0, 5},
    {TD_OBJECT_EXTENSION, 0, 9}, {TD_OBJECT_EXTENSION, 0, 17},
    {TD_OBJECT_STRING, 1}, {TD_OBJECT_STRING, 2}, {TD_OBJECT_STRING, 4},
    {TD_OBJECT_LIST, 2}, {TD_OBJECT_LIST, 4}, {TD_OBJECT_MAP, 2}, {TD_OBJECT_MAP, 4},
};
// clang-format on

#define NEVER_USED 0xc1
#define TRUE_BYTE 0xc3

static size_t header_length(uint8_t first) {
    return 1 + ((first & 0xe0) == 0xc0 ? (size_t)formats[first - 0xc0].width : 0);
}

static double real_from_bits(uint64_t bits, size_t width) {
    union {
        uint64_t bits;
        double value;
    } wide = {bits};
    union {
        uint32_t bits;
        float value;
    } narrow = {(uint32_t)bits};
    return width == sizeof(double) ? wide.value : narrow.value;
}

/* Reads the object that a whole header begins, and returns the length of its payload. */
static size_t read_header(const uint8_t *header, td_object *object) {
    uint8_t first = header[0];
    if (first < 0x80 || first >= 0xe0) {
        *object = (td_object){TD_OBJECT_INTEGER, .integer = first < 0x80 ? first : first - 256};
        return 0;
    }
    if (first < 0xa0) {
        *object = (td_object){first < 0x90 ? TD_OBJECT_MAP : TD_OBJECT_LIST, first & 0x0f};
        return 0;
    }
    if (first < 0xc0) {
        *object = (td_object){TD_OBJECT_STRING, first & 0x1f};
        return object->count;
    }

    format of = formats[first - 0xc0];
    uint64_t number = of.type == TD_OBJECT_INTEGER && header[1] >= 0x80 ? UINT64_MAX : 0;
    for (size_t i = 1; i <= of.width; i++)
        number = (number << 8) | header[i];
    if (of.type == TD_OBJECT_BOOLEAN)
        *object = (td_object){of.type, .boolean = first == TRUE_BYTE};
    else if (of.type == TD_OBJECT_REAL)
        *object = (td_object){of.type, .real = real_from_bits(number, of.width)};
    else if (of.type == TD_OBJECT_INTEGER || of.type == TD_OBJECT_UNSIGNED)
        *object = (td_object){number > INT64_MAX ? of.type : TD_OBJECT_INTEGER,
                              .unsigned_integer = number};
    else
        *object = (td_object){of.type, (uint32_t)number};
    return td_object_has_bytes(object) || of.type == TD_OBJECT_EXTENSION ? number + of.extra : 0;
}

void td_scanner_start(td_scanner *scanner, td_message *message, td_message_limits limits) {
    memset(scanner, 0, offsetof(td_scanner, levels));
    scanner->message = message;
    scanner->limits = limits;
    scanner->limits.nesting = TD_MIN(limits.nesting, TD_MAX_NESTING);
    scanner->objects = scanner->outstanding = 1;
}

/* From here on the message is only followed to its end. */
static void run_out_of_memory(td_scanner *scanner) {
    td_object *root = &scanner->message->root;
    scanner->message->status = TD_RESOURCE_EXHAUSTED;
    if (scanner->depth > 0 && root->type == TD_OBJECT_LIST)
        root->count = (uint32_t)scanner->levels[0].filled;
    else
        *root = (td_object){TD_OBJECT_NIL};
}

static bool grow(td_scanner *scanner, td_scanner_level *level, td_error *error) {
    size_t capacity = TD_MIN(level->count, TD_MAX(FIRST_CAPACITY, level->capacity * GROWTH));
    td_object *items = allocate(scanner->message, capacity * sizeof *items, error);
    if (!items)
        return false;
    if (level->filled > 0)
        memcpy(items, level->items, level->filled * sizeof *items);
    if (level->capacity * sizeof *items >= TD_BLOCK_BYTES) {
        void *block = (char *)level->items - TD_ALIGNMENT;
        td_message_disown(block);
        td_free(block);
    }
    level->container->items = level->items = items;
    level->capacity = capacity;
    return true;
}

static td_object *next_place(td_scanner *scanner, td_error *error) {
    if (scanner->message->status != TD_OK)
        return &scanner->skipped;
    if (scanner->depth == 0)
        return &scanner->message->root;
    td_scanner_level *level = &scanner->levels[scanner->depth - 1];
    if (level->filled < level->capacity || grow(scanner, level, error))
        return &level->items[level->filled];
    run_out_of_memory(scanner);
    return &scanner->skipped;
}

/* Counts an object as whole, and with it each container that it was the last of. */
static void end_object(td_scanner *scanner) {
    for (; scanner->depth > 0; scanner->depth--) {
        td_scanner_level *level = &scanner->levels[scanner->depth - 1];
        if (++level->filled < level->count)
            return;
    }
    scanner->done = true;
}

static td_status check_limits(td_scanner *scanner, size_t bytes, size_t items, bool nests,
                              td_error *error) {
    const td_message_limits *limits = &scanner->limits;
    scanner->message->bytes += bytes;
    scanner->objects += items;
    scanner->outstanding += items - 1;
    if (scanner->objects > limits->objects)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED,
                       "the message passes the limit message_objects (%zu)", limits->objects);
    if (scanner->message->bytes + scanner->outstanding > limits->bytes)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED,
                       "the message passes the limit message_bytes (%zu)", limits->bytes);
    if (nests && scanner->depth == limits->nesting)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED,
                       "the message passes the limit message_nesting (%d)", limits->nesting);
    return TD_OK;
}

static td_status begin_object(td_scanner *scanner, const uint8_t *header, td_error *error) {
    if (header[0] == NEVER_USED)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the byte 0xc1 is not MessagePack");
    td_object *place = next_place(scanner, error);
    size_t payload = read_header(header, place);
    bool nests = place->type == TD_OBJECT_LIST || place->type == TD_OBJECT_MAP;
    size_t items = nests ? (size_t)place->count * (place->type == TD_OBJECT_MAP ? 2 : 1) : 0;
    TD_TRY(check_limits(scanner, header_length(header[0]) + payload, items, nests, error));

    scanner->payload = NULL;
    scanner->payload_left = payload;
    if (td_object_has_bytes(place) && place != &scanner->skipped) {
        place->bytes = scanner->payload = allocate(scanner->message, payload + 1, error);
        if (scanner->payload)
            scanner->payload[payload] = '\0';
        else
            run_out_of_memory(scanner);
    }
    if (items > 0)
        scanner->levels[scanner->depth++] = (td_scanner_level){place, .count = items};
    else if (payload == 0)
        end_object(scanner);
    return TD_OK;
}

static size_t take_payload(td_scanner *scanner, const uint8_t *bytes, size_t size) {
    size = TD_MIN(size, scanner->payload_left);
    if (scanner->payload) {
        if (scanner->payload != (const char *)bytes)
            memcpy(scanner->payload, bytes, size);
        scanner->payload += size;
    }
    scanner->payload_left -= size;
    if (scanner->payload_left == 0)
        end_object(scanner);
    return size;
}

td_status td_scanner_feed(td_scanner *scanner, const void *bytes, size_t size, size_t *used,
                          td_error *error) {
    const uint8_t *input = bytes;
    for (*used = 0; *used < size && !scanner->done;) {
        const uint8_t *next = input + *used;
        if (scanner->payload_left > 0) {
            *used += take_payload(scanner, next, size - *used);
        } else if (scanner->header_size == 0 && header_length(*next) <= size - *used) {
            *used += header_length(*next);
            TD_TRY(begin_object(scanner, next, error));
        } else {
            ++*used;
            scanner->header[scanner->header_size++] = *next;
            if (scanner->header_size == header_length(scanner->header[0])) {
                scanner->header_size = 0;
                TD_TRY(begin_object(scanner, scanner->header, error));
            }
        }
    }
    return TD_OK;
}

size_t td_scanner_window(const td_scanner *scanner, void **place) {
    *place = scanner->payload;
    return scanner->payload ? scanner->payload_left : 0;
}

td_status td_message_parse(td_message *message, const void *bytes, size_t size, td_error *error) {
    td_message_limits limits = TD_WIDEST_LIMITS;
    limits.bytes = size;
    td_scanner scanner;
    td_scanner_start(&scanner, message, limits);
    size_t used = 0;
    td_status status = td_scanner_feed(&scanner, bytes, size, &used, error);
    if (message->bytes + scanner.outstanding > size || (status == TD_OK && !scanner.done))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the message is cut short");
    if (status == TD_OK && used < size)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "%zu bytes follow the message", size - used);
    return status == TD_OK ? message->status : status;
}
