#include "protocol/base/map.h"
#include "tests/unit/engine/support.h"

#include <math.h>
#include <stdio.h>

TestSuite(values, .init = open_job, .fini = close_job);

Test(values, a_child_shadows_its_parent_and_is_freed_with_it) {
    td_tensor *outer = put_zeros("x", TD_FLOAT32, TD_SHAPE(1));
    td_tensor *inner = put_zeros("y", TD_FLOAT32, TD_SHAPE(2));
    td_scope *child = NULL, *grandchild = NULL;
    ASSERT_OK(td_scope_create(scope, job.account, &child, &job.error));
    ASSERT_OK(td_scope_create(child, job.account, &grandchild, &job.error));
    cr_assert_eq(td_scope_find(grandchild, "x")->value, outer);
    ASSERT_OK(td_scope_put(child, "x", inner, &job.error));
    cr_assert_eq(td_scope_find(grandchild, "x")->value, inner);
    cr_assert_eq(td_scope_find(scope, "x")->value, outer);
    cr_assert_null(td_scope_find_local(grandchild, "x"));
}

Test(values, gradient_names_invert) {
    td_arena arena = {.account = job.account};
    const char *pairs[][2] = {{"X", "X@GRAD"}, {"XYZ", "XYZ@GRAD"}, {"", "@GRAD"}};
    for (size_t i = 0; i < TD_COUNT_OF(pairs); i++) {
        cr_assert_str_eq(td_gradient_name(&arena, pairs[i][0], &job.error), pairs[i][1]);
        cr_assert_str_eq(td_name_without_gradient(&arena, pairs[i][1], &job.error), pairs[i][0]);
    }
    cr_assert_str_eq(td_name_without_gradient(&arena, "X", &job.error), "X");
    cr_assert_str_eq(td_name_without_gradient(&arena, "a@GRADIENT", &job.error), "a@GRADIENT");
    td_arena_clear(&arena);
}

Test(values, offsets_must_end_at_the_row_count) {
    td_ints lod[] = {{(int64_t[]){0, 2, 3}, 3}, {(int64_t[]){0, 2, 2, 5}, 4}};
    td_literal literal = {TD_RAGGED, TD_INT8, TD_SHAPE(5), "12345", 5, .lod = lod, .levels = 2};
    ASSERT_OK(td_literal_check(&literal, &job.error));
    literal.shape = TD_SHAPE(4);
    literal.bytes = 4;
    ASSERT_FAILS(td_literal_check(&literal, &job.error), TD_INVALID_ARGUMENT, "4 rows");
}

Test(values, packing_loses_nothing) {
    const struct {
        td_format format;
        td_shape shape;
    } cases[] = {{TD_PANELS_LAST, TD_SHAPE(7, 33)},
                 {TD_PANELS_FIRST, TD_SHAPE(15, 300)},
                 {TD_PANELS_FIRST, TD_SHAPE(17, 3, 2, 5)}};
    for (size_t i = 0; i < TD_COUNT_OF(cases); i++) {
        td_tensor *plain = put_zeros("w", TD_FLOAT32, cases[i].shape), *made[2] = {0};
        for (int64_t k = 0; k < td_tensor_count(plain); k++)
            ((float *)plain->data)[k] = (float)k + 1;
        ASSERT_OK(td_tensor_convert(&job, plain, cases[i].format, TD_ON_HOST, &made[0]));
        ASSERT_OK(td_tensor_to_host(&job, made[0], &made[1]));
        cr_assert_neq(memcmp(made[0]->data, plain->data, td_tensor_bytes(plain)), 0);
        cr_assert_eq(memcmp(made[1]->data, plain->data, td_tensor_bytes(plain)), 0);
        td_tensors_release(made, 2);
    }
}

Test(values, float16_rounds_to_the_nearest_and_ties_to_even) {
    for (uint16_t bits = 0; bits < 0x7BFF; bits++) {
        int exponent = bits >> 10;
        float low =
            ldexpf((float)((bits & 0x3FF) | (exponent ? 0x400 : 0)), TD_MAX(exponent, 1) - 25);
        float middle = (low + td_float16_to_float(bits + 1)) / 2;
        if (td_float16_to_float(bits) != low || td_float16_from_float(low) != bits ||
            td_float16_from_float(nextafterf(middle, 0)) != bits ||
            td_float16_from_float(middle) != bits + (bits & 1) ||
            td_float16_from_float(-nextafterf(middle, INFINITY)) != (0x8000 | (bits + 1)))
            cr_assert_fail("at 0x%x", bits);
    }
    cr_assert_eq(td_float16_from_float(65520), 0x7C00);
    cr_assert(isnan(td_float16_to_float(td_float16_from_float(NAN))));
}

Test(values, a_charge_counts_against_every_ancestor) {
    td_account *parent = td_account_create("--memory", 10000, job.account);
    td_account *first = td_account_create("a", TD_UNLIMITED, parent);
    td_account *second = td_account_create("b", TD_UNLIMITED, parent);
    void *block = td_alloc(first, 6000, &job.error);
    cr_assert_not_null(block);
    cr_assert_null(td_alloc(second, 6000, &job.error));
    cr_assert_not_null(strstr(job.error.message, "--memory"));
    cr_assert_eq(td_account_used(second), 0);
    ASSERT_OK(td_recharge(block, second, &job.error));
    cr_assert(td_account_used(first) == 0 && td_account_used(second) == td_account_used(parent));
    td_account_release(first);
    td_account_release(second);
    td_account_release(parent);
    td_free(block);
}

Test(values, a_map_finds_what_is_left_after_removals) {
    static char keys[1000][12];
    td_map map = {.account = job.account};
    for (int i = 0; i < 1000; i++) {
        snprintf(keys[i], sizeof keys[i], "%d", i);
        ASSERT_OK(td_map_put(&map, keys[i], keys[i], &job.error));
    }
    for (int i = 0; i < 1000; i += 3)
        cr_assert_eq(td_map_remove(&map, keys[i]), keys[i]);
    for (int i = 0; i < 1000; i++)
        cr_assert_eq(td_map_get(&map, keys[i]), i % 3 ? keys[i] : NULL);
    td_map_clear(&map);
}

Test(values, a_message_is_always_utf8) {
    td_error_set(&job.error, "%s", "caf\xC3\xA9 \xFF \xE2\x82");
    cr_assert_str_eq(job.error.message, "caf\xC3\xA9 ? \?\?");
}
