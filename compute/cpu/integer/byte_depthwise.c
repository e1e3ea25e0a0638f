#include "compute/cpu/integer/byte_depthwise.h"

#include "compute/cpu/integer/bytes.h"

enum { PIXELS = TD_DEPTHWISE_PIXELS, CHANNELS = TD_BYTE_BLOCK_COLUMNS };

TD_INLINE td_ivec paired(td_ivec low, td_ivec high) {
    return low | (td_ivec)((td_uvec)high << 16);
}

/* ---- Weights ---- */

/* `quads` is a vector of channels in the first quad of their panel. */
TD_INLINE td_ivec weights_of_tap(const int8_t *quads, int64_t tap) {
    const td_uvec four = (td_uvec)td_ivec_load(quads + (tap / TD_QUAD_DEPTH * TD_QUAD_BYTES));
    return (td_ivec)(four << (24 - (8 * (tap % TD_QUAD_DEPTH)))) >> 24;
}

static void spread_filter(const td_byte_panels *filter, const td_window *window,
                          int64_t first_panel, int64_t channels, const int32_t *zero_points,
                          td_channel_block *weights) {
    const int64_t width = window->axes[2].kernel;
    for (int64_t j = 0; j < channels; j += TD_LANES) {
        const int8_t *quads = filter->panels +
                              ((first_panel + (j / TD_PANEL_WIDTH)) * filter->panel_bytes) +
                              (j % TD_PANEL_WIDTH * TD_QUAD_DEPTH);
        const td_ivec zero = td_ivec_load(zero_points + j);
        td_channel_block *next = weights;
        for (int64_t line = 0; line < filter->depth; line += 2 * width)
            for (int64_t tap = line; tap < line + width; tap++) {
                const td_ivec upper = weights_of_tap(quads, tap) - zero;
                const td_ivec lower = tap + width < filter->depth
                                          ? weights_of_tap(quads, tap + width) - zero
                                          : (td_ivec){0};
                td_ivec_store(next++->lanes + j, paired(upper & 0xFFFF, lower));
            }
    }
}

/* ---- Bands ---- */

/* Some output pixels in one row. */
typedef struct {
    td_pixel pixel; /* the first */
    int64_t count, band_pixels;
    int32_t flip;              /* for both halves of a lane */
    uint8_t padding[CHANNELS]; /* a pixel of it */
} strip;

/* Pixels of one line of the input, `step` apart. */
typedef struct {
    const uint8_t *at;
    int64_t step;
} run;

/* The line under one of the window's, from pixel `from` on; or the padding. */
static run line_under(const td_byte_images *images, const strip *s, int64_t number, int64_t from) {
    const td_window_axis *axes = images->window->axes;
    int64_t tap[2] = {0, number};
    if (number >= axes[1].kernel) {
        tap[0] = number / axes[1].kernel;
        tap[1] = number % axes[1].kernel;
    }
    const int64_t line =
        tap[0] < axes[0].kernel ? td_line_under(images->window, &s->pixel, tap) : -1;
    if (line < 0)
        return (run){s->padding, 0};
    return (run){images->x + (((line * axes[2].input) + from) * images->pixel_stride),
                 images->pixel_stride};
}

TD_INLINE void widen(td_channel_block *band, run upper, run lower, int64_t pixels, int64_t channels,
                     int32_t flip) {
    for (const td_channel_block *end = band + pixels; band < end; band++) {
        TD_EACH_VECTOR(channels, td_ivec_store(band->lanes + i,
                                               paired(td_load_some_bytes(upper.at + i, count),
                                                      td_load_some_bytes(lower.at + i, count)) ^
                                                   flip));
        upper.at += upper.step;
        lower.at += lower.step;
    }
}

