/* The two internal ops that run a recurrent layer with the default activations through time.
 *
 *   Recurrence(projected, weights, bias, first_hidden, first_cell?) -> hidden, cell?
 *   RecurrenceGradient(projected, weights, recurrent, hidden, cell?, d_hidden, d_cell?)
 *       -> d_projected, d_first_hidden, d_first_cell, d_recurrent?
 *
 * With G gates, `projected` [T, B, G * H] is the input's share of each, and `recurrent` the
 * previous state's: hidden[t] times the transposed `weights` [G * H, H], plus `bias`. The states
 * are [T + 1, B, H], the first ones included. Only an LSTM has a cell, and only for a GRU does
 * d_recurrent differ from d_projected. The attribute `gates` is a td_cell. */
#pragma once

/* Each is its number of gates, which are in ONNX's order. A GRU has linear_before_reset. */
typedef enum { TD_RNN = 1, TD_GRU = 3, TD_LSTM = 4 } td_cell;

enum { TD_PROJECTED, TD_WEIGHTS, TD_BIAS, TD_FIRST_HIDDEN, TD_FIRST_CELL };
enum { TD_RECURRENT = 2, TD_HIDDEN, TD_CELL, TD_D_HIDDEN, TD_D_CELL };
enum { TD_D_PROJECTED, TD_D_FIRST_HIDDEN, TD_D_FIRST_CELL, TD_D_RECURRENT };
