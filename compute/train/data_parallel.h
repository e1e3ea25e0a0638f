/* How a step's replicas add up their batches. Which collectives there are, and in what order,
 * depends on the trainer alone and never on a batch, so members with different plans still match.
 * For td_build. */
#pragma once

#include "compute/graph/builder/builder.h"

typedef struct {
    td_value *weights;
    const td_value *declared; /* the same in the loaded graph */
    td_value **gradient;      /* points to NULL if this replica has none */
    td_value **is_reached;    /* gets, in that case, whether another replica has one */
    bool takes_rows;          /* its update can use a row-sparse gradient as it is */
} td_shared_parameter;

typedef struct {
    td_value **sum, **count; /* of the loss's terms */
    const td_shared_parameter *parameters;
    size_t parameter_count;
} td_group_sums;

/* Replaces each value with its sum over the job's group. */
void td_sum_over_group(td_builder *builder, const td_group_sums *sums);
