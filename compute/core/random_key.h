/* Derives one key for a random generator from another, the same on every host and device. */
#pragma once

#include "compute/core/portable.h"

#include <stdint.h>

/* SplitMix64's output number `index` from `state`. */
TD_PORTABLE uint64_t td_mix(uint64_t state, uint64_t index) {
    uint64_t bits = state + ((index + 1) * 0x9E3779B97F4A7C15U);
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31);
}

/* A state and a key are each two numbers: a seed, and a position in its stream. The key's position
 * does not depend on the state's seed. So a node that replaces the seed with its own draws the same
 * numbers whatever the seed outside it is, however deep in subgraphs it lies. */
TD_PORTABLE void td_derive_key(const int64_t *state, uint64_t index, int64_t *key) {
    uint64_t seed = td_mix(td_mix(td_mix((uint64_t)state[0], 0), (uint64_t)state[1]), index);
    key[1] = (int64_t)td_mix((uint64_t)state[1], index);
    key[0] = (int64_t)seed;
}
