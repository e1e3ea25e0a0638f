/* The inner loops of an 8-bit depthwise convolution, for up to TD_BYTE_BLOCK_COLUMNS channels at a
 * time. Any thread.
 *
 * The window's lines are taken two at a time. For a strip of output pixels in one row, the input
 * under each such pair is widened into a band, whose lanes hold a 16-bit value of each line. One
 * instruction then adds the products of two taps, and neighbouring pixels share the widening. */
#pragma once

#include "compute/cpu/integer/byte_patches.h"

/* Strips are summed this many pixels at a time, so a band and the sums need room for as many. */
#define TD_DEPTHWISE_PIXELS 4

static inline int64_t td_line_pairs(const td_window *window) {
    return td_divide_up(window->axes[0].kernel * window->axes[1].kernel, 2);
}

/* How many input pixels a band has for a strip of `count`. */
static inline int64_t td_band_pixels(const td_window *window, int64_t count) {
    const td_window_axis *across = &window->axes[2];
    return ((td_round_up(count, TD_DEPTHWISE_PIXELS) - 1) * across->stride) +
           td_window_span(across);
}

/* The memory of a pixel of a band, or of a tap of the weights. */
typedef struct {
    int32_t lanes[TD_BYTE_BLOCK_COLUMNS];
} td_channel_block;

typedef struct {
    /* Lays out some channels of a filter as [pairs of lines, taps across], less zero points. */
    void (*spread_filter)(const td_byte_panels *filter, const td_window *window,
                          int64_t first_panel, int64_t channels, const int32_t *zero_points,
                          td_channel_block *weights);

    /* The sums of `count` output pixels from `first` on. `flip` is 0x80 for signed images, which
     * makes them unsigned. `bands` has room for all the pairs of lines. */
    void (*sum)(const td_byte_images *images, uint8_t flip, int64_t first, int64_t count,
                const td_channel_block *weights, td_channel_block *bands, td_channel_block *sums);
} td_byte_depthwise_routines;
TD_DECLARE_INTEGER_ROUTINES(td_byte_depthwise_routines, td_byte_depthwise);
