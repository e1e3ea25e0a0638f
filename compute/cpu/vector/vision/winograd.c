/* Each transform of a square is one transform along an axis, applied down the columns and then
 * along the rows. The five of those come first in this file, and transform_square applies any of
 * them. A vector holds neighbouring channels. `size` is the side of a square of outputs: 2 or 4. */
#include "compute/cpu/vector/vision/winograd.h"

#include "compute/cpu/vector/finish.h"

/* Along an axis, squares of 2 use the points 0, 1, -1 and infinity. Squares of 4 use 0, A, -A, B,
 * -B and infinity, where these A and B give much smaller rounding errors than the usual 1 and 2. */
#define A 0.625F
#define B 1.5F
#define WEIGHT_0 (1 / (A * A * B * B))
#define WEIGHT_A (1 / (2 * A * A * (A * A - B * B)))
#define WEIGHT_B (1 / (2 * B * B * (B * B - A * A)))

enum { TAPS = 3, MOST_SIDE = 6, CHUNK = 64 };

/* A transform along one axis. */
typedef void transform(int size, const td_vec *from, td_vec *to);

TD_INLINE void evaluate_input(int size, const td_vec *x, td_vec *to) {
    if (size == 2) {
        to[0] = x[0] - x[2];
        to[1] = x[2] + x[1];
        to[2] = x[2] - x[1];
        to[3] = x[3] - x[1];
        return;
    }
    td_vec even_a = x[4] - (B * B * x[2]), odd_a = x[3] - (B * B * x[1]);
    td_vec even_b = x[4] - (A * A * x[2]), odd_b = x[3] - (A * A * x[1]);
    to[0] = even_a - (A * A * (x[2] - (B * B * x[0])));
    to[1] = even_a + (A * odd_a);
    to[2] = even_a - (A * odd_a);
    to[3] = even_b + (B * odd_b);
    to[4] = even_b - (B * odd_b);
    to[5] = (x[5] - (B * B * x[3])) - (A * A * odd_a);
}

TD_INLINE void evaluate_filter(int size, const td_vec *w, td_vec *to) {
    to[size + 1] = w[2];
    if (size == 2) {
        to[0] = w[0];
        to[1] = (w[0] + w[2] + w[1]) * 0.5F;
        to[2] = (w[0] + w[2] - w[1]) * 0.5F;
        return;
    }
    td_vec even_a = w[0] + (A * A * w[2]), even_b = w[0] + (B * B * w[2]);
    to[0] = w[0] * WEIGHT_0;
    to[1] = (even_a + (A * w[1])) * WEIGHT_A;
    to[2] = (even_a - (A * w[1])) * WEIGHT_A;
    to[3] = (even_b + (B * w[1])) * WEIGHT_B;
    to[4] = (even_b - (B * w[1])) * WEIGHT_B;
}

TD_INLINE void interpolate_output(int size, const td_vec *p, td_vec *y) {
    td_vec even_a = p[1] + p[2], odd_a = p[1] - p[2];
    if (size == 2) {
        y[0] = p[0] + even_a;
        y[1] = odd_a + p[3];
        return;
    }
    td_vec even_b = p[3] + p[4], odd_b = p[3] - p[4];
    y[0] = p[0] + even_a + even_b;
    y[1] = (A * odd_a) + (B * odd_b);
    y[2] = (A * A * even_a) + (B * B * even_b);
    y[3] = p[5] + (A * A * A * odd_a) + (B * B * B * odd_b);
}

TD_INLINE void evaluate_output(int size, const td_vec *y, td_vec *to) {
    to[0] = y[0];
    to[size + 1] = y[size - 1];
    if (size == 2) {
        to[1] = y[0] + y[1];
        to[2] = y[0] - y[1];
        return;
    }
    td_vec even_a = y[0] + (A * A * y[2]), odd_a = y[1] + (A * A * y[3]);
    td_vec even_b = y[0] + (B * B * y[2]), odd_b = y[1] + (B * B * y[3]);
    to[1] = even_a + (A * odd_a);
    to[2] = even_a - (A * odd_a);
    to[3] = even_b + (B * odd_b);
    to[4] = even_b - (B * odd_b);
}

