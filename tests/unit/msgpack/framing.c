/* The expected bytes are those of the MessagePack specification. */
#include "protocol/msgpack/scanner.h"
#include "protocol/msgpack/writer.h"

#include <criterion/criterion.h>

#define BYTES(literal) (literal), sizeof(literal) - 1

static td_message message;
static td_scanner scanner;
static td_error error;

static void clear_message(void) {
    td_message_clear(&message);
    td_account_release(message.arena.account);
}

TestSuite(framing, .fini = clear_message);

static const td_object *parse(const char *bytes, size_t size) {
    td_message_clear(&message);
    cr_assert_eq(td_message_parse(&message, bytes, size, &error), TD_OK, "%s", error.message);
    return &message.root;
}

static td_status scan(td_message_limits limits, const char *bytes, size_t size) {
    size_t used = 0;
    td_message_clear(&message);
    td_scanner_start(&scanner, &message, limits);
    return td_scanner_feed(&scanner, bytes, size, &used, &error);
}

Test(framing, numbers_of_every_width_keep_their_value) {
    cr_assert_eq(parse(BYTES("\x7f"))->integer, 127);
    cr_assert_eq(parse(BYTES("\xe0"))->integer, -32);
    cr_assert_eq(parse(BYTES("\xcc\xff"))->integer, 255);
    cr_assert_eq(parse(BYTES("\xd0\x80"))->integer, -128);
    cr_assert_eq(parse(BYTES("\xd1\x7f\xff"))->integer, INT16_MAX);
    cr_assert_eq(parse(BYTES("\xce\xff\xff\xff\xff"))->integer, UINT32_MAX);
    cr_assert_eq(parse(BYTES("\xd3\x80\0\0\0\0\0\0\0"))->integer, INT64_MIN);
    cr_assert_eq(parse(BYTES("\xcf\x7f\xff\xff\xff\xff\xff\xff\xff"))->type, TD_OBJECT_INTEGER);
    cr_assert_eq(parse(BYTES("\xcf\x80\0\0\0\0\0\0\0"))->type, TD_OBJECT_UNSIGNED);
    cr_assert_eq(parse(BYTES("\xca\x3f\xc0\0\0"))->real, 1.5);
    cr_assert_eq(parse(BYTES("\xcb\xc0\x04\0\0\0\0\0\0"))->real, -2.5);
}

Test(framing, a_message_may_be_cut_anywhere_and_ends_where_it_ends) {
    static const char bytes[] = "\x93\xcd\x01\x02\x81\xd9\x01k\xc4\x02\0z\xd4\x05\x06\xc0";
    size_t size = sizeof bytes - 2;
    for (size_t cut = 0; cut < size; cut++) {
        size_t used = 0;
        cr_assert(scan(TD_WIDEST_LIMITS, bytes, cut) == TD_OK && !scanner.done);
        cr_assert_eq(td_scanner_feed(&scanner, bytes + cut, size + 1 - cut, &used, &error), TD_OK);
        cr_assert(scanner.done && cut + used == size);
        cr_assert_eq(message.root.items[0].integer, 258);
        cr_assert_arr_eq(td_object_get(&message.root.items[1], "k")->bytes, "\0z", 3);
        cr_assert_eq(message.root.items[2].type, TD_OBJECT_EXTENSION);
    }
}

Test(framing, each_limit_is_exact) {
    static const char bytes[] = "\x92\x91\x90\xa2hi"; /* 6 bytes, 4 objects, 3 deep */
    cr_assert(scan((td_message_limits){6, 4, 3}, BYTES(bytes)) == TD_OK && scanner.done);
    cr_assert_eq(scan((td_message_limits){5, 4, 3}, BYTES(bytes)), TD_RESOURCE_EXHAUSTED);
    cr_assert_eq(scan((td_message_limits){6, 3, 3}, BYTES(bytes)), TD_RESOURCE_EXHAUSTED);
    cr_assert_eq(scan((td_message_limits){6, 4, 2}, BYTES(bytes)), TD_RESOURCE_EXHAUSTED);
}

Test(framing, a_header_past_a_limit_allocates_nothing) {
    message.arena.account = td_account_create("the test", TD_UNLIMITED, NULL);
    td_message_limits limits = {1 << 30, TD_MAX_OBJECTS, TD_MAX_NESTING};
    cr_assert_eq(scan(limits, BYTES("\xdd\xff\xff\xff\xff")), TD_RESOURCE_EXHAUSTED);
    cr_assert_eq(td_account_used(message.arena.account), 0);
    cr_assert_eq(scan(limits, BYTES("\xc6\x7f\xff\xff\xff")), TD_RESOURCE_EXHAUSTED);
    cr_assert_eq(td_account_used(message.arena.account), 0);
}

Test(framing, a_message_without_room_is_followed_to_its_end_and_keeps_its_id) {
    static char bytes[100008] = "\x94\0\x2a\xc6\0\x01\x86\x9f"; /* 99,999 zeros, and then a 0 */
    message.arena.account = td_account_create("the test", 50000, NULL);
    cr_assert(scan(TD_WIDEST_LIMITS, bytes, sizeof bytes) == TD_OK && scanner.done);
    cr_assert_eq(message.status, TD_RESOURCE_EXHAUSTED);
    cr_assert(message.root.count == 2 && message.root.items[1].integer == 42);
}

