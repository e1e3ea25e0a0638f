/* Operands for tests of vector routines. */
#pragma once

#include "compute/cpu/isa.h"

#include <criterion/criterion.h>
#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#define EACH_ISA(isa) for (td_isa isa = 0; isa <= td_isa_best(); isa++)

/* Below, at and above one, two and four vectors of every width. */
#define LONGEST ((4 * TD_MAX_LANES) + 3)
#define EACH_LENGTH(length) for (int64_t length = 1; length <= LONGEST; length++)

/* The end of a page after which any access crashes the process. That catches masked loads and
 * stores too, which a sanitizer does not. It lasts until the test's process ends. */
static inline float *fence(void) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    cr_assert(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return (float *)(pages + page);
}

/* `count` numbers in [-bound, bound) that end at a fence. */
static inline float *noise(float *end, int64_t count, float bound) {
    static uint32_t state = 1;
    for (float *x = end - count; x < end; x++) {
        state = (state * 1664525) + 1013904223;
        *x = (((float)(state >> 8) / (1 << 23)) - 1) * bound;
    }
    return end - count;
}

static inline bool is_near(double actual, double expected, double relative, double absolute) {
    if (!isfinite((float)expected))
        return isnan(expected) ? isnan(actual) : actual == (float)expected;
    return fabs(actual - expected) <= (relative * fabs(expected)) + absolute;
}

/* Criterion's assertions are too slow to make for each element. */
#define EXPECT_NEAR(actual, expected, relative, absolute, format, ...)                             \
    do {                                                                                           \
        double got = (actual), wanted = (expected);                                                \
        if (!is_near(got, wanted, relative, absolute))                                             \
            cr_assert_fail("%.9g, not %.9g: " format, got, wanted, __VA_ARGS__);                   \
    } while (0)