TD_INLINE void interpolate_filter(int size, const td_vec *p, td_vec *w) {
    if (size == 2) {
        w[0] = p[0] + ((p[1] + p[2]) * 0.5F);
        w[1] = (p[1] - p[2]) * 0.5F;
        w[2] = p[3] + ((p[1] + p[2]) * 0.5F);
        return;
    }
    td_vec even_a = (p[1] + p[2]) * WEIGHT_A, even_b = (p[3] + p[4]) * WEIGHT_B;
    w[0] = (p[0] * WEIGHT_0) + even_a + even_b;
    w[1] = ((p[1] - p[2]) * (A * WEIGHT_A)) + ((p[3] - p[4]) * (B * WEIGHT_B));
    w[2] = p[5] + (A * A * even_a) + (B * B * even_b);
}

/* A square of runs of channels, of which only some rows and columns may exist. */
typedef struct {
    int64_t first, row_stride, column_stride;
    td_interval rows, columns;
} grid;

TD_INLINE bool has(const grid *g, int64_t row, int64_t column) {
    return row >= g->rows.first && row < g->rows.end && column >= g->columns.first &&
           column < g->columns.end;
}

TD_INLINE int64_t index_in(const grid *g, int64_t row, int64_t column) {
    return g->first + (row * g->row_stride) + (column * g->column_stride);
}

TD_INLINE grid whole_grid(int64_t side, int64_t stride, int64_t first) {
    return (grid){first, side * stride, stride, {0, side}, {0, side}};
}

/* A transform from squares of side `from_side` to those of `to_side`. */
typedef struct {
    transform *along;
    int size, from_side, to_side;
    const float *from;
    float *to;
    const td_epilogue *epilogue; /* or NULL */
} pass;

/* The runs that a transform along one axis reads and writes. */
typedef struct {
    const float *from[MOST_SIDE], *residual[MOST_SIDE];
    float *to[MOST_SIDE];
    bool finishes;
    int64_t first_channel;
} line;

TD_INLINE void transform_vector(const pass p, const line *l, int64_t c, int lanes) {
    td_vec given[MOST_SIDE], result[MOST_SIDE];
    TD_UNROLL
    for (int i = 0; i < p.from_side; i++)
        given[i] = td_vec_load_lanes(l->from[i] + c, lanes);
    p.along(p.size, given, result);
    td_finish finish;
    if (l->finishes)
        finish = td_finish_of(p.epilogue, l->first_channel + c, lanes);
    TD_UNROLL
    for (int i = 0; i < p.to_side; i++) {
        if (l->finishes)
            td_finish_store(&finish, result[i], l->to[i], l->residual[i], c, lanes);
        else
            td_vec_store_lanes(l->to[i] + c, result[i], lanes);
    }
}

TD_INLINE void transform_line(const pass p, const line *l, int64_t count) {
    int64_t c = 0;
    for (; c + TD_LANES <= count; c += TD_LANES)
        transform_vector(p, l, c, TD_LANES);
    if (c < count)
        transform_vector(p, l, c, (int)(count - c));
}

/* Down the columns and then along the rows, for at most CHUNK channels. */
TD_INLINE void transform_chunk(const pass p, const grid *from, const grid *to, int64_t channel,
                               int64_t count) {
    static const _Alignas(64) float zeros[CHUNK];
    _Alignas(64) float middle[MOST_SIDE][MOST_SIDE][CHUNK], discarded[CHUNK];
    line l = {.first_channel = channel};
    for (int column = 0; column < p.from_side; column++) {
        TD_UNROLL
        for (int row = 0; row < MOST_SIDE; row++) {
            l.from[row] = has(from, row, column) ? p.from + index_in(from, row, column) : zeros;
            l.to[row] = middle[row][column];
        }
        transform_line(p, &l, count);
    }
    l.finishes = p.epilogue != NULL;
    const float *residual = p.epilogue ? p.epilogue->residual : NULL;
    for (int64_t row = 0; row < to->rows.end; row++) {
        TD_UNROLL
        for (int column = 0; column < MOST_SIDE; column++) {
            bool exists = column < to->columns.end;
            l.from[column] = middle[row][column];
            l.to[column] = exists ? p.to + index_in(to, row, column) : discarded;
            l.residual[column] = exists && residual ? residual + index_in(to, row, column) : zeros;
        }
        transform_line(p, &l, count);
    }
}

