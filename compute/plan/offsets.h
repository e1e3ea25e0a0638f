/* Hands out offsets in an arena whose size is not yet known, reusing what has been given back. */
#pragma once

#include <stddef.h>

#define TD_MOST_GAPS 64

/* Zero-initialised, it is empty. Of more gaps than it can list, it forgets the smallest. */
typedef struct {
    struct {
        size_t start, end;
    } gaps[TD_MOST_GAPS + 1];
    size_t gap_count;
    size_t size; /* saturates at TD_MAX_WORKSPACE */
} td_offsets;

/* Offsets are multiples of TD_ALIGNMENT. */
size_t td_offsets_take(td_offsets *offsets, size_t bytes);
void td_offsets_give_back(td_offsets *offsets, size_t offset, size_t bytes);
