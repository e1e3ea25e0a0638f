/* The executor, which runs a schedule once. A td_execution belongs to its job.
 *
 *     begin     takes the inputs, and allocates the arena and the outputs
 *     compute   runs the steps that write no state; it may fail or be stopped at any of them
 *     outputs, claim, deliver
 *               take the results, and get in hand all that the commit needs
 *     commit    runs the steps that write variables in place, and cannot be stopped
 *     end       releases all of it
 *
 * So a run that fails before its commit has changed nothing. `begin` picks, by the schedule's
 * target, the td_executor for the host or the one for a GPU (on_device.h). */
#pragma once

#include "compute/core/scope.h"
#include "compute/exec/executor/steps.h"

/* Retains `inputs`, one for each of the graph's. The steps are added to `profile`, which may be
 * NULL. Whatever the status, td_execution_end follows. */
TD_MUST_USE td_status td_execution_begin(td_job *job, const td_schedule *schedule,
                                         td_node_runner *run_node, td_tensor *const *inputs,
                                         td_profile *profile, td_execution *run);

TD_MUST_USE td_status td_execution_compute(td_execution *run);

/* References to the graph's outputs, or all NULL. */
TD_MUST_USE td_status td_execution_outputs(td_execution *run, td_tensor **outputs);

/* Makes sure that the commit may overwrite what `target`, an input, is bound to: unless only this
 * run and `variable` hold it, the run goes on with a copy. */
TD_MUST_USE td_status td_execution_claim(td_execution *run, const td_value *target,
                                         const td_variable *variable);

/* Exchanges the references in `results`, one for each output, and in `updated`, one for each
 * update, for ones that can outlive the run. Reports the faults that queued kernels have found. */
TD_MUST_USE td_status td_execution_deliver(td_execution *run, td_tensor **results,
                                           td_tensor **updated);

/* The targets must all have been claimed. Only a GPU that does not take a launch can make it fail,
 * with TD_DATA_LOSS or, if the fault is fatal, TD_UNAVAILABLE. */
TD_MUST_USE td_status td_execution_commit(td_execution *run);

/* Accepts a zeroed one. */
void td_execution_end(td_execution *run);

/* From begin to end, for a graph without updates. */
TD_MUST_USE td_status td_execute(td_job *job, const td_schedule *schedule, td_node_runner *run_node,
                                 td_tensor *const *inputs, td_profile *profile,
                                 td_tensor **outputs);
