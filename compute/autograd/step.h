/* The two internal ops that turn a graph into a training step.
 *
 * TrainingLoss(output, target?) gives a batch's summed loss, its number of terms and their mean.
 *
 * TrainingStep(sum, count, learning_rate, state...) gives the mean loss, and a new value for each
 * of `state`. That is the step count; then, with micro-batches, how many are pending and their
 * number of terms; and then for each parameter its weights, its optimizer state and, with
 * micro-batches, its pending gradient. */
#pragma once

enum { TD_STATE_STEP, TD_STATE_PENDING_RUNS, TD_STATE_PENDING_COUNT };