Test(framing, a_large_binary_is_read_in_place_into_a_block_that_can_be_kept) {
    enum { SIZE = 8 << 20 };
    size_t used = 0, moves = 0;
    cr_assert_eq(scan(TD_WIDEST_LIMITS, BYTES("\xc6\0\x80\0\0")), TD_OK);
    for (size_t sent = 0; sent < SIZE; sent += used) {
        void *place = NULL;
        const char *before = message.root.bytes;
        size_t size = td_scanner_read_buffer(&scanner, &place);
        /* Like a connection, it has a buffer of its own for when there is no window. */
        const void *piece = size > 0 ? memset(place, 7, size) : "\7";
        cr_assert_eq(td_scanner_feed(&scanner, piece, TD_MAX(size, 1), &used, &error), TD_OK);
        moves += sent >= 256 << 10 && (size == 0 || message.root.bytes != before);
    }
    cr_assert(scanner.done && moves == 0);
    cr_assert_eq((uintptr_t)message.root.bytes % TD_ALIGNMENT, 0);

    const char *kept = message.root.bytes;
    void *block = td_object_block(&message.root);
    td_message_disown(block);
    td_message_clear(&message);
    cr_assert(kept[0] == 7 && memcmp(kept, kept + 1, SIZE - 1) == 0 && kept[SIZE] == 0);
    td_free(block);
}

Test(framing, bytes_that_are_not_exactly_one_message_are_refused) {
    cr_assert_eq(td_message_parse(&message, BYTES("\x92\x01"), &error), TD_INVALID_ARGUMENT);
    td_message_clear(&message);
    cr_assert_eq(td_message_parse(&message, BYTES("\x01\x01"), &error), TD_INVALID_ARGUMENT);
}

Test(framing, a_header_grows_around_the_data_that_a_long_list_refers_to) {
    static char data[5000] = "first", output[80000];
    td_writer writer = {.arena = &message.arena, .error = &error};
    td_nest outer = td_write_map(&writer), list = td_write_list(td_key(&writer, "k"));
    td_write_bytes(&writer, data, sizeof data);
    for (int i = 0; i < 65535; i++)
        td_write_integer(&writer, -1);
    td_write_end(&writer, list);
    td_write_end(&writer, outer);

    cr_assert_eq(td_writer_piece(&writer, 1).iov_base, data);
    cr_assert_eq(writer.total, 11 + sizeof data + 65535);
    td_writer_copy(&writer, output);
    cr_assert_arr_eq(output, "\x81\xa1k\xdd\0\x01\0\0\xc5\x13\x88\x66irst", 16);
    cr_assert_arr_eq(output + 11 + sizeof data - 1, "\0\xff", 2);
}

Test(framing, text_that_is_not_utf8_is_written_as_a_binary) {
    char output[8];
    td_writer writer = {.arena = &message.arena, .error = &error};
    td_write_strings(&writer, (const char *[]){"\xc3\xa9", "\xe9", NULL}, 3);
    td_writer_copy(&writer, output);
    cr_assert_arr_eq(output, "\x93\xa2\xc3\xa9\xc4\x01\xe9\xc0", 8);
}

Test(framing, text_of_any_length_comes_back_whole_whatever_follows_it) {
    for (size_t length = 0; length < 40; length++) {
        char text[41] = {0}, output[512];
        memset(text, 'x', length);
        td_arena arena = {0};
        td_writer writer = {.arena = &arena, .error = &error};
        td_write_strings(&writer, (const char *[]){text, text, text}, 3);
        cr_assert_eq(writer.total, 1 + (3 * (length + (length < 32 ? 1 : 2))));
        td_writer_copy(&writer, output);
        const td_object *list = parse(output, writer.total);
        for (size_t i = 0; i < 3; i++) {
            cr_assert(list->items[i].type == TD_OBJECT_STRING && list->items[i].count == length);
            cr_assert_str_eq(list->items[i].bytes, text);
        }
        td_arena_clear(&arena);
    }
}

Test(framing, a_key_that_only_begins_with_a_fields_name_is_refused) {
    static const td_field fields[] = {{"op", TD_FIELD_ANY}, {0}};
    cr_assert_eq(td_object_check_fields(parse(BYTES("\x81\xa2op\x01")), fields, "it", &error),
                 TD_OK);
    cr_assert_eq(td_object_check_fields(parse(BYTES("\x81\xa3ops\x01")), fields, "it", &error),
                 TD_INVALID_ARGUMENT);
    cr_assert_eq(td_object_check_fields(parse(BYTES("\x81\xa4op\0s\x01")), fields, "it", &error),
                 TD_INVALID_ARGUMENT);
}

Test(framing, a_list_that_outgrows_the_account_leaves_the_items_before_it) {
    static char bytes[10007] = "\x94\0\x2a\xdc\x27\x10"; /* 10,000 zeros, and then a 0 */
    message.arena.account = td_account_create("the test", 50000, NULL);
    cr_assert(scan(TD_WIDEST_LIMITS, bytes, sizeof bytes) == TD_OK && scanner.done);
    cr_assert(message.status == TD_RESOURCE_EXHAUSTED && message.bytes == sizeof bytes);
    cr_assert(message.root.count == 2 && message.root.items[1].integer == 42);
}