TD_INLINE void fill_bands(const td_byte_images *images, const strip *s, int64_t channels,
                          td_channel_block *band) {
    const td_window_axis *across = &images->window->axes[2];
    const int64_t start = td_window_start(across, s->pixel.at[2]);
    const int64_t needed = ((s->count - 1) * across->stride) + td_window_span(across);
    const int64_t first = TD_MIN(needed, TD_MAX(0, -start));
    const int64_t end = TD_MAX(first, TD_MIN(needed, across->input - start));
    const run padding = {s->padding, 0};
    for (int64_t pair = 0; pair < td_line_pairs(images->window); pair++, band += s->band_pixels) {
        widen(band, padding, padding, first, channels, s->flip);
        if (first < end)
            widen(band + first, line_under(images, s, 2 * pair, start + first),
                  line_under(images, s, (2 * pair) + 1, start + first), end - first, channels,
                  s->flip);
        widen(band + end, padding, padding, needed - end, channels, s->flip);
    }
}

/* ---- Sums ---- */

/* What the loops below need of the window, in pixels of a band. */
typedef struct {
    int64_t pairs, taps, stride, dilation, band_pixels;
} walk;

/* PIXELS pixels by a few vectors of channels from `j` on. */
TD_INLINE void sum_pixels(walk w, const td_channel_block *weights, const td_channel_block *band,
                          td_channel_block *sums, int64_t j, int vectors) {
    td_ivec own[PIXELS][2] = {0};
    for (int64_t pair = 0; pair < w.pairs; pair++, band += w.band_pixels) {
        const td_channel_block *x = band;
        for (int64_t tap = 0; tap < w.taps; tap++, weights++, x += w.dilation) {
            TD_UNROLL
            for (int64_t i = 0; i < (int64_t)PIXELS * vectors; i++) {
                const int64_t p = i % PIXELS, v = i / PIXELS, at = j + (v * TD_LANES);
                own[p][v] = td_add_pair_products(own[p][v], td_ivec_load(weights->lanes + at),
                                                 td_ivec_load(x[p * w.stride].lanes + at));
            }
        }
    }
    TD_UNROLL
    for (int64_t i = 0; i < (int64_t)PIXELS * vectors; i++)
        td_ivec_store(sums[i % PIXELS].lanes + j + (i / PIXELS * TD_LANES),
                      own[i % PIXELS][i / PIXELS]);
}

static void sum_strip(const td_window *window, const strip *s, int64_t channels,
                      const td_channel_block *weights, const td_channel_block *bands,
                      td_channel_block *sums) {
    const td_window_axis *across = &window->axes[2];
    const walk w = {td_line_pairs(window), across->kernel, across->stride,
                    across->kernel > 1 ? across->dilation : 0, s->band_pixels};
    for (int64_t i = 0; i < s->count; i += PIXELS) {
        int64_t j = 0;
        for (; j + TD_LANES < channels; j += (int64_t)2 * TD_LANES)
            sum_pixels(w, weights, bands + (i * w.stride), sums + i, j, 2);
        if (j < channels)
            sum_pixels(w, weights, bands + (i * w.stride), sums + i, j, 1);
    }
}

static void sum(const td_byte_images *images, uint8_t flip, int64_t first, int64_t count,
                const td_channel_block *weights, td_channel_block *bands, td_channel_block *sums) {
    const td_window *window = images->window;
    strip s = {td_pixel_at(window, first), .flip = flip * 0x00010001};
    for (int64_t done = 0; done < count; done += s.count) {
        s.count = td_pixels_in_row(window, &s.pixel, count - done);
        s.band_pixels = td_band_pixels(window, s.count);
        memset(s.padding, images->padding[s.pixel.image * images->padding_step], sizeof s.padding);
        if (images->channels == CHANNELS)
            fill_bands(images, &s, CHANNELS, bands);
        else
            fill_bands(images, &s, images->channels, bands);
        sum_strip(window, &s, images->channels, weights, bands, sums + done);
        td_pixel_advance(window, &s.pixel, s.count);
    }
}

const td_byte_depthwise_routines TD_VARIANT(td_byte_depthwise) = {spread_filter, sum};
