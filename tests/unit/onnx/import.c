/* What the importer promises its C callers. tests/e2e has what clients see of it. */
#include "protocol/onnx/onnx.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

static td_arena files, arena;
static td_error error;

static void clear(void) {
    td_arena_clear(&files);
    td_arena_clear(&arena);
}

TestSuite(onnx, .fini = clear);

typedef struct {
    const uint8_t *data;
    size_t length;
} bytes;

#define TEXT(literal) ((bytes){(const uint8_t *)(literal), sizeof(literal) - 1})

static uint8_t *put_varint(uint8_t *to, size_t value) {
    for (; value >= 0x80; value >>= 7)
        *to++ = (uint8_t)(value | 0x80);
    *to++ = (uint8_t)value;
    return to;
}

/* The parts, as the field of that number; with 0, just the parts. */
static bytes join(size_t number, const bytes *parts, size_t count) {
    size_t length = 0;
    for (size_t i = 0; i < count; i++)
        length += parts[i].length;
    uint8_t *start = td_arena_alloc(&files, 1, length + 20, &error), *next = start;
    if (number > 0)
        next = put_varint(put_varint(next, (number << 3) | 2), length);
    for (size_t i = 0; i < count; i++)
        next = mempcpy(next, parts[i].data, parts[i].length);
    return (bytes){start, (size_t)(next - start)};
}

#define FIELD(number, ...)                                                                         \
    join(number, (bytes[]){__VA_ARGS__}, TD_COUNT_OF(((bytes[]){__VA_ARGS__})))
#define MODEL(...) FIELD(0, FIELD(8, TEXT("\x10\x09")), FIELD(7, __VA_ARGS__))
#define FOUR_BYTES(name) FIELD(0, TEXT("\x08\x04\x10\x02"), FIELD(8, TEXT(name))) /* uint8[4] */
#define EXTERNAL(location)                                                                         \
    FIELD(0, TEXT("\x70\x01"), FIELD(13, FIELD(1, TEXT("location")), FIELD(2, TEXT(location))))

static bytes node_with_subgraph(bytes graph) {
    return FIELD(1, FIELD(4, TEXT("If")), FIELD(5, FIELD(1, TEXT("then_branch")), FIELD(6, graph)));
}

static bytes model_with_external_data(void) {
    bytes softmax = FIELD(1, FIELD(1, TEXT("a")), FIELD(2, TEXT("y")), FIELD(4, TEXT("Softmax")));
    return MODEL(FIELD(5, FOUR_BYTES("a"), EXTERNAL("one")),
                 FIELD(5, FOUR_BYTES("b"), EXTERNAL("one")),
                 node_with_subgraph(FIELD(5, FOUR_BYTES("c"), EXTERNAL("sub/two"))), softmax);
}

static const td_onnx_file FILES[] = {{"one", "1234", 4}, {"sub/two", "5678", 4}};

static td_status import(bytes model, td_graph_desc *graph) {
    return td_onnx_import(model.data, model.length, FILES, TD_COUNT_OF(FILES), &arena, graph,
                          &error);
}

Test(onnx, weights_point_into_the_callers_bytes) {
    bytes model = MODEL(FIELD(5, FOUR_BYTES("a"), FIELD(9, TEXT("wxyz"))),
                        FIELD(5, FOUR_BYTES("b"), EXTERNAL("one")));
    td_graph_desc graph;
    cr_assert_eq(import(model, &graph), TD_OK, "%s", error.message);
    cr_assert_eq(graph.variable_count, 2);
    cr_expect_eq(graph.variables[0].value.data, memmem(model.data, model.length, "wxyz", 4));
    cr_expect_eq(graph.variables[1].value.data, FILES[0].data);
}

Test(onnx, each_location_is_listed_once_with_those_of_subgraphs) {
    bytes model = model_with_external_data();
    td_strings locations;
    cr_assert_eq(td_onnx_locations(model.data, model.length, &arena, &locations, &error), TD_OK);
    cr_assert_eq(locations.count, 2);
    cr_expect_str_eq(locations.items[0], "one");
    cr_expect_str_eq(locations.items[1], "sub/two");
}

Test(onnx, a_location_outside_the_folder_is_never_listed) {
    bytes model = MODEL(FIELD(5, FOUR_BYTES("a"), EXTERNAL("../one")));
    td_strings locations;
    cr_expect_eq(td_onnx_locations(model.data, model.length, &arena, &locations, &error),
                 TD_INVALID_ARGUMENT);
}

Test(onnx, only_paths_within_the_folder_are_safe) {
    const bytes safe[] = {TEXT("w"), TEXT("./a/w.data"), TEXT("..w"), TEXT("a../..."), TEXT("é w")};
    const bytes unsafe[] = {TEXT(""),       TEXT("/w"),    TEXT(".."),   TEXT("../w"), TEXT("a/.."),
                            TEXT("a/../w"), TEXT("..\\w"), TEXT("w\0x"), TEXT("w\n")};
    for (size_t i = 0; i < TD_COUNT_OF(safe); i++)
        cr_expect_eq(td_onnx_check_location((const char *)safe[i].data, safe[i].length, &error),
                     TD_OK, "%s", safe[i].data);
    for (size_t i = 0; i < TD_COUNT_OF(unsafe); i++)
        cr_expect_eq(td_onnx_check_location((const char *)unsafe[i].data, unsafe[i].length, &error),
                     TD_INVALID_ARGUMENT, "%s", unsafe[i].data);
}

Test(onnx, subgraphs_nest_to_the_limit_and_no_further) {
    bytes nested = TEXT("");
    td_graph_desc graph;
    for (int depth = 1; depth <= 1000; depth++) {
        nested = node_with_subgraph(nested);
        if (depth <= TD_MAX_GRAPH_DEPTH + 1 || depth == 1000)
            cr_assert_eq(import(MODEL(nested), &graph),
                         depth <= TD_MAX_GRAPH_DEPTH ? TD_OK : TD_RESOURCE_EXHAUSTED, "%d", depth);
    }
}

Test(onnx, any_allocation_may_fail_and_nothing_leaks) {
    bytes model = model_with_external_data();
    td_graph_desc graph;
    td_account *account = arena.account = td_account_create("test", TD_UNLIMITED, NULL);
    long allowed = 0;
    for (bool ran_out = true; ran_out; allowed++) {
        td_memory_fail_after(allowed);
        td_status status = import(model, &graph);
        ran_out = td_memory_fail_after(-1) < 0;
        cr_assert_eq(status, ran_out ? TD_RESOURCE_EXHAUSTED : TD_OK);
        td_arena_clear(&arena);
        cr_assert_eq(td_account_used(account), 0);
    }
    cr_expect_gt(allowed, 3);
    td_account_release(account);
}
