/* The tensors of a batch: its members' feeds are stacked along the first axis, the model is run
 * once, and each member takes its own rows of the results. There is no lock here. One job at a time
 * adds or computes, and after that any number may take their rows. */
#pragma once

#include "compute/exec/models/model.h"

#define TD_MAX_STACKED_PORTS 256

/* One run's part of a stack. It borrows from the run. */
typedef struct {
    td_run *run;
    td_tensor *feeds[TD_MAX_STACKED_PORTS]; /* by input */
    size_t outputs[TD_MAX_STACKED_PORTS];   /* by fetch */
    int64_t rows, first_row;
} td_stack_part;

typedef struct {
    td_model *model;
    size_t capacity, count; /* of parts */
    int64_t rows;
    td_tensor **feeds;   /* references; by input, and then by part */
    bool *wanted;        /* by output */
    td_tensor **results; /* references; by output, and NULL for one that is not wanted */
} td_stack;

/* Refuses a model whose runs could never be stacked. */
TD_MUST_USE td_status td_stack_check_model(const td_model *model, td_error *error);

/* Fills in a part that has only its `run`. False unless the run feeds each input inline, all with
 * the same number of rows, and fetches only outputs. */
bool td_stack_part_init(td_stack_part *part, const td_model *model);

/* The stack's lists are in the arena, and td_stack_clear releases the tensors in them. */
TD_MUST_USE td_status td_stack_init(td_stack *stack, td_model *model, size_t capacity,
                                    td_arena *arena, td_error *error);
void td_stack_clear(td_stack *stack);

/* Whether a part's feeds have the types of the stack's first part, apart from their rows. */
bool td_stack_matches(const td_stack *stack, const td_stack_part *part);
void td_stack_add(td_stack *stack, td_stack_part *part);

/* Fails if the model does, or if a result lacks a row for each row that was fed. */
TD_MUST_USE td_status td_stack_compute(td_job *job, td_stack *stack, td_tensor *random);

/* Copies the part's rows into the results of its run, and passes the run's gate. */
TD_MUST_USE td_status td_stack_take_rows(td_job *job, const td_stack *stack,
                                         const td_stack_part *part);
