/* Stands in for Criterion in the kernel tests under qemu-user, which lacks the ptrace that
 * Criterion starts each test with. Tests run one after another as the program starts, and the first
 * failure ends it. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((weak)) int main(void) {
    return EXIT_SUCCESS;
}

#define TestSuite(suite, ...) extern int suite##_has_no_options_here
#define Test(suite, name, ...)                                                                     \
    static void suite##_##name(void);                                                              \
    __attribute__((constructor)) static void run_##suite##_##name(void) {                          \
        fprintf(stderr, "%s: %s\n", #suite, #name);                                                \
        suite##_##name();                                                                          \
    }                                                                                              \
    static void suite##_##name(void)

#define cr_skip_test(reason) return (void)fprintf(stderr, "    skipped: %s\n", reason)
#define cr_assert_fail(...)                                                                        \
    (fprintf(stderr, "%s:%d: FAILED: ", __FILE__, __LINE__), fprintf(stderr, "" __VA_ARGS__),      \
     fputc('\n', stderr), _Exit(EXIT_FAILURE))
#define cr_assert(condition, ...) ((condition) ? (void)0 : cr_assert_fail(__VA_ARGS__))
#define cr_assert_eq(a, b, ...) cr_assert((a) == (b), __VA_ARGS__)
#define cr_assert_lt(a, b, ...) cr_assert((a) < (b), __VA_ARGS__)
#define cr_assert_not_null(pointer, ...) cr_assert((pointer) != NULL, __VA_ARGS__)
#define cr_assert_arr_eq(a, b, bytes, ...) cr_assert(memcmp(a, b, bytes) == 0, __VA_ARGS__)
#define cr_assert_float_eq(a, b, bound, ...) cr_assert(fabs((a) - (b)) <= (bound), __VA_ARGS__)
