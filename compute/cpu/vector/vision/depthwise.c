/* A vector holds neighbouring channels of one pixel, so a depthwise convolution is an element-wise
 * multiply-add for each tap. A row of outputs is taken in runs of RUN pixels by one panel of
 * channels, whose sums stay in registers. A pixel with much padding under it is taken alone.
 *
 * The loops are written once, as inline functions of a `specialization` whose fields are constants.
 * DEFINE_ROW makes a copy of them for each common kernel size, stride and group width. */
#include "compute/cpu/vector/vision/depthwise.h"

#include "compute/cpu/vector/finish.h"

enum {
    PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES,
    SUMS = 8,
    RUN = SUMS / PANEL_VECTORS,
    WIDEST = 7
};

/* One row of outputs, and the lines of the input and of the filter that it meets. */
typedef struct {
    const td_window_axis *axis;
    const float *x, *filter;
    int64_t planes, lines;
    int64_t x_plane_stride, x_line_stride, filter_plane_stride, filter_line_stride;
    int64_t channels, group, depth, y_stride;
    float *y;
    td_epilogue epilogue;
} row;

/* Some adjacent outputs, from offset `y` on. Their windows begin at pixel `start` of the line, and
 * the steps from there that are not in the padding are those `inside`. */
typedef struct {
    int64_t y, start;
    td_interval inside;
} run;

/* What a copy of the loops is specialised for. If `kernel` is set, windows overlap and have no
 * gaps, so that each input is loaded once for all the outputs that it counts in. */
typedef struct {
    int pixels, kernel, stride, group;
    int vectors, lanes;
} specialization;

TD_INLINE void add_sliding(specialization f, td_vec *sums, const row *r, run at, const float *x,
                           const float *filter) {
    TD_UNROLL
    for (int64_t v = 0; v < f.vectors; v++) {
        td_vec weights[WIDEST];
        TD_UNROLL
        for (int64_t tap = 0; tap < f.kernel; tap++)
            weights[tap] = td_vec_load(filter + (tap * TD_PANEL_WIDTH) + (v * TD_LANES));
        TD_UNROLL
        for (int step = 0; step < ((f.pixels - 1) * f.stride) + f.kernel; step++) {
            bool may_be_padding =
                step < f.kernel / 2 || step >= (f.pixels - 1) * f.stride + f.kernel / 2 + 1;
            if (may_be_padding && (step < at.inside.first || step >= at.inside.end))
                continue;
            td_vec input =
                td_vec_load_lanes(x + ((at.start + step) * r->channels) + (v * TD_LANES), f.lanes);
            TD_UNROLL
            for (int i = 0; i < f.pixels; i++) {
                int tap = step - (i * f.stride);
                if (tap >= 0 && tap < f.kernel)
                    sums[(i * f.vectors) + v] =
                        td_vec_fma(input, weights[tap], sums[(i * f.vectors) + v]);
            }
        }
    }
}

/* Each lane of vector `v` of a panel is an output channel. This loads, for each, the input channel
 * that is number `member` in its group. */
TD_INLINE td_vec load_members(specialization f, const float *panel, int64_t v, int member) {
    if (f.group >= TD_LANES)
        return td_vec_splat(panel[(v * TD_LANES / f.group * f.group) + member]);
    td_vec all = td_vec_load_lanes(panel + (v * TD_LANES), f.lanes);
#define MEMBER(lane, source) (source)[(lane) / f.group * f.group + member]
    return (td_vec){TD_EACH_LANE(MEMBER, all)};
#undef MEMBER
}

TD_INLINE void add_taps(specialization f, td_vec *sums, const row *r, run at, const float *x,
                        const float *filter) {
    for (int64_t tap = at.inside.first; tap < at.inside.end; tap++) {
        TD_UNROLL
        for (int step = 0; step < f.group * f.vectors; step++) {
            int64_t member = step / f.vectors, v = step % f.vectors;
            td_vec weight = td_vec_load(filter + (((tap * f.group) + member) * TD_PANEL_WIDTH) +
                                        (v * TD_LANES));
            TD_UNROLL
            for (int64_t i = 0; i < f.pixels; i++) {
                int64_t pixel = at.start + (tap * r->axis->dilation) + (i * r->axis->stride);
                td_vec input = load_members(f, x + (pixel * r->channels), v, (int)member);
                sums[(i * f.vectors) + v] = td_vec_fma(input, weight, sums[(i * f.vectors) + v]);
            }
        }
    }
}

