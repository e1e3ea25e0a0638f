#include "compute/cpu/vector/cells.h"

#include "compute/cpu/vector/functions.h"

/* The lanes of a row that are being worked on. */
typedef struct {
    int64_t first, size;
    int count;
} lanes;

TD_INLINE lanes lanes_from(int64_t first, int64_t end, int64_t size) {
    return (lanes){first, size, (int)TD_MIN(TD_LANES, end - first)};
}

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

/* ---- Forward ---- */

/* Quicker than td_vec_sigmoid. It stops at 1e-18, which keeps states from turning subnormal. */
TD_INLINE td_vec sigmoid(td_vec x) {
    td_vec power = td_vec_min(td_vec_splat(60), td_vec_max(td_vec_splat(-60), x * -TD_LOG2_E));
    return 1 / (1 + td_vec_exp2_bounded(power));
}

TD_INLINE td_vec clip(td_vec x, float low, float high) {
    return td_vec_min(td_vec_splat(high), td_vec_max(td_vec_splat(low), x));
}

TD_OUT_OF_LINE static td_vec apply(const td_cell_function *function, td_vec x) {
    const float alpha = (float)function->alpha, beta = (float)function->beta;
    switch (function->kind) {
    case TD_CELL_SIGMOID:
        return sigmoid(x);
    case TD_CELL_TANH:
        return td_vec_tanh(x);
    case TD_CELL_RELU:
        return td_vec_max(td_vec_zero(), x);
    case TD_CELL_SOFTSIGN:
        return x / (1 + td_vec_abs(x));
    case TD_CELL_SOFTPLUS:
        return td_vec_max(td_vec_zero(), x) + td_vec_log(1 + td_vec_exp(-td_vec_abs(x)));
    case TD_CELL_LEAKY_RELU:
        return td_vec_select(x < 0, x * alpha, x);
    case TD_CELL_THRESHOLDED_RELU:
        return td_vec_keep(x > alpha, x);
    case TD_CELL_ELU:
        return td_vec_select(x < 0, (td_vec_exp(x) - 1) * alpha, x);
    case TD_CELL_HARD_SIGMOID:
        return clip((x * alpha) + beta, 0, 1);
    case TD_CELL_AFFINE:
        return (x * alpha) + beta;
    case TD_CELL_SCALED_TANH:
        return td_vec_tanh(x * beta) * alpha;
    }
    return x;
}

/* One vector of units. `is_plain` is a constant wherever these are inlined. */
typedef struct {
    const td_cell_rule *rule;
    const td_cell_units *units;
    lanes at;
    bool is_plain;
} position;

TD_INLINE td_vec gate_sum(position p, int gate) {
    return get(p.at, p.units->projected, gate) + get(p.at, p.units->recurrent[gate], 0);
}

TD_INLINE td_vec clipped(position p, td_vec x) {
    const float bound = (float)p.rule->clip;
    return !p.is_plain && p.rule->clip > 0 ? clip(x, -bound, bound) : x;
}

/* The rule's first function, of an LSTM or a GRU. */
TD_INLINE td_vec open_gate(position p, td_vec x) {
    return p.is_plain ? sigmoid(x) : apply(&p.rule->functions[0], clipped(p, x));
}

/* One that is Tanh by default. */
TD_INLINE td_vec squash(position p, int function, td_vec x) {
    return p.is_plain ? td_vec_tanh(x) : apply(&p.rule->functions[function], x);
}

TD_INLINE td_vec lstm_gate(position p, int gate, td_vec cell) {
    td_vec x = gate_sum(p, gate);
    if (!p.is_plain && p.units->peepholes)
        x += get(p.at, p.units->peepholes, gate) * cell;
    return open_gate(p, x);
}

