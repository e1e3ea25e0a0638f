/* A narrow B for the products of gemm.h: packed weights that are widened to float32 only in
 * registers, or a few panels at a time. They are halves, or codes that stand for
 *
 *     B[k, j] = (code[k, j] - (zero_points[block, j] + offset)) * scales[block, j]
 *
 * where block = k / block_size.
 *
 * A product has the same bits as if B had been widened and packed beforehand, unless its A is
 * rounded. These structures own nothing, and any thread may read them. */
#pragma once

#include "compute/core/format.h"

/* A matrix in panels. float32 and float16 elements are in those of panels.h, and all others in word
 * panels, where a uint8 may be several codes of fewer `bits`. */
typedef struct {
    const void *data; /* NULL if there is no such matrix */
    td_dtype dtype;
    int bits;
    int64_t panel_bytes; /* 0 if all the panels are one */
} td_panels;

typedef struct {
    td_panels elements;
    td_panels scales, zero_points; /* halves have neither, and codes may lack the second */
    int64_t block_size;
    float offset;
} td_narrow;

/* The part of one from some row and column on. The column is at a panel's edge. */
typedef struct {
    const td_narrow *b;
    int64_t first_depth, first_column;
} td_narrow_part;

/* Whether it is float32 already, and so needs no widening. */
static inline bool td_narrow_is_float32(const td_narrow *b) {
    return b->elements.dtype == TD_FLOAT32 && !b->scales.data;
}

/* A few successive elements of a row of A, rounded to int8 with a scale of their own. */
enum { TD_MOST_GROUPED = 32 };
typedef struct {
    int8_t codes[TD_MOST_GROUPED]; /* in the order in which B's come out of their words */
    float scale;
    float sum;     /* of the codes */
    int32_t start; /* that sum times minus the middle of the range of B's codes */
} td_rounded_group;

/* How many elements a group has. It lies within a block of B. */
static inline int td_group_size(int64_t block_size) {
    return (int)TD_MIN(block_size, TD_MOST_GROUPED);
}

/* Rounded rows are best cut at multiples of this. */
#define TD_ROUNDED_ROW_UNIT 16

/* Group g of row i is groups[g * stride + i]. */
typedef struct {
    td_rounded_group *groups;
    int64_t stride;
} td_rounded_rows;
