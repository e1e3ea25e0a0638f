#include "compute/cpu/vector/depthwise.h"

#include "compute/cpu/vector/finish.h"

enum { PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES, SUMS = 8, RUN = SUMS / PANEL_VECTORS };

/* Adjacent outputs that read the same taps. */
typedef struct {
    const td_window *window;
    td_footprint footprint;
    const float *x, *filter, *residual;
    float *y;
    int64_t channels, x_stride, y_stride;
    const td_epilogue *epilogue;
} run;

TD_INLINE void add_line(int pixels, int vectors, int lanes, td_vec *sums, const run *r,
                        const float *x, const float *filter) {
    int64_t tap_step = r->footprint.step[2] * r->channels;
    for (int64_t tap = 0; tap < r->footprint.count[2]; tap++) {
        TD_UNROLL
        for (int64_t v = 0; v < vectors; v++) {
            td_vec weight = td_vec_load(filter + (tap * TD_PANEL_WIDTH) + (v * TD_LANES));
            TD_UNROLL
            for (int64_t i = 0; i < pixels; i++) {
                const float *from = x + (tap * tap_step) + (i * r->x_stride) + (v * TD_LANES);
                td_vec *sum = &sums[(i * vectors) + v];
                *sum = td_vec_fma(td_vec_load_lanes(from, lanes), weight, *sum);
            }
        }
    }
}

/* Some vectors of channels, all in one panel. */
TD_INLINE void convolve_channels(int pixels, int vectors, int lanes, const run *r, int64_t channel,
                                 const float *filter) {
    const td_footprint *footprint = &r->footprint;
    const td_window_axis *axes = r->window->axes;
    td_vec sums[SUMS] = {0};
    for (int64_t plane = 0; plane < footprint->count[0]; plane++)
        for (int64_t line = 0; line < footprint->count[1]; line++) {
            int64_t pixel = (plane * footprint->step[0]) + (line * footprint->step[1]);
            int64_t tap = ((plane * axes[1].kernel) + line) * axes[2].kernel;
            add_line(pixels, vectors, lanes, sums, r, r->x + (pixel * r->channels) + channel,
                     filter + (tap * TD_PANEL_WIDTH));
        }
    TD_UNROLL
    for (int64_t v = 0; v < vectors; v++, channel += TD_LANES) {
        td_finish finish = td_finish_of(r->epilogue, channel, lanes);
        TD_UNROLL
        for (int64_t i = 0; i < pixels; i++)
            td_finish_store(&finish, sums[(i * vectors) + v], r->y, r->residual,
                            (i * r->y_stride) + channel, lanes);
    }
}

TD_INLINE void convolve_run(int pixels, const run *r) {
    int64_t taps = td_window_taps(r->window), channel = 0;
    for (; channel + TD_PANEL_WIDTH <= r->channels; channel += TD_PANEL_WIDTH)
        convolve_channels(pixels, PANEL_VECTORS, TD_LANES, r, channel,
                          r->filter + (channel * taps));
    const float *last_panel = r->filter + (channel * taps);
    for (; channel < r->channels; channel += TD_LANES, last_panel += TD_LANES)
        convolve_channels(pixels, 1, (int)TD_MIN(TD_LANES, r->channels - channel), r, channel,
                          last_panel);
}

static void convolve(const td_conv *conv, const float *x, const float *filter, td_pixel pixel,
                     int64_t count, float *y, int64_t y_stride, const td_epilogue *epilogue) {
    const td_window *window = &conv->window;
    const td_window_axis *axis = &window->axes[2];
    int64_t channels = conv->groups, image = pixel.image * td_window_inputs(window);
    for (int64_t done = 0, pixels = 0; done < count; done += pixels, pixel.at[2] += pixels) {
        run r = {window,   td_window_footprint(window, pixel.at),
                 x,        filter,
                 NULL,     y + (done * y_stride),
                 channels, 0,
                 y_stride, epilogue};
        if (epilogue->residual)
            r.residual = epilogue->residual + (done * y_stride);
        td_tap first = td_first_tap(&r.footprint);
        if (first.valid) {
            r.x += (image + first.pixel) * channels;
            r.filter += td_tap_index(window, &r.footprint, &first) * TD_PANEL_WIDTH;
        } else {
            r.footprint.count[0] = 0;
        }
        int64_t start = td_window_start(axis, pixel.at[2]);
        bool inside = start >= 0 && done + RUN <= count &&
                      start + ((RUN - 1) * axis->stride) + td_window_span(axis) <= axis->input;
        pixels = inside ? RUN : 1;
        if (inside) {
            r.x_stride = axis->stride * channels;
            convolve_run(RUN, &r);
        } else {
            convolve_run(1, &r);
        }
    }
    td_finish_block(epilogue, y, y_stride, count, channels);
}

/* sums[c] += x[i * x_stride + c] * y[i * y_stride + c], over `count` values of i. */
TD_INLINE void add_products(int vectors, int lanes, float *sums, const float *x, int64_t x_stride,
                            const float *y, int64_t y_stride, int64_t count) {
    td_vec partial[SUMS] = {0};
    for (int64_t i = 0; i < count; i++) {
        TD_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            partial[v] = td_vec_fma(td_vec_load_lanes(x + (i * x_stride) + (v * TD_LANES), lanes),
                                    td_vec_load_lanes(y + (i * y_stride) + (v * TD_LANES), lanes),
                                    partial[v]);
    }
    TD_UNROLL
    for (int64_t v = 0; v < vectors; v++, sums += TD_LANES)
        td_vec_store_lanes(sums, td_vec_load_lanes(sums, lanes) + partial[v], lanes);
}

static void add_filter_gradient(const td_conv *conv, const float *x, const float *y_gradient,
                                td_pixel pixel, int64_t count, float *sums) {
    const td_window *window = &conv->window;
    const td_window_axis *axis = &window->axes[2];
    const int64_t channels = conv->groups, taps = td_window_taps(window);
    const int64_t wide = (int64_t)4 * TD_LANES;
    for (int64_t index = 0; index < taps; index++, sums += channels) {
        int64_t tap[TD_WINDOW_AXES];
        td_tap_at(window, index, tap);
        int64_t line = td_line_under(window, &pixel, tap);
        int64_t start = td_window_start(axis, pixel.at[2]) + (tap[2] * axis->dilation);
        td_interval inside = td_steps_within(start, axis->stride, count, axis->input);
        int64_t length = inside.end - inside.first, c = 0;
        if (line < 0 || length == 0)
            continue;
        const float *from =
            x + (((line * axis->input) + start + (inside.first * axis->stride)) * channels);
        const float *given = y_gradient + (inside.first * channels);
        int64_t stride = length > 1 ? axis->stride * channels : 0;
        for (; c + wide <= channels; c += wide)
            add_products(4, TD_LANES, sums + c, from + c, stride, given + c, channels, length);
        for (; c < channels; c += TD_LANES)
            add_products(1, (int)TD_MIN(TD_LANES, channels - c), sums + c, from + c, stride,
                         given + c, channels, length);
    }
}

const td_depthwise_routines TD_VARIANT(td_depthwise) = {convolve, add_filter_gradient};
