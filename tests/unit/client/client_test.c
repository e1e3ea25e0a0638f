#include "client/cli/private_server.h"

#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <tensord.h>

#define TEXT tensord_string
#define SUCCEEDS(call) cr_assert_eq(call, TENSORD_OK, "%s", tensord_message(client))
#define FAILS(call, status, words)                                                                 \
    do {                                                                                           \
        cr_assert_eq(call, status, "%s", tensord_message(client));                                 \
        cr_assert_not_null(strstr(tensord_message(client), words), "%s", tensord_message(client)); \
    } while (0)

static tensord_client *client;
static tensord_value *result;

static void start(void) {
    td_error error;
    tensord_options options = {.timeout_ms = 60000};
    cr_assert_eq(td_private_server_start(&(td_options){0}, &options.address, &error), TD_OK);
    SUCCEEDS(tensord_connect(&options, &client));
}

static void stop(void) {
    tensord_close(client);
    tensord_free(result);
    cr_assert(td_private_server_stop());
}

/* Not a suite's .fini, in which Criterion does not count a failed assertion. */
#define SERVER_TEST(name)                                                                          \
    static void name(void);                                                                        \
    Test(client, name) {                                                                           \
        start();                                                                                   \
        name();                                                                                    \
        stop();                                                                                    \
    }                                                                                              \
    static void name(void)

static tensord_value op(tensord_entry entries[2], const char *name, tensord_value inputs) {
    entries[0] = (tensord_entry){"op", TEXT(name)};
    entries[1] = (tensord_entry){"inputs", inputs};
    return tensord_map(entries, 2);
}
#define OP(name, ...) op((tensord_entry[2]){0}, name, TENSORD_LIST(__VA_ARGS__))

static const tensord_value *first_output(const tensord_value *reply) {
    return tensord_at(tensord_get(reply, "outputs"), 0);
}

static const tensord_tensor *round_trip(const tensord_tensor *tensor) {
    SUCCEEDS(tensord_call(client, "var.put",
                          TENSORD_MAP({"name", TEXT("x")}, {"value", tensord_tensor_value(tensor)}),
                          NULL));
    tensord_free(result);
    SUCCEEDS(tensord_call(client, "var.get", TENSORD_MAP({"name", TEXT("x")}), &result));
    return tensord_as_tensor(tensord_get(result, "value"));
}

SERVER_TEST(a_call_gives_a_tensor_that_outlives_the_client) {
    float x[] = {1, -2, 3, -4, 5, -6};
    SUCCEEDS(tensord_call(client, "op.run", OP("Relu", TENSORD_DENSE(TENSORD_FLOAT32, x, 2, 3)),
                          &result));
    tensord_close(client);
    client = NULL;
    const tensord_tensor *y = tensord_as_tensor(first_output(result));
    cr_assert(y->dtype == TENSORD_FLOAT32 && y->rank == 2 && y->shape[0] == 2 && y->shape[1] == 3);
    cr_assert_arr_eq(y->data, ((float[]){1, 0, 3, 0, 5, 0}), sizeof x);
}

SERVER_TEST(row_sparse_ragged_and_empty_tensors_come_back_as_they_went) {
    double data[] = {1, 2, 3};
    int64_t rows[] = {7, 0, 4}, offsets[] = {0, 1, 1, 3};
    const tensord_tensor *got =
        round_trip(&(tensord_tensor){TENSORD_FLOAT64, 2, {3, 1}, data, rows, 9});
    cr_assert_eq(got->height, 9);
    cr_assert_arr_eq(got->rows, rows, sizeof rows);

    got = round_trip(&(tensord_tensor){
        TENSORD_FLOAT64, 1, {3}, data, .lod = &(tensord_level){offsets, 4}, .levels = 1});
    cr_assert(!got->rows && got->levels == 1 && got->lod[0].count == 4);
    cr_assert_arr_eq(got->lod[0].offsets, offsets, sizeof offsets);

    got = round_trip(&(tensord_tensor){TENSORD_INT8, 2, {0, 5}});
    cr_assert(got->rank == 2 && got->shape[1] == 5 && tensord_element_count(got) == 0);
}

SERVER_TEST(a_refusal_has_its_code_and_leaves_the_connection_usable) {
    FAILS(tensord_call(client, "var.get", TENSORD_MAP({"name", TEXT("absent")}), &result),
          TENSORD_NOT_FOUND, "absent");
    cr_assert_null(result);
    SUCCEEDS(tensord_call(client, "server.ping", tensord_nil(), NULL));
}

SERVER_TEST(bad_arguments_are_refused_before_anything_is_sent) {
    float x[1] = {0};
    tensord_value cycle = {TENSORD_TYPE_LIST, 1, .items = &cycle};
    FAILS(tensord_call(client, "op.run", OP("Relu", cycle), NULL), TENSORD_INVALID_ARGUMENT,
          "nest");
    FAILS(tensord_call(client, "op.run", OP("Relu", TENSORD_DENSE(TENSORD_FLOAT32, x, -1)), NULL),
          TENSORD_INVALID_ARGUMENT, "-1");
    FAILS(tensord_call(client, "op.run", OP("Relu", TENSORD_DENSE(TENSORD_FLOAT32, NULL, 1)), NULL),
          TENSORD_INVALID_ARGUMENT, "no data");
    FAILS(tensord_call(client, "op.run", OP("Relu", TENSORD_DENSE(99, x, 1)), NULL),
          TENSORD_INVALID_TYPE, "99");
    FAILS(tensord_call(client, "op.run", TEXT("Relu"), NULL), TENSORD_INVALID_TYPE, "map");
    SUCCEEDS(tensord_call(client, "server.ping", tensord_nil(), NULL));
}

