/* Writes the description of a trainer's model, and makes its variables. It is the source graph in
 * training mode, with these nodes after it:
 *
 *     TrainingLoss      output, target -> @sum, @count, @mean
 *     MeanStatistics    averages new running statistics over a group, if the graph has any
 *     TrainingStep      @sum, @count, @lr, each state NAME -> @loss, @grad_norm, each NAME@next
 *     Constant, Add     @random -> @random@next
 *
 * Each NAME@next is the update of NAME, so a run commits all of a step or none of it. */
#pragma once

#include "compute/train/trainer.h"

#define TD_STEP_LOSS "@loss"  /* of a step */
#define TD_BATCH_LOSS "@mean" /* of one batch, without a step */
#define TD_STEP_NORM "@grad_norm"
#define TD_LOSS_SUM "@sum"
#define TD_LOSS_COUNT "@count"

/* The source's inputs, nodes, updates and variables come first in each list, and the node that
 * computes TD_BATCH_LOSS is the next. All of it is in the arena, or borrowed from the source and
 * the options; this holds a reference to each variable's value. */
typedef struct {
    td_arena arena;
    td_graph_desc desc;
    td_binding *variables;
    size_t variable_count;
} td_trainer_desc;

/* Clear the result afterwards, also on failure. */
TD_MUST_USE td_status td_describe_trainer(td_job *job, const td_model *source,
                                          const td_trainer_options *options,
                                          td_trainer_desc *result);
void td_trainer_desc_clear(td_trainer_desc *result);
