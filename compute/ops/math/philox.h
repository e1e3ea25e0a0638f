/* The generator behind the internal op RandomDraw, in the C that CUDA also compiles: Philox4x32-10
 * (Salmon et al., SC11). Each block of bits is a function of the key and the block's number, so
 * elements can be drawn in any order, and every back end draws the same ones. */
#pragma once

#include "compute/ops/common/formulas.h"

typedef struct {
    uint32_t words[4];
} td_random_block;

#define TD_PHILOX_ROUNDS 10

/* The first half of `key` is the generator's key, and the second the high half of its counter. */
TD_PORTABLE td_random_block td_philox_counter(const int64_t *key, uint64_t block) {
    td_random_block bits = {{(uint32_t)block, (uint32_t)(block >> 32), (uint32_t)key[1],
                             (uint32_t)((uint64_t)key[1] >> 32)}};
    return bits;
}

TD_PORTABLE td_random_block td_philox_round(td_random_block x, const int64_t *key,
                                            uint32_t round_number) {
    uint32_t key0 = (uint32_t)key[0] + (round_number * 0x9E3779B9U);
    uint32_t key1 = (uint32_t)((uint64_t)key[0] >> 32) + (round_number * 0xBB67AE85U);
    uint32_t high0 = (uint32_t)((uint64_t)x.words[0] * 0xD2511F53U >> 32);
    uint32_t high2 = (uint32_t)((uint64_t)x.words[2] * 0xCD9E8D57U >> 32);
    td_random_block bits = {{high2 ^ x.words[1] ^ key0, x.words[2] * 0xCD9E8D57U,
                             high0 ^ x.words[3] ^ key1, x.words[0] * 0xD2511F53U}};
    return bits;
}

TD_PORTABLE td_random_block td_philox(const int64_t *key, uint64_t block) {
    td_random_block bits = td_philox_counter(key, block);
    for (uint32_t round_number = 0; round_number < TD_PHILOX_ROUNDS; round_number++)
        bits = td_philox_round(bits, key, round_number);
    return bits;
}

/* A block gives four float32 elements, one for each word, or two float64, uniform in [0, 1). */
TD_PORTABLE float td_uniform_float(uint32_t word) {
    return (float)(int32_t)(word >> 8) / (float)(1 << 24);
}

TD_PORTABLE double td_uniform_double(td_random_block bits, int element) {
    uint64_t both = (uint64_t)bits.words[2 * element] << 32 | bits.words[(2 * element) + 1];
    return (double)(both >> 11) / (double)((uint64_t)1 << 53);
}