TD_INLINE td_vec lstm_forward(position p) {
    td_vec cell = get(p.at, p.units->cell_before, 0);
    td_vec input = lstm_gate(p, TD_INPUT_GATE, cell);
    td_vec forget =
        !p.is_plain && p.rule->couples_gates ? 1 - input : lstm_gate(p, TD_FORGET_GATE, cell);
    cell = td_vec_fma(forget, cell, input * squash(p, 1, clipped(p, gate_sum(p, TD_CELL_GATE))));
    put(p.at, p.units->cell, 0, cell);
    return lstm_gate(p, TD_OUTPUT_GATE, cell) * squash(p, 2, cell);
}

TD_INLINE td_vec gru_forward(position p) {
    td_vec reset =
        p.rule->resets_first ? td_vec_splat(1) : open_gate(p, gate_sum(p, TD_RESET_GATE));
    td_vec x = td_vec_fma(reset, get(p.at, p.units->recurrent[TD_HIDDEN_GATE], 0),
                          get(p.at, p.units->projected, TD_HIDDEN_GATE));
    td_vec candidate = squash(p, 1, clipped(p, x));
    return td_vec_fma(open_gate(p, gate_sum(p, TD_UPDATE_GATE)),
                      get(p.at, p.units->hidden_before, 0) - candidate, candidate);
}

TD_INLINE void forward_as(td_cell cell, bool is_plain, const td_cell_rule *rule,
                          const td_cell_units *units) {
    for (int64_t first = 0; first < units->count; first += TD_LANES) {
        position p = {rule, units, lanes_from(first, units->count, units->size), is_plain};
        if (cell == TD_RNN)
            put(p.at, units->hidden, 0, squash(p, 0, clipped(p, gate_sum(p, 0))));
        else
            put(p.at, units->hidden, 0, cell == TD_LSTM ? lstm_forward(p) : gru_forward(p));
    }
}

static void forward(const td_cell_rule *rule, const td_cell_units *units) {
    if (rule->is_plain && rule->cell == TD_LSTM)
        forward_as(TD_LSTM, true, rule, units);
    else if (rule->is_plain && rule->cell == TD_GRU)
        forward_as(TD_GRU, true, rule, units);
    else
        forward_as(rule->cell, false, rule, units);
}

static void reset(const td_cell_rule *rule, const td_cell_units *units) {
    for (int64_t first = 0; first < units->count; first += TD_LANES) {
        position p = {rule, units, lanes_from(first, units->count, units->size), rule->is_plain};
        put(p.at, units->hidden, 0,
            open_gate(p, gate_sum(p, TD_RESET_GATE)) * get(p.at, units->hidden_before, 0));
    }
}

/* ---- Backward ---- */

TD_INLINE td_vec sum(const td_cell_step *step, lanes at, int gate) {
    return get(at, step->projected, gate) + get(at, step->recurrent, gate);
}

typedef struct {
    td_vec input, output, forget, candidate, cell, squashed;
} lstm;

TD_INLINE lstm lstm_at(const td_cell_step *step, lanes at) {
    lstm g = {sigmoid(sum(step, at, 0)), sigmoid(sum(step, at, 1)), sigmoid(sum(step, at, 2)),
              td_vec_tanh(sum(step, at, 3))};
    g.cell = (g.forget * get(at, step->cell_before, 0)) + (g.input * g.candidate);
    g.squashed = td_vec_tanh(g.cell);
    return g;
}

typedef struct {
    td_vec update, reset, candidate, difference;
} gru;

TD_INLINE gru gru_at(const td_cell_step *step, lanes at) {
    gru g = {sigmoid(sum(step, at, 0)), sigmoid(sum(step, at, 1))};
    g.candidate =
        td_vec_tanh(get(at, step->projected, 2) + (g.reset * get(at, step->recurrent, 2)));
    g.difference = get(at, step->hidden_before, 0) - g.candidate;
    return g;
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
        lanes at = lanes_from(first, step->size, step->size);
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

const td_cell_routines TD_VARIANT(td_cells) = {forward, reset, backward};
