#include "compute/cpu/integer/byte_patches.h"

#include "compute/cpu/integer/bytes.h"

/* Two moves that may overlap copy anything from one to two times their size. */
#define COPY_ENDS(to, from, length, size)                                                          \
    (memcpy(to, from, size), memcpy((to) + (length) - (size), (from) + (length) - (size), size))

/* Most pieces are so short that a call of memcpy would cost more than the copy. */
TD_INLINE void copy(uint8_t *to, const uint8_t *from, int64_t length) {
    if (length >= TD_VECTOR_BYTES) {
        const int64_t last = length - TD_VECTOR_BYTES;
        for (int64_t i = 0; i < last; i += TD_VECTOR_BYTES)
            td_ivec_store(to + i, td_ivec_load(from + i));
        td_ivec_store(to + last, td_ivec_load(from + last));
    } else if (length >= 32) {
        COPY_ENDS(to, from, length, 32);
    } else if (length >= 16) {
        COPY_ENDS(to, from, length, 16);
    } else if (length >= 8) {
        COPY_ENDS(to, from, length, 8);
    } else if (length >= 4) {
        COPY_ENDS(to, from, length, 4);
    } else {
        to[0] = from[0];
        to[length / 2] = from[length / 2];
        to[length - 1] = from[length - 1];
    }
}

static void copy_pieces(uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride,
                        int64_t count, int64_t length) {
    for (int64_t i = 0; i < count; i++)
        copy(to + (i * to_stride), from + (i * from_stride), length);
}

/* One line of the windows of some consecutive pixels in a row. */
typedef struct {
    const uint8_t *line; /* of the input; NULL if it is in the padding */
    int64_t start;       /* of the first pixel's window, in that line */
    int64_t count;
    uint8_t padding;
    uint8_t *to;
    int64_t to_stride;
} strip;

/* For a window that is not wholly on the image. */
static void gather_edge(const td_byte_images *images, const strip *s, int64_t pixel) {
    const td_window_axis *axis = &images->window->axes[2];
    const int64_t channels = images->channels, start = s->start + (pixel * axis->stride);
    uint8_t *to = s->to + (pixel * s->to_stride);
    memset(to, s->padding, (size_t)(axis->kernel * channels));
    for (int64_t tap = 0; s->line && tap < axis->kernel; tap++) {
        const int64_t at = start + (tap * axis->dilation);
        if (at >= 0 && at < axis->input)
            copy(to + (tap * channels), s->line + (at * images->pixel_stride), channels);
    }
}

static void gather_strip(const td_byte_images *images, const strip *s) {
    const td_window_axis *axis = &images->window->axes[2];
    const int64_t channels = images->channels, pixel_stride = images->pixel_stride;
    const int64_t room = axis->input - td_window_span(axis) + 1;
    td_interval inside = {0, 0};
    if (s->line && room > 0)
        inside = td_steps_within(s->start, axis->stride, s->count, room);
    for (int64_t i = 0; i < inside.first; i++)
        gather_edge(images, s, i);
    for (int64_t i = inside.end; i < s->count; i++)
        gather_edge(images, s, i);
    if (inside.first == inside.end)
        return;
    const int64_t taps_at_once = axis->dilation == 1 && channels == pixel_stride ? axis->kernel : 1;
    const int64_t start = s->start + (inside.first * axis->stride);
    for (int64_t tap = 0; tap < axis->kernel; tap += taps_at_once)
        copy_pieces(s->to + (inside.first * s->to_stride) + (tap * channels), s->to_stride,
                    s->line + ((start + (tap * axis->dilation)) * pixel_stride),
                    TD_MIN(axis->stride, axis->input) * pixel_stride, inside.end - inside.first,
                    taps_at_once * channels);
}

static void gather(const td_byte_images *images, int64_t first, const td_byte_rows *rows) {
    const td_window *window = images->window;
    if (!window) {
        copy_pieces(rows->data, rows->stride, images->x + (first * images->pixel_stride),
                    images->pixel_stride, rows->count, images->channels);
        return;
    }
    const td_window_axis *across = &window->axes[2];
    td_pixel pixel = td_pixel_at(window, first);
    for (int64_t done = 0; done < rows->count;) {
        strip s = {.start = td_window_start(across, pixel.at[2]),
                   .count = td_pixels_in_row(window, &pixel, rows->count - done),
                   .padding = images->padding[pixel.image * images->padding_step],
                   .to = rows->data + (done * rows->stride),
                   .to_stride = rows->stride};
        int64_t tap[2];
        for (tap[0] = 0; tap[0] < window->axes[0].kernel; tap[0]++)
            for (tap[1] = 0; tap[1] < window->axes[1].kernel; tap[1]++) {
                const int64_t line = across->input ? td_line_under(window, &pixel, tap) : -1;
                s.line =
                    line < 0 ? NULL : images->x + (line * across->input * images->pixel_stride);
                gather_strip(images, &s);
                s.to += across->kernel * images->channels;
            }
        td_pixel_advance(window, &pixel, s.count);
        done += s.count;
    }
}

const td_byte_patch_routines TD_VARIANT(td_byte_patches) = {gather};
