/* The generator behind the internal op RandomDraw, in the C that CUDA also compiles: Philox4x32-10
 * (Salmon et al., SC11). Each block of bits is a function of the key and the block's number, so
 * elements can be drawn in any order, and every back end draws the same ones. */
#pragma once

#include "compute/ops/formulas.h"

typedef struct {
    uint32_t words[4];
} td_random_block;

/* The first half of `key` is the generator's key, and the second the high half of its counter. */
TD_PORTABLE td_random_block td_philox(const int64_t *key, uint64_t block) {
    uint32_t key0 = (uint32_t)key[0], key1 = (uint32_t)((uint64_t)key[0] >> 32);
    uint32_t x0 = (uint32_t)block, x1 = (uint32_t)(block >> 32);
    uint32_t x2 = (uint32_t)key[1], x3 = (uint32_t)((uint64_t)key[1] >> 32);
    for (int turn = 0; turn < 10; turn++) {
        uint64_t first = (uint64_t)x0 * 0xD2511F53U, second = (uint64_t)x2 * 0xCD9E8D57U;
        x0 = (uint32_t)(second >> 32) ^ x1 ^ key0;
        x1 = (uint32_t)second;
        x2 = (uint32_t)(first >> 32) ^ x3 ^ key1;
        x3 = (uint32_t)first;
        key0 += 0x9E3779B9U;
        key1 += 0xBB67AE85U;
    }
    td_random_block bits = {{x0, x1, x2, x3}};
    return bits;
}

/* A block gives four float32 or two float64 elements, uniform in [0, 1). */
TD_PORTABLE float td_uniform_float(td_random_block bits, int element) {
    return (float)(bits.words[element] >> 8) / (float)(1 << 24);
}

TD_PORTABLE double td_uniform_double(td_random_block bits, int element) {
    uint64_t both = (uint64_t)bits.words[2 * element] << 32 | bits.words[(2 * element) + 1];
    return (double)(both >> 11) / (double)((uint64_t)1 << 53);
}