/* Some vectors of channels, all in one panel. */
TD_INLINE void convolve_channels(specialization f, const row *r, run at, int64_t channel,
                                 const float *filter) {
    td_vec sums[SUMS];
    TD_UNROLL
    for (int i = 0; i < SUMS; i++)
        sums[i] = td_vec_zero();
    for (int64_t plane = 0; plane < r->planes; plane++)
        for (int64_t line = 0; line < r->lines; line++) {
            const float *x =
                r->x + (plane * r->x_plane_stride) + (line * r->x_line_stride) + channel;
            const float *taps =
                filter + (plane * r->filter_plane_stride) + (line * r->filter_line_stride);
            if (f.kernel)
                add_sliding(f, sums, r, at, x, taps);
            else
                add_taps(f, sums, r, at, x, taps);
        }
    TD_UNROLL
    for (int64_t v = 0; v < f.vectors; v++, channel += TD_LANES) {
        td_finish finish = td_finish_of(&r->epilogue, channel, f.lanes);
        TD_UNROLL
        for (int64_t i = 0; i < f.pixels; i++)
            td_finish_store(&finish, sums[(i * f.vectors) + v], r->y, r->epilogue.residual,
                            at.y + (i * r->y_stride) + channel, f.lanes);
    }
}

TD_INLINE void convolve_run(specialization f, const row *r, run at) {
    f.vectors = PANEL_VECTORS;
    f.lanes = TD_LANES;
    int64_t channel = 0;
    for (; channel + TD_PANEL_WIDTH <= r->channels; channel += TD_PANEL_WIDTH)
        convolve_channels(f, r, at, channel, r->filter + (channel * r->depth));
    const float *last_panel = r->filter + (channel * r->depth);
    for (f.vectors = 1; f.group == 1 && channel < r->channels;
         channel += TD_LANES, last_panel += TD_LANES) {
        f.lanes = (int)TD_MIN(TD_LANES, r->channels - channel);
        convolve_channels(f, r, at, channel, last_panel);
    }
}

__attribute__((noinline)) static void convolve_one(const row *r, int64_t output, int64_t y) {
    int64_t start = td_window_start(r->axis, output);
    td_interval taps = td_steps_within(start, r->axis->dilation, r->axis->kernel, r->axis->input);
    run at = {y, start, taps};
    if (r->group == 1)
        convolve_run((specialization){.pixels = 1, .group = 1}, r, at);
    else if (r->group == 4)
        convolve_run((specialization){.pixels = 1, .group = 4}, r, at);
    else
        convolve_run((specialization){.pixels = 1, .group = 8}, r, at);
}

/* Takes runs of RUN outputs wherever those have little enough padding, and single outputs
 * elsewhere. The last run may overlap the one before it. */
TD_INLINE void convolve_row(int kernel, int stride, int group, const row *shared, int64_t output,
                            int64_t count) {
    const row r = *shared; /* a copy, so the compiler knows that no store changes it */
    const td_window_axis axis = *r.axis;
    const int64_t reach = ((RUN - 1) * axis.stride) + td_window_span(&axis), margin = kernel / 2;
    for (int64_t done = 0; done < count;) {
        int64_t first = TD_MIN(done, count - RUN), start = td_window_start(&axis, output + first);
        if (first < 0 || done + 1 == count || start < -margin ||
            start + reach > axis.input + margin) {
            convolve_one(shared, output + done, done * r.y_stride);
            done++;
            continue;
        }
        td_interval inside = {kernel ? -start : 0, kernel ? axis.input - start : axis.kernel};
        convolve_run((specialization){RUN, kernel, stride, group}, &r,
                     (run){first * r.y_stride, start, inside});
        done = first + RUN;
    }
}

typedef void row_function(const row *r, int64_t output, int64_t count);

#define DEFINE_ROW(name, kernel, stride, group)                                                    \
    static void name(const row *r, int64_t output, int64_t count) {                                \
        convolve_row(kernel, stride, group, r, output, count);                                     \
    }
