/* Stands in for Criterion in the kernel tests under qemu-user, which lacks the ptrace that
 * Criterion starts each test with. Here a plain fork gives each its own process. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    void (*init)(void), (*fini)(void);
    double timeout;
} suite_options;

/* A tentative definition, which a file's one TestSuite completes. */
static suite_options options_of_suite;

typedef struct listed_test {
    const char *name;
    void (*run)(void);
    const suite_options *options;
    const struct listed_test *next;
} listed_test;

/* Weak, so that the files of a program share one of each. */
__attribute__((weak)) const listed_test *listed_tests;

static inline bool passes(const listed_test *test) {
    pid_t child = fork();
    if (child == 0) {
        if (test->options->init)
            test->options->init();
        test->run();
        if (test->options->fini)
            test->options->fini();
        _Exit(EXIT_SUCCESS);
    }
    int status = 0;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

__attribute__((weak)) int main(void) {
    bool all_passed = listed_tests != NULL;
    for (const listed_test *test = listed_tests; test; test = test->next) {
        bool passed = passes(test);
        fprintf(stderr, "%s %s\n", passed ? "passed" : "FAILED", test->name);
        all_passed &= passed;
    }
    return all_passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

#define TestSuite(suite, ...) static suite_options options_of_suite = {__VA_ARGS__}
#define Test(suite, name, ...)                                                                     \
    static void suite##_##name(void);                                                              \
    __attribute__((constructor)) static void list_##suite##_##name(void) {                         \
        static listed_test test = {#suite ": " #name, suite##_##name, &options_of_suite};          \
        test.next = listed_tests;                                                                  \
        listed_tests = &test;                                                                      \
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
