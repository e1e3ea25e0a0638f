/* The internal op that turns a graph's output into a loss.
 *
 * TrainingLoss(output, target?, batch?) gives a batch's summed loss, its count of terms and their
 * mean. With class weights, a term counts by its weight. Without a target, `output` is the mean
 * already, and `batch` is an input with a row for each term. */
#pragma once

#include "compute/graph/builder/builder.h"

/* A float64 count, or 1 in place of 0. Counts are divided by in this form, so that the mean of no
 * terms is 0, and an empty or wholly ignored batch is no failure. */
td_value *td_divisor(td_builder *builder, td_value *count);

td_value *td_mean_loss(td_builder *builder, td_value *sum, td_value *count);
