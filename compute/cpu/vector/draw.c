#include "compute/cpu/vector/draw.h"
#include "compute/cpu/vector/vector.h"
#include "compute/ops/math/philox.h"

enum { BLOCKS = 32, FLOATS = 4 * BLOCKS };

/* The generator's loops turned inside out, so that the compiler vectorises across blocks. */
static void draw_blocks(float *restrict y, const int64_t *key, uint64_t first) {
    uint32_t words[4][BLOCKS];
    for (int i = 0; i < BLOCKS; i++) {
        td_random_block bits = td_philox_counter(key, first + (uint64_t)i);
        TD_UNROLL
        for (int word = 0; word < 4; word++)
            words[word][i] = bits.words[word];
    }
    for (uint32_t turn = 0; turn < TD_PHILOX_ROUNDS; turn++) {
        for (int i = 0; i < BLOCKS; i++) {
            td_random_block bits = {{words[0][i], words[1][i], words[2][i], words[3][i]}};
            bits = td_philox_round(bits, key, turn);
            TD_UNROLL
            for (int word = 0; word < 4; word++)
                words[word][i] = bits.words[word];
        }
    }
    for (int i = 0; i < BLOCKS; i++) {
        TD_UNROLL
        for (int word = 0; word < 4; word++)
            y[(4 * i) + word] = td_uniform_float(words[word][i]);
    }
}

static void uniform(float *y, const int64_t *key, uint64_t block, int64_t count) {
    for (; count >= FLOATS; count -= FLOATS, y += FLOATS, block += BLOCKS)
        draw_blocks(y, key, block);
    if (count > 0) {
        float rest[FLOATS];
        draw_blocks(rest, key, block);
        memcpy(y, rest, (size_t)count * sizeof *y);
    }
}

const td_draw_routines TD_VARIANT(td_vector_draw) = {uniform};
