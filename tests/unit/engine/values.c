#include "protocol/base/map.h"
#include "tests/unit/engine/support.h"

#include <math.h>
#include <stdio.h>

TestSuite(values, .init = open_job, .fini = close_job);

/* No client can make this name. */
Test(values, the_empty_name_has_a_gradient_name_too) {
    td_arena arena = {.account = job.account};
    cr_assert_str_eq(td_gradient_name(&arena, "", &job.error), "@GRAD");
    td_arena_clear(&arena);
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
