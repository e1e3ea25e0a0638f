/* The internal ops under RNN, GRU and LSTM. With T steps, D directions, a batch of B, and G gates
 * of H units each, a whole layer is
 *
 *   RecurrentLayer(X, W, R, B, lengths?, first_hidden, first_cell?, P?,
 *                  W_scale?, W_zero?, R_scale?, R_zero?) -> Y, last_hidden, last_cell
 *
 * Its operands are those of ONNX's LSTM in layout 0, and are checked. W and R may be narrower than
 * X: halves, or bytes with a scale and a zero point, [D, G * H], for each unit of each gate.
 *
 * It has a kernel and no gradient. RecurrentParts has the same operands and attributes, and expands
 * into ops that have gradients. With the usual options, those include
 *
 *   Recurrence(projected, weights, bias, first_hidden, first_cell?) -> hidden, cell?
 *   RecurrenceGradient(projected, weights, recurrent, hidden, cell?, d_hidden, d_cell?)
 *       -> d_projected, d_first_hidden, d_first_cell, d_recurrent?
 *
 * `projected` [T, B, G * H] is the input's share of each gate, and `recurrent` the previous
 * state's: hidden[t] times the transposed `weights` [G * H, H], plus `bias`. The states are
 * [T + 1, B, H], the first ones included. Only an LSTM has a cell, and only for a GRU does
 * d_recurrent differ from d_projected. The attribute `gates` is a td_cell. */
#pragma once

#include "compute/core/op.h"

/* Each is its number of gates, which are in ONNX's order. */
typedef enum { TD_RNN = 1, TD_GRU = 3, TD_LSTM = 4 } td_cell;
enum { TD_INPUT_GATE, TD_OUTPUT_GATE, TD_FORGET_GATE, TD_CELL_GATE }; /* of an LSTM */
enum { TD_UPDATE_GATE, TD_RESET_GATE, TD_HIDDEN_GATE };               /* of a GRU */

enum {
    TD_LAYER_X,
    TD_LAYER_W,
    TD_LAYER_R,
    TD_LAYER_BIASES,
    TD_LAYER_LENGTHS,
    TD_LAYER_HIDDEN,
    TD_LAYER_CELL,
    TD_LAYER_PEEPHOLES,
    TD_LAYER_W_SCALE,
    TD_LAYER_W_ZERO,
    TD_LAYER_R_SCALE,
    TD_LAYER_R_ZERO,
    TD_LAYER_INPUTS
};
enum { TD_PROJECTED, TD_WEIGHTS, TD_BIAS, TD_FIRST_HIDDEN, TD_FIRST_CELL };
enum { TD_RECURRENT = 2, TD_HIDDEN, TD_CELL, TD_D_HIDDEN, TD_D_CELL };
enum { TD_D_PROJECTED, TD_D_FIRST_HIDDEN, TD_D_FIRST_CELL, TD_D_RECURRENT };

/* The position of the scale of W or R. The zero point follows it. */
static inline size_t td_layer_scale_of(size_t weights) {
    return weights == TD_LAYER_W ? TD_LAYER_W_SCALE : TD_LAYER_R_SCALE;
}

typedef enum {
    TD_CELL_SIGMOID,
    TD_CELL_TANH,
    TD_CELL_RELU,
    TD_CELL_SOFTSIGN,
    TD_CELL_SOFTPLUS,
    TD_CELL_LEAKY_RELU,
    TD_CELL_THRESHOLDED_RELU,
    TD_CELL_ELU,
    TD_CELL_HARD_SIGMOID,
    TD_CELL_AFFINE,
    TD_CELL_SCALED_TANH,
} td_cell_function_kind;

typedef struct {
    td_cell_function_kind kind;
    double alpha, beta;
} td_cell_function;

/* ONNX's name for a function, and how many of alpha and beta it takes, with their defaults. */
typedef struct {
    const char *name;
    int parameters;
    double alpha, beta;
} td_cell_function_spec;
extern const td_cell_function_spec td_cell_functions[TD_CELL_SCALED_TANH + 1];

/* The formulas of one direction of a layer. */
typedef struct {
    td_cell cell;
    bool backwards;
    td_cell_function functions[3];
    double clip;        /* 0 for none */
    bool couples_gates; /* an LSTM's input_forget */
    bool resets_first;  /* a GRU without linear_before_reset */
    bool is_plain;      /* it has the default functions, and no clip, peepholes or coupled gates */
} td_cell_rule;

/* From the attributes of RecurrentLayer or RecurrentParts. */
td_cell_rule td_cell_rule_of(const td_attr *attrs, int64_t direction, bool has_peepholes);

/* For an op with LSTM's first inputs and attributes: checks them, and emits the layer.
 *
 * If `quantized` is set, W and R are bytes, [D, depth, G * H], and its inputs go on with their
 * scales and zero points. The kernel then rounds each row that it multiplies them by to bytes. */
void td_emit_recurrent_layer(td_builder *builder, const td_node *node, td_cell cell, bool quantized,
                             td_value **outputs);

/* The expansion of RecurrentParts. */
void td_expand_recurrent_parts(td_builder *builder, const td_node *node, td_value **outputs);

// clang-format off
#define TD_RECURRENT_ATTRS                                                                         \
    {TD_OPTIONAL_ATTR("activation_alpha", TD_ATTR_FLOATS)},                                        \
    {TD_OPTIONAL_ATTR("activation_beta", TD_ATTR_FLOATS)},                                         \
    {TD_OPTIONAL_ATTR("activations", TD_ATTR_STRINGS)},                                            \
    {TD_OPTIONAL_ATTR("clip", TD_ATTR_FLOAT), TD_POSITIVE},                                        \
    {TD_STRING("direction", "forward"), .choices = "forward|reverse|bidirectional"},               \
    {TD_OPTIONAL_ATTR("hidden_size", TD_ATTR_INT), TD_POSITIVE}
// clang-format on