SERVER_TEST(pipelined_replies_are_received_once_each_in_any_order) {
    uint32_t ids[100];
    for (int32_t i = 0; i < 100; i++)
        SUCCEEDS(tensord_send(client, "op.run", OP("Neg", TENSORD_DENSE(TENSORD_INT32, &i, 1)),
                              &ids[i]));
    for (int i = 0; i < 100; i++) {
        int which = i * 37 % 100;
        tensord_free(result);
        SUCCEEDS(tensord_receive(client, ids[which], &result));
        cr_assert_eq(tensord_as_number(first_output(result)), -which);
    }
    FAILS(tensord_receive(client, ids[0], NULL), TENSORD_NOT_FOUND, "not in flight");
}

SERVER_TEST(sending_more_than_the_server_will_hold_unread_does_not_deadlock) {
    enum { BYTES = 8 << 20, REQUESTS = 24 };
    uint8_t *bytes = malloc(BYTES);
    uint32_t ids[REQUESTS];
    for (int i = 0; i < REQUESTS; i++) {
        memset(bytes, i, BYTES);
        SUCCEEDS(tensord_send(client, "op.run",
                              OP("Identity", TENSORD_DENSE(TENSORD_UINT8, bytes, BYTES)), &ids[i]));
    }
    for (int i = 0; i < REQUESTS; i++) {
        tensord_free(result);
        SUCCEEDS(tensord_receive(client, ids[i], &result));
        cr_assert_eq(
            memcmp(tensord_as_tensor(first_output(result))->data, memset(bytes, i, BYTES), BYTES),
            0);
    }
    free(bytes);
}

SERVER_TEST(an_endless_request_can_be_cancelled) {
    tensord_value names = TENSORD_LIST(TEXT("go"), TEXT("x"));
    tensord_value ports =
        TENSORD_LIST(TENSORD_MAP({"name", TEXT("i")}), TENSORD_MAP({"name", TEXT("go")}),
                     TENSORD_MAP({"name", TEXT("x")}));
    tensord_value body =
        TENSORD_MAP({"inputs", ports}, {"nodes", tensord_list(NULL, 0)}, {"outputs", names});
    tensord_value yes = tensord_tensor_value(&(tensord_tensor){TENSORD_BOOL, .data = "\1"});
    tensord_value arguments =
        TENSORD_MAP({"op", TEXT("Loop")}, {"inputs", TENSORD_LIST(TEXT(""), yes, yes)},
                    {"outputs", TENSORD_LIST(TEXT("y"))}, {"attrs", TENSORD_MAP({"body", body})});
    uint32_t id;
    SUCCEEDS(tensord_send(client, "op.run", arguments, &id));
    SUCCEEDS(tensord_cancel(client, id));
    FAILS(tensord_receive(client, id, NULL), TENSORD_CANCELLED, "");
    SUCCEEDS(tensord_call(client, "var.list", tensord_nil(), NULL));
}

SERVER_TEST(a_server_that_is_gone_is_unavailable_and_raises_no_signal) {
    cr_assert(td_private_server_stop());
    for (int attempt = 0; attempt < 2; attempt++)
        FAILS(tensord_call(client, "server.ping", tensord_nil(), NULL), TENSORD_UNAVAILABLE, "");
}

Test(values, a_malformed_address_is_named_in_its_refusal) {
    static const char *const addresses[] = {
        "", "localhost", ":1", "127.0.0.1:", "127.0.0.1:x", "127.0.0.1:65536", "[]:1", "unix:"};
    for (size_t i = 0; i < TD_COUNT_OF(addresses); i++) {
        FAILS(tensord_connect(&(tensord_options){.address = addresses[i]}, &client),
              TENSORD_INVALID_ARGUMENT, addresses[i]);
        cr_assert_eq(tensord_call(client, "server.ping", tensord_nil(), NULL),
                     TENSORD_INVALID_ARGUMENT);
        tensord_close(client);
    }
}

Test(values, lookups_pass_on_what_is_absent_or_of_another_type) {
    tensord_value map = TENSORD_MAP({"list", TENSORD_LIST(tensord_real(0.5), TEXT("word"))});
    cr_assert_eq(tensord_as_number(tensord_at(tensord_get(&map, "list"), 0)), 0.5);
    cr_assert_str_eq(tensord_as_string(tensord_at(tensord_get(&map, "list"), 1)), "word");
    cr_assert_null(tensord_as_tensor(tensord_at(tensord_get(&map, "list"), 2)));
    cr_assert_null(tensord_get(tensord_get(&map, "list"), "key"));
    cr_assert(isnan(tensord_as_number(tensord_at(tensord_get(&map, "other"), 0))));
}

Test(values, the_public_enumerations_have_the_names_of_the_protocol) {
    static const tensord_dtype dtypes[] = {
        TENSORD_BOOL,     TENSORD_INT8,    TENSORD_INT16,  TENSORD_INT32,  TENSORD_INT64,
        TENSORD_UINT8,    TENSORD_UINT16,  TENSORD_UINT32, TENSORD_UINT64, TENSORD_FLOAT16,
        TENSORD_BFLOAT16, TENSORD_FLOAT32, TENSORD_FLOAT64};
    static const char *const names[] = {"bool",     "int8",    "int16",  "int32",  "int64",
                                        "uint8",    "uint16",  "uint32", "uint64", "float16",
                                        "bfloat16", "float32", "float64"};
    for (size_t i = 0; i < TD_COUNT_OF(dtypes); i++)
        cr_assert_str_eq(tensord_dtype_name(dtypes[i]), names[i]);
    cr_assert_str_eq(tensord_status_name(TENSORD_DEADLINE_EXCEEDED), "deadline_exceeded");
    cr_assert_null(tensord_status_name(99));
}
