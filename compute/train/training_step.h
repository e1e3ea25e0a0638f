/* The two internal ops that turn a graph into a training step.
 *
 * TrainingLoss(output, target?, batch?) gives a batch's summed loss, its number of terms and their
 * mean. Without a target, `output` is the mean already, and `batch` is an input with a row for each
 * term.
 *
 * TrainingStep(sum, count, learning_rate, state...) gives the mean loss, and a new value for each
 * of `state`. That is the step count; then, with micro-batches, how many are pending and their
 * number of terms; and then for each parameter its weights, its optimizer state and, with
 * micro-batches, its pending gradient. Last come the float32 master copies of the half parameters.
 */
#pragma once

#include "compute/graph/builder/builder.h"

enum { TD_STATE_STEP, TD_STATE_PENDING_RUNS, TD_STATE_PENDING_COUNT };

/* The mean of no terms is 0, so that an empty or wholly ignored batch is no failure. */
td_value *td_mean_loss(td_builder *builder, td_value *sum, td_value *count);