TD_INLINE void transform_square(const pass p, grid from, grid to, int64_t channel, int64_t count) {
    for (int64_t c = 0; c < count; c += CHUNK, from.first += CHUNK, to.first += CHUNK)
        transform_chunk(p, &from, &to, channel + c, TD_MIN(CHUNK, count - c));
}

/* Where one of the squares is in the output images or, with its margin, in the input images. */
TD_INLINE grid image_grid(int size, const td_squares *squares, int64_t index, bool of_input) {
    const td_window_axis *down = &squares->window->axes[1], *across = &squares->window->axes[2];
    int64_t per_row = td_divide_up(across->output, size), rows = td_divide_up(down->output, size);
    int64_t height = of_input ? down->input : down->output;
    int64_t width = of_input ? across->input : across->output;
    index += squares->first;
    int64_t top = (index / per_row % rows * size) - (of_input ? down->before : 0);
    int64_t left = (index % per_row * size) - (of_input ? across->before : 0);
    int64_t pixel = (((index / per_row / rows * height) + top) * width) + left;
    int side = of_input ? size + 2 : size;
    return (grid){(pixel * squares->channels) + squares->first_channel, width * squares->channels,
                  squares->channels, td_steps_within(top, 1, side, height),
                  td_steps_within(left, 1, side, width)};
}

TD_INLINE void evaluate_squares(const pass p, const td_squares *squares, td_points to) {
    for (int64_t i = 0; i < squares->count; i++)
        transform_square(p, image_grid(p.size, squares, i, p.from_side > p.size),
                         whole_grid(p.to_side, to.point_stride, i * to.row_stride), 0,
                         squares->columns);
}

TD_INLINE void to_output(int size, const td_squares *squares, td_points from,
                         const td_epilogue *shared, float *y) {
    const td_epilogue epilogue = *shared; /* a copy, which no store can change */
    for (int64_t i = 0; i < squares->count; i++) {
        grid image = image_grid(size, squares, i, false);
        transform_square((pass){interpolate_output, size, size + 2, size, from.data, y, &epilogue},
                         whole_grid(size + 2, from.point_stride, i * from.row_stride), image,
                         squares->first_channel, squares->columns);
        for (int64_t row = 0; row < image.rows.end; row++)
            td_finish_block(&epilogue, y + index_in(&image, row, 0), image.column_stride,
                            image.columns.end, squares->columns);
    }
}

#define DEFINE_TRANSFORMS(size, side)                                                              \
    static void from_input_##size(const td_squares *squares, const float *x, td_points to) {       \
        evaluate_squares((pass){evaluate_input, size, side, side, x, to.data}, squares, to);       \
    }                                                                                              \
    static void to_output_##size(const td_squares *squares, td_points from,                        \
                                 const td_epilogue *epilogue, float *y) {                          \
        to_output(size, squares, from, epilogue, y);                                               \
    }                                                                                              \
    static void from_filter_##size(const float *taps, int64_t stride, int64_t count,               \
                                   td_points to) {                                                 \
        transform_square((pass){evaluate_filter, size, TAPS, side, taps, to.data},                 \
                         whole_grid(TAPS, stride, 0), whole_grid(side, to.point_stride, 0), 0,     \
                         count);                                                                   \
    }                                                                                              \
    static void from_output_##size(const td_squares *squares, const float *y, td_points to) {      \
        evaluate_squares((pass){evaluate_output, size, size, side, y, to.data}, squares, to);      \
    }                                                                                              \
    static void to_filter_##size(td_points from, int64_t count, float *taps, int64_t stride) {     \
        transform_square((pass){interpolate_filter, size, side, TAPS, from.data, taps},            \
                         whole_grid(side, from.point_stride, 0), whole_grid(TAPS, stride, 0), 0,   \
                         count);                                                                   \
    }
DEFINE_TRANSFORMS(2, 4)
DEFINE_TRANSFORMS(4, 6)

const td_winograd_routines TD_VARIANT(td_winograd) = {
    {from_input_2, to_output_2, from_filter_2, from_output_2, to_filter_2},
    {from_input_4, to_output_4, from_filter_4, from_output_4, to_filter_4},
};