DEFINE_ROW(row_of_any, 0, 0, 1)
DEFINE_ROW(row_of_fours, 0, 0, 4)
DEFINE_ROW(row_of_eights, 0, 0, 8)
DEFINE_ROW(row_3_by_1, 3, 1, 1)
DEFINE_ROW(row_3_by_2, 3, 2, 1)
DEFINE_ROW(row_5_by_1, 5, 1, 1)
DEFINE_ROW(row_5_by_2, 5, 2, 1)
DEFINE_ROW(row_7_by_1, 7, 1, 1)

static row_function *function_for(const td_window_axis *axis, int64_t group) {
    if (group > 1)
        return group == 4 ? row_of_fours : row_of_eights;
    static row_function *const sliding[WIDEST + 1][2] = {
        [3] = {row_3_by_1, row_3_by_2}, [5] = {row_5_by_1, row_5_by_2}, [7] = {row_7_by_1}};
    bool slides = axis->dilation == 1 && axis->kernel <= WIDEST && axis->stride <= 2 &&
                  sliding[axis->kernel][axis->stride - 1];
    return slides ? sliding[axis->kernel][axis->stride - 1] : row_of_any;
}

static row row_of(const td_conv *conv, const float *x, const float *filter, td_pixel pixel) {
    td_window whole_lines = conv->window;
    const td_window_axis *axes = conv->window.axes;
    whole_lines.axes[2] = (td_window_axis){axes[2].input, 1, axes[2].kernel, 1, 1};
    pixel.at[2] = 0;
    td_footprint footprint = td_window_footprint(&whole_lines, pixel.at);
    td_tap first = td_first_tap(&footprint);
    row r = {&axes[2],
             x,
             filter,
             .channels = conv->groups * conv->inputs,
             .group = conv->inputs,
             .depth = td_window_taps(&conv->window) * conv->inputs};
    if (!first.valid)
        return r;
    r.x += ((pixel.image * td_window_inputs(&conv->window)) + first.pixel) * r.channels;
    r.filter += td_tap_index(&conv->window, &footprint, &first) * r.group * TD_PANEL_WIDTH;
    r.planes = footprint.count[0];
    r.lines = footprint.count[1];
    r.x_plane_stride = footprint.step[0] * r.channels;
    r.x_line_stride = footprint.step[1] * r.channels;
    r.filter_line_stride = axes[2].kernel * r.group * TD_PANEL_WIDTH;
    r.filter_plane_stride = axes[1].kernel * r.filter_line_stride;
    return r;
}

static void convolve(const td_conv *conv, const float *x, const float *filter, td_pixel pixel,
                     int64_t count, float *y, int64_t y_stride, const td_epilogue *epilogue) {
    row r = row_of(conv, x, filter, pixel);
    r.y = y;
    r.y_stride = y_stride;
    r.epilogue = *epilogue;
    function_for(r.axis, r.group)(&r, pixel.at[2], count);
    td_finish_block(epilogue, y, y_stride, count, r.channels);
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

static void add_channels(const td_conv *conv, const float *x, const float *y_gradient,
                         td_pixel pixel, int64_t count, float *sums, td_interval block) {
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
        int64_t length = inside.end - inside.first, c = block.first;
        if (line < 0 || length == 0)
            continue;
        const float *from =
            x + (((line * axis->input) + start + (inside.first * axis->stride)) * channels);
        const float *given = y_gradient + (inside.first * channels);
        int64_t stride = length > 1 ? axis->stride * channels : 0;
        for (; c + wide <= block.end; c += wide)
            add_products(4, TD_LANES, sums + c, from + c, stride, given + c, channels, length);
        for (; c < block.end; c += TD_LANES)
            add_products(1, (int)TD_MIN(TD_LANES, channels - c), sums + c, from + c, stride,
                         given + c, channels, length);
    }
}

/* Every tap goes over the same pixels, so it takes as many channels as keep those in the cache. */
static void add_filter_gradient(const td_conv *conv, const float *x, const float *y_gradient,
                                td_pixel pixel, int64_t count, float *sums) {
    int64_t step = td_round_up(td_divide_up(1536, count), (int64_t)4 * TD_LANES);
    for (int64_t first = 0; first < conv->groups; first += step)
        add_channels(conv, x, y_gradient, pixel, count, sums,
                     (td_interval){first, TD_MIN(first + step, conv->groups)});
}

const td_depthwise_routines TD_VARIANT(td_depthwise) = {convolve, add_filter_gradient};
