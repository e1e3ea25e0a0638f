#include "compute/cpu/vector/cells.h"

#include "compute/cpu/vector/functions.h"

/* The lanes of a row that are being worked on. */
typedef struct {
    int64_t first, size;
    int count;
} lanes;

TD_INLINE td_vec get(lanes at, const float *row, int gate) {
    const float *from = row + (gate * at.size) + at.first;
    return at.count == TD_LANES ? td_vec_load(from) : td_vec_load_part(from, at.count);
}

TD_INLINE void put(lanes at, float *row, int gate, td_vec value) {
    float *to = row + (gate * at.size) + at.first;
    if (at.count == TD_LANES)
        td_vec_store(to, value);
    else
        td_vec_store_part(to, value, at.count);
}

TD_INLINE td_vec sum(const td_cell_step *step, lanes at, int gate) {
    return get(at, step->projected, gate) + get(at, step->recurrent, gate);
}

typedef struct {
    td_vec input, output, forget, candidate, cell, squashed;
} lstm;

TD_INLINE lstm lstm_at(const td_cell_step *step, lanes at) {
    lstm g = {td_vec_sigmoid(sum(step, at, 0)), td_vec_sigmoid(sum(step, at, 1)),
              td_vec_sigmoid(sum(step, at, 2)), td_vec_tanh(sum(step, at, 3))};
    g.cell = (g.forget * get(at, step->cell_before, 0)) + (g.input * g.candidate);
    g.squashed = td_vec_tanh(g.cell);
    return g;
}

typedef struct {
    td_vec update, reset, candidate, difference;
} gru;

TD_INLINE gru gru_at(const td_cell_step *step, lanes at) {
    gru g = {td_vec_sigmoid(sum(step, at, 0)), td_vec_sigmoid(sum(step, at, 1))};
    g.candidate =
        td_vec_tanh(get(at, step->projected, 2) + (g.reset * get(at, step->recurrent, 2)));
    g.difference = get(at, step->hidden_before, 0) - g.candidate;
    return g;
}

TD_INLINE lanes lanes_from(const td_cell_step *step, int64_t first) {
    return (lanes){first, step->size, (int)TD_MIN(TD_LANES, step->size - first)};
}

static void forward(const td_cell_step *step, float *hidden, float *cell) {
    for (int64_t first = 0; first < step->size; first += TD_LANES) {
        lanes at = lanes_from(step, first);
        if (step->cell == TD_LSTM) {
            lstm g = lstm_at(step, at);
            put(at, cell, 0, g.cell);
            put(at, hidden, 0, g.output * g.squashed);
        } else if (step->cell == TD_GRU) {
            gru g = gru_at(step, at);
            put(at, hidden, 0, g.candidate + (g.update * g.difference));
        } else {
            put(at, hidden, 0, td_vec_tanh(sum(step, at, 0)));
        }
    }
}

/* The slopes of the two functions, from their values. */
TD_INLINE td_vec sigmoid_slope(td_vec y) {
    return y * (1 - y);
}

TD_INLINE td_vec tanh_slope(td_vec y) {
    return 1 - (y * y);
}

TD_INLINE void lstm_backward(const td_cell_step *step, const td_cell_gradients *d, lanes at,
                             td_vec d_hidden) {
    lstm g = lstm_at(step, at);
    td_vec d_cell = get(at, d->cell, 0) + (d_hidden * g.output * tanh_slope(g.squashed));
    if (d->given_cell)
        d_cell += get(at, d->given_cell, 0);
    put(at, d->projected, 0, d_cell * g.candidate * sigmoid_slope(g.input));
    put(at, d->projected, 1, d_hidden * g.squashed * sigmoid_slope(g.output));
    put(at, d->projected, 2, d_cell * get(at, step->cell_before, 0) * sigmoid_slope(g.forget));
    put(at, d->projected, 3, d_cell * g.input * tanh_slope(g.candidate));
    put(at, d->cell, 0, d_cell * g.forget);
}

TD_INLINE void gru_backward(const td_cell_step *step, const td_cell_gradients *d, lanes at,
                            td_vec d_hidden) {
    gru g = gru_at(step, at);
    td_vec d_candidate = d_hidden * (1 - g.update) * tanh_slope(g.candidate);
    td_vec d_gates[] = {d_hidden * g.difference * sigmoid_slope(g.update),
                        d_candidate * get(at, step->recurrent, 2) * sigmoid_slope(g.reset)};
    for (int gate = 0; gate < 2; gate++) {
        put(at, d->projected, gate, d_gates[gate]);
        put(at, d->recurrent, gate, d_gates[gate]);
    }
    put(at, d->projected, 2, d_candidate);
    put(at, d->recurrent, 2, d_candidate * g.reset);
    put(at, d->hidden, 0, d_hidden * g.update);
}

static void backward(const td_cell_step *step, const td_cell_gradients *d) {
    for (int64_t first = 0; first < step->size; first += TD_LANES) {
        lanes at = lanes_from(step, first);
        td_vec d_hidden = get(at, d->hidden, 0) + get(at, d->given_hidden, 0);
        put(at, d->hidden, 0, td_vec_zero());
        if (step->cell == TD_LSTM)
            lstm_backward(step, d, at, d_hidden);
        else if (step->cell == TD_GRU)
            gru_backward(step, d, at, d_hidden);
        else
            put(at, d->projected, 0, d_hidden * tanh_slope(td_vec_tanh(sum(step, at, 0))));
    }
}

const td_cell_routines TD_VARIANT(td_cells) = {forward, backward};
