/* The vector conversions and draws give the bits that their scalar forms do. */
#include "compute/cpu/vector/convert.h"
#include "compute/cpu/vector/draw.h"
#include "compute/ops/math/philox.h"
#include "fenced.h"

#include <string.h>

/* Every pattern of the high 16 bits, over low bits at and beside the ties of both halves. */
enum { HIGHS = 1 << 16, COUNT = (6 * HIGHS) + 5 };

static void fill_with_patterns(void *data, td_dtype dtype) {
    const uint32_t lows[] = {0, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0xF000};
    size_t width = td_dtype_size(dtype);
    for (uint32_t i = 0; i < COUNT; i++) {
        uint64_t bits = (((uint64_t)(i % HIGHS) << 16) | lows[i / HIGHS]) << 32;
        bits = dtype == TD_BOOL ? i % 3 == 0 : bits >> (64 - (8 * width));
        memcpy((char *)data + (i * width), &bits, width);
    }
}

static void expect_as_scalar(td_dtype from, td_dtype to) {
    static uint64_t source[COUNT], actual[COUNT], expected[COUNT];
    size_t width = td_dtype_size(to);
    fill_with_patterns(source, from);
    td_convert(expected, to, source, from, COUNT);
    EACH_ISA(isa) {
        td_vector_convert(isa)->convert(actual, to, source, from, COUNT);
        for (size_t at = 0; at < COUNT * width; at += width) {
            if (memcmp((char *)actual + at, (char *)expected + at, width) == 0)
                continue;
            double both[2]; /* two NaNs may differ in their bits */
            td_convert(&both[0], TD_FLOAT64, (char *)actual + at, to, 1);
            td_convert(&both[1], TD_FLOAT64, (char *)expected + at, to, 1);
            if (!isnan(both[0]) || !isnan(both[1]))
                cr_assert_fail("%s to %s on %s: %a, not %a", td_dtype_name(from), td_dtype_name(to),
                               td_isa_name(isa), both[0], both[1]);
        }
    }
}

Test(convert, vectors_round_as_scalars_do) {
    for (td_dtype dtype = TD_BOOL; td_dtype_in(dtype, TD_ALL_DTYPES); dtype++) {
        expect_as_scalar(dtype, TD_FLOAT32);
        expect_as_scalar(TD_FLOAT32, dtype);
    }
    expect_as_scalar(TD_BOOL, TD_INT64);
    expect_as_scalar(TD_INT32, TD_INT64);
    expect_as_scalar(TD_INT64, TD_INT32);
}

/* A known answer from the generator's authors, whose key and counter are digits of pi. */
Test(draw, the_generator_is_philox) {
    const int64_t key[] = {0x299F31D0A4093822, 0x0370734413198A2E};
    const uint32_t expected[] = {0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1};
    td_random_block bits = td_philox(key, 0x85A308D3243F6A88);
    cr_assert_arr_eq(bits.words, expected, sizeof expected);
}

Test(draw, vectors_draw_what_scalars_do) {
    const int64_t key[] = {-5, 7};
    const uint64_t first = UINT32_MAX - 9;
    float *end = fence();
    EACH_ISA(isa) for (int64_t count = 1; count < 300; count += 7) {
        float *y = end - count;
        td_vector_draw(isa)->uniform(y, key, first, count);
        for (int64_t i = 0; i < count; i++)
            EXPECT_NEAR(y[i],
                        td_uniform_float(td_philox(key, first + (uint64_t)(i / 4)).words[i % 4]), 0,
                        0, "%s", td_isa_name(isa));
    }
}
