/* A convolution is a product of its filter with a matrix that has a row for each output pixel: the
 * patch of input under its window, tap by tap. This finds those rows where they lie in the images,
 * so that the matrix is never built. */
#pragma once

#include "compute/ops/vision/window.h"

/* Bounds of a block. */
#define TD_PATCH_DEPTH 640
#define TD_PATCH_PIECES 64

/* A row comes in pieces that are contiguous in the images: a whole line of the window where
 * channels are few, else one tap, or a chunk of one. A block is a few consecutive pieces. */
typedef struct {
    td_window window;
    int64_t channels, pixel_stride;
    int64_t piece_taps, pieces_per_block, chunks_per_tap, blocks;
} td_patches;

typedef struct {
    int64_t first_tap, first_channel;
    int64_t pieces, length; /* of each piece */
    int64_t first_column;   /* in the whole row */
} td_patch_block;

/* Of `channels` adjacent channels, in images that have `pixel_stride` of them. */
td_patches td_patches_of(const td_window *window, int64_t channels, int64_t pixel_stride);

td_patch_block td_patches_block(const td_patches *patches, int64_t index);

/* Points `pieces[i * block->pieces + j]` at piece j of output pixel `first + i`, given `x`, the
 * first channel in the batch. Pieces that touch the padding are made up in `spare`, which has room
 * for `count * TD_PATCH_DEPTH` floats. */
void td_patches_locate(const td_patches *patches, const td_patch_block *block, const float *x,
                       int64_t first, int64_t count, const float **pieces, float *spare);
