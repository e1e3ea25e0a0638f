/* Copies rows of A for the 8-bit product. In a convolution, the row of an output pixel is the patch
 * of input under its window, tap by tap. Any thread. */
#pragma once

#include "compute/cpu/integer/byte_gemm.h"
#include "compute/ops/vision/window.h"

/* Channels-last images, of which a patch takes `channels` adjacent channels. */
typedef struct {
    const td_window *window; /* NULL if each pixel is its own patch, as the rows of a matrix are */
    const uint8_t *x;        /* at the first of those channels */
    int64_t channels, pixel_stride;
    const uint8_t *padding; /* the byte that pads each image, `padding_step` apart */
    int64_t padding_step;
} td_byte_images;

typedef struct {
    /* The patches of `rows->count` output pixels, from `first` on. */
    void (*gather)(const td_byte_images *images, int64_t first, const td_byte_rows *rows);
} td_byte_patch_routines;
TD_DECLARE_INTEGER_ROUTINES(td_byte_patch_routines, td_byte_patches);
