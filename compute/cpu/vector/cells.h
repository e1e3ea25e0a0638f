/* One step of a recurrent cell, and its gradient, for one sequence of a batch. */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/nn/recurrent.h"

/* Rows of the tensors of compute/ops/nn/recurrent.h. Only an LSTM has a `cell_before`. */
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
    void (*forward)(const td_cell_step *step, float *hidden, float *cell);
    void (*backward)(const td_cell_step *step, const td_cell_gradients *gradients);
} td_cell_routines;

TD_DECLARE_ROUTINES(td_cell_routines, td_cells);
