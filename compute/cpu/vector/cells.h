/* One step of a recurrent cell, and its gradient, for one sequence of a batch. */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/recurrent/recurrent.h"

/* Some adjacent units of one sequence, going forward. Each pointer is to the first of them. */
typedef struct {
    int64_t count;
    int64_t
        size; /* of the whole layer: how far apart the gates are in `projected` and `peepholes` */
    const float *projected, *peepholes; /* the second may be NULL */
    const float *recurrent[TD_LSTM];    /* by gate */
    const float *hidden_before, *cell_before;
    float *hidden, *cell; /* out; the cell may be updated in place */
} td_cell_units;

/* Rows of the tensors of compute/ops/recurrent/recurrent.h. Only an LSTM has a `cell_before`. */
typedef struct {
    td_cell cell;
    int64_t size;
    const float *projected, *recurrent;
    const float *hidden_before, *cell_before;
} td_cell_step;

typedef struct {
    const float *given_hidden, *given_cell; /* from outside the layer; `given_cell` may be NULL */
    /* On entry, the gradients that later steps pass back to this step's states. On return, those of
     * the states before the step, except for the part that passes through `recurrent`. */
    float *hidden, *cell;
    float *projected, *recurrent; /* out; they may be the same unless it is a GRU */
} td_cell_gradients;

typedef struct {
    void (*forward)(const td_cell_rule *rule, const td_cell_units *units);
    /* For a GRU that resets first: `hidden` gets the state times the reset gate, which is what the
     * hidden gate's weights multiply. Then `forward` does not read the reset gate. */
    void (*reset)(const td_cell_rule *rule, const td_cell_units *units);
    /* For a plain rule that does not reset first. */
    void (*backward)(const td_cell_step *step, const td_cell_gradients *gradients);
} td_cell_routines;

TD_DECLARE_ROUTINES(td_cell_routines, td_cells);
