#include "compute/cpu/kernels/vision/patches.h"

#include <string.h>

static const float zeros[TD_PATCH_DEPTH];

td_patches td_patches_of(const td_window *window, int64_t channels, int64_t pixel_stride) {
    td_patches patches = {.window = *window,
                          .channels = channels,
                          .pixel_stride = pixel_stride,
                          .piece_taps = 1,
                          .pieces_per_block = 1,
                          .chunks_per_tap = 1};
    const td_window_axis *line = &window->axes[2];
    int64_t taps = td_window_taps(window);
    if (channels == 0 || taps == 0)
        return patches;
    if (line->dilation == 1 && channels == pixel_stride && channels < 64 &&
        line->kernel * channels <= TD_PATCH_DEPTH)
        patches.piece_taps = line->kernel;
    int64_t pieces = taps / patches.piece_taps, length = patches.piece_taps * channels;
    int64_t most = TD_MIN(TD_MAX(TD_PATCH_DEPTH / length, 1), TD_PATCH_PIECES);
    patches.pieces_per_block = td_even_part(pieces, most, 1);
    patches.chunks_per_tap = td_divide_up(length, TD_PATCH_DEPTH);
    patches.blocks = td_divide_up(pieces, patches.pieces_per_block) * patches.chunks_per_tap;
    return patches;
}

td_patch_block td_patches_block(const td_patches *patches, int64_t index) {
    int64_t first = index / patches->chunks_per_tap * patches->pieces_per_block;
    int64_t left = (td_window_taps(&patches->window) / patches->piece_taps) - first;
    int64_t length = patches->piece_taps * patches->channels;
    int64_t chunk = td_divide_up(length, patches->chunks_per_tap);
    int64_t skipped = index % patches->chunks_per_tap * chunk;
    return (td_patch_block){.first_tap = first * patches->piece_taps,
                            .first_channel = skipped,
                            .pieces = TD_MIN(patches->pieces_per_block, left),
                            .length = TD_MIN(chunk, length - skipped),
                            .first_column = (first * length) + skipped};
}

/* One piece of the patches of some consecutive pixels in a row. */
typedef struct {
    const float *line; /* of the input; NULL if it is in the padding */
    int64_t start;     /* of the first pixel's piece, in that line */
    int64_t count, length;
    const float **pieces;
    int64_t piece_stride;
} strip;

static const float *padded_piece(const td_patches *patches, const strip *s, int64_t pixel,
                                 float **spare) {
    const td_window_axis *axis = &patches->window.axes[2];
    int64_t start = s->start + (pixel * axis->stride), channels = patches->channels;
    int64_t first = TD_MAX(start, 0), end = TD_MIN(start + patches->piece_taps, axis->input);
    if (!s->line || first >= end)
        return zeros;
    float *piece = *spare;
    *spare += s->length;
    memset(piece, 0, (size_t)s->length * sizeof *piece);
    memcpy(piece + ((first - start) * channels), s->line + (first * channels),
           (size_t)((end - first) * channels) * sizeof *piece);
    return piece;
}

static void locate_strip(const td_patches *patches, const strip *s, float **spare) {
    const td_window_axis *axis = &patches->window.axes[2];
    const int64_t stride = axis->stride, pixel_stride = patches->pixel_stride;
    td_interval whole = {0, 0};
    if (s->line && axis->input >= patches->piece_taps)
        whole = td_steps_within(s->start, stride, s->count, axis->input - patches->piece_taps + 1);
    for (int64_t i = 0; i < whole.first; i++)
        s->pieces[i * s->piece_stride] = padded_piece(patches, s, i, spare);
    for (int64_t i = whole.first; i < whole.end; i++)
        s->pieces[i * s->piece_stride] = s->line + ((s->start + (i * stride)) * pixel_stride);
    for (int64_t i = whole.end; i < s->count; i++)
        s->pieces[i * s->piece_stride] = padded_piece(patches, s, i, spare);
}

void td_patches_locate(const td_patches *patches, const td_patch_block *block, const float *x,
                       int64_t first, int64_t count, const float **pieces, float *spare) {
    const td_window *window = &patches->window;
    const td_window_axis *axis = &window->axes[2];
    const td_pixel first_pixel = td_pixel_at(window, first);
    for (int64_t piece = 0; piece < block->pieces; piece++) {
        int64_t tap[TD_WINDOW_AXES];
        td_tap_at(window, block->first_tap + (piece * patches->piece_taps), tap);
        td_pixel pixel = first_pixel;
        for (int64_t done = 0; done < count;) {
            strip s = {.start = td_window_start(axis, pixel.at[2]) + (tap[2] * axis->dilation),
                       .count = td_pixels_in_row(window, &pixel, count - done),
                       .length = block->length,
                       .pieces = pieces + (done * block->pieces) + piece,
                       .piece_stride = block->pieces};
            int64_t line = td_line_under(window, &pixel, tap);
            if (line >= 0 && axis->input > 0)
                s.line = x + (line * axis->input * patches->pixel_stride) + block->first_channel;
            locate_strip(patches, &s, &spare);
            td_pixel_advance(window, &pixel, s.count);
            done += s.count;
        }
    }
}
