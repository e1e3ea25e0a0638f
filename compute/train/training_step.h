/* The internal op that differentiates a loss and applies the optimizer.
 *
 * TrainingStep(sum, count, learning_rate, state...) gives the mean loss, the norm of its gradients,
 * and a new value for each of `state`. That is the step count; then, with micro-batches, how many
 * are pending and their number of terms; and then for each parameter its weights, its optimizer
 * state and, with micro-batches, its pending gradient. Last come the float32 master copies of the
 * half parameters.
 */
#pragma once

/* Places in `state`. */
enum { TD_STATE_STEP, TD_STATE_PENDING_RUNS, TD_STATE_PENDING_COUNT };
