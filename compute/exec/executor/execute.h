/* One run of a schedule. It owns the arena and every tensor that the run holds. */
#pragma once

#include "compute/exec/models/model.h"
#include "compute/plan/plan.h"

typedef struct {
    td_job *job;
    const td_schedule *schedule;
    td_profile *profile; /* or NULL */
    td_tensor *
        *tensors; /* by value id: a reference, for a value that has a tensor of its own now */
    td_tensor **operands;
    td_tensor *headers; /* stand in, during a step, for the operands that have none */
    char *arena;
    td_tensor *spare;           /* a reference to the workspace of the open steps, or NULL */
    td_tensor *device_arena;    /* on a GPU, a reference to what `arena` points into */
    struct td_capture *capture; /* or NULL */
} td_execution;

/* Retains `inputs`, one for each of the graph's, and allocates the arena and the outputs. Whatever
 * the status, td_execution_end follows. */
TD_MUST_USE td_status td_execution_begin(td_job *job, const td_schedule *schedule,
                                         td_tensor *const *inputs, td_profile *profile,
                                         td_execution *execution);

/* Runs, or on a GPU queues, one step. */
TD_MUST_USE td_status td_execution_step(td_execution *execution, size_t index);
/* Runs the steps that write no state. */
TD_MUST_USE td_status td_execution_compute(td_execution *execution);

/* A borrowed tensor for an output or an update's value, once that is computed. */
TD_MUST_USE td_status td_execution_tensor(td_execution *execution, const td_value *value,
                                          td_tensor **tensor);

/* References to the graph's outputs, or all NULL. */
TD_MUST_USE td_status td_execution_outputs(td_execution *execution, td_tensor **outputs);

/* Makes sure that the commit may overwrite what `target`, an input, is bound to: unless only this
 * run and `variable` hold it, the run goes on with a copy. */
TD_MUST_USE td_status td_execution_claim(td_execution *execution, const td_value *target,
                                         const td_variable *variable);

/* Runs the remaining steps, whose targets were all claimed. Only a GPU that does not take a launch
 * can make it fail, with TD_DATA_LOSS or, if the fault is fatal, TD_UNAVAILABLE. */
TD_MUST_USE td_status td_execution_commit(td_execution *execution);

void td_execution_end(td_execution *execution);

/* All of that, for a graph without updates. */
TD_MUST_USE td_status td_execute(td_job *job, const td_schedule *schedule, td_tensor *const *inputs,
                                 td_tensor **outputs);
