/* Finds and checks a trainer's optimizer state, for code that writes its variables from outside a
 * step: a client's write, a checkpoint, or the other members of a group. One job at a time. */
#pragma once

#include "compute/train/master_weights.h"
#include "compute/train/trainer.h"

/* Finds the master copy of a trainer's variable, or NULL if it has none. */
TD_MUST_USE td_status td_trainer_find_master(const td_trainer *trainer, const char *name,
                                             td_arena *arena, td_variable **master,
                                             td_error *error);

/* Fails unless Adam's moments are ones that finite updates can leave. The check of an update takes
 * that for granted; see compute/ops/optimizers/update_bound.h. */
TD_MUST_USE td_status td_trainer_check_state(td_job *job, const td_trainer *trainer);
