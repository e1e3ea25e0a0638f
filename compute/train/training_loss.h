/* The internal op that turns a graph's output into a loss.
 *
 * TrainingLoss(output, target?, batch?) gives a batch's summed loss, its number of terms and their
 * mean. Without a target, `output` is the mean already, and `batch` is an input with a row for each
 * term. */
#pragma once

#include "compute/graph/builder/builder.h"

/* max(x, 1) in float64. Counts are divided by in this form, so that the mean of no terms is 0, and
 * an empty or wholly ignored batch is no failure. */
td_value *td_at_least_one(td_builder *builder, td_value *x);

td_value *td_mean_loss(td_builder *builder, td_value *sum, td_value *count);
