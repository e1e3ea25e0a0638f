/* One vector of channels at a time goes along each line. It loads each column of the input once,
 * and adds it to the up to three outputs whose windows it is in. */
#include "compute/cpu/vector/vision/depthwise3x3.h"

#include "compute/cpu/vector/finish.h"

/* The filter of a vector of channels, times the epilogue's scale, and the rest of the epilogue. */
typedef struct {
    td_vec taps[3][3]; /* by line, then by column */
    td_vec shift, low, high;
} filter_vector;

/* What a copy of the loops is specialised for. */
typedef struct {
    int stride;
    int first_line, end_line; /* the lines of the window that are on the image */
    int lanes;
} specialization;

/* A line of the output, and a cursor on the input under it. */
typedef struct {
    const float *x; /* the next column, in the window's middle line */
    int64_t x_line_stride, x_stride;
    float *y;
    int64_t y_stride;
} cursor;

typedef struct {
    td_vec lines[3];
} column;

TD_INLINE column next_column(specialization f, cursor *at) {
    column loaded = {0};
    TD_UNROLL
    for (int line = f.first_line; line < f.end_line; line++)
        loaded.lines[line] = td_vec_load_lanes(at->x + ((line - 1) * at->x_line_stride), f.lanes);
    at->x += at->x_stride;
    return loaded;
}

/* Adds the products of a column of the input and column `tap` of the filter. */
TD_INLINE td_vec add(specialization f, td_vec sum, column x, const filter_vector *filter, int tap) {
    TD_UNROLL
    for (int line = f.first_line; line < f.end_line; line++)
        sum = td_vec_fma(x.lines[line], filter->taps[line][tap], sum);
    return sum;
}

/* The next vector of channels will write the cache line after this one. */
TD_INLINE void put(specialization f, td_vec sum, const filter_vector *filter, cursor *at) {
    td_vec_store_lanes(at->y, td_vec_min(filter->high, td_vec_max(filter->low, sum)), f.lanes);
    __builtin_prefetch(at->y + TD_PANEL_WIDTH, 1);
    at->y += at->y_stride;
}

/* At the top of the loop, `sum` has the first column of its window. */
TD_INLINE void convolve_line(specialization f, const filter_vector *filter,
                             const td_window_axis *across, cursor at) {
    const bool ends_in_padding = td_window_start(across, across->output - 1) + 2 >= across->input;
    td_vec sum = filter->shift;
    if (across->before == 0)
        sum = add(f, sum, next_column(f, &at), filter, 0);
    column middle = next_column(f, &at);
    for (int64_t left = across->output - 1; left > 0; left--) {
        column last = next_column(f, &at);
        put(f, add(f, add(f, sum, middle, filter, 1), last, filter, 2), filter, &at);
        sum = add(f, filter->shift, f.stride == 1 ? middle : last, filter, 0);
        middle = f.stride == 1 ? last : next_column(f, &at);
    }
    sum = add(f, sum, middle, filter, 1);
    put(f, ends_in_padding ? sum : add(f, sum, next_column(f, &at), filter, 2), filter, &at);
}

TD_INLINE filter_vector load_filter(const float *filter, const td_epilogue *epilogue,
                                    int64_t channel, int lanes) {
    const td_finish finish = td_finish_of(epilogue, channel, lanes);
    const int64_t place = channel % TD_PANEL_WIDTH;
    const float *taps = filter + ((channel - place) * 9) + place;
    filter_vector loaded = {.shift = finish.shift, .low = finish.low, .high = finish.high};
    TD_UNROLL
    for (int64_t tap = 0; tap < 9; tap++)
        loaded.taps[tap / 3][tap % 3] = td_vec_load(taps + (tap * TD_PANEL_WIDTH)) * finish.scale;
    return loaded;
}

/* The arguments of `convolve`. */
typedef struct {
    td_window_axis down, across;
    int64_t channels;
    const float *x, *filter;
    td_interval lines;
    float *y;
    int64_t y_stride;
    const td_epilogue *epilogue;
} band;

TD_INLINE void convolve_vector(int stride, int lanes, const band *b, int64_t channel) {
    const filter_vector filter = load_filter(b->filter, b->epilogue, channel, lanes);
    cursor at = {.x_line_stride = b->across.input * b->channels,
                 .x_stride = b->channels,
                 .y = b->y + channel,
                 .y_stride = b->y_stride};
    for (int64_t line = b->lines.first; line < b->lines.end; line++) {
        const int64_t middle = td_window_start(&b->down, line) + 1;
        at.x = b->x + (middle * at.x_line_stride) + channel;
        if (middle == 0)
            convolve_line((specialization){stride, 1, 3, lanes}, &filter, &b->across, at);
        else if (middle == b->down.input - 1)
            convolve_line((specialization){stride, 0, 2, lanes}, &filter, &b->across, at);
        else
            convolve_line((specialization){stride, 0, 3, lanes}, &filter, &b->across, at);
        at.y += b->across.output * b->y_stride;
    }
}

TD_INLINE void convolve_band(int stride, const band *b) {
    TD_EACH_VECTOR(b->channels, convolve_vector(stride, count, b, i));
}

static void convolve(const td_conv *conv, const float *x, const float *filter, td_interval lines,
                     float *y, int64_t y_stride, const td_epilogue *epilogue) {
    const td_window_axis *axes = conv->window.axes;
    const band b = {axes[1], axes[2], conv->groups, x, filter, lines, y, y_stride, epilogue};
    if (b.across.stride == 1)
        convolve_band(1, &b);
    else
        convolve_band(2, &b);
    td_finish_block(epilogue, y, y_stride, (lines.end - lines.first) * b.across.output, b.channels);
}

const td_depthwise3x3_routines TD_VARIANT(td_depthwise3x3) = {convolve};
