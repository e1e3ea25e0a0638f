/* Setting up AMX's tiles, for the files of this folder alone. A thread configures them before each
 * piece of work, and calls _tile_release after it. */
#pragma once

#if defined(__AMX_TILE__)

#include "compute/cpu/vector/vector.h"

/* The operand of LDTILECFG. */
typedef struct {
    _Alignas(64) uint8_t palette;
    uint8_t reserved[15];
    uint16_t bytes[16]; /* in a row of each tile */
    uint8_t rows[16];
} td_tile_shapes;

/* GCC does not know which memory the instructions on tiles read. */
TD_INLINE void td_finish_stores_for_tiles(void) {
    __asm__ volatile("" ::: "memory");
}

TD_INLINE void td_configure_tiles(td_tile_shapes *shapes) {
    shapes->palette = 1;
    __asm__ volatile("ldtilecfg %0" : : "m"(*shapes) : "memory");
}

#endif
