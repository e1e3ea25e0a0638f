/* Writes the description of a trainer's model, and makes its variables. */
#pragma once

#include "compute/train/trainer.h"

#define TD_STEP_LOSS "@loss"  /* of a step */
#define TD_BATCH_LOSS "@mean" /* of one batch, without a step */
#define TD_LOSS_SUM "@sum"
#define TD_LOSS_COUNT "@count"

/* The source's inputs, nodes, updates and variables come first in each list, and the node that
 * computes TD_BATCH_LOSS is the next. All of it is in the arena, or borrowed from the source and
 * the options; the draft holds a reference to each variable's value. */
typedef struct {
    td_arena arena;
    td_graph_desc desc;
    td_binding *variables;
    size_t variable_count;
} td_draft;

/* Clear the draft afterwards, also on failure. */
TD_MUST_USE td_status td_draft_trainer(td_job *job, const td_model *source,
                                       const td_trainer_options *options, td_draft *draft);
void td_draft_clear(td_draft *draft);
