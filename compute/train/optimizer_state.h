/* What a trainer needs when its variables are written from outside a step, by a client or by the
 * other members of a group. One job at a time. */
#pragma once

#include "compute/train/trainer.h"

/* Updates of a half parameter `w` go to the float32 `w@master`, and `w` is that, rounded. */
#define TD_MASTER_SLOT "master"

bool td_is_master_name(const char *name);

/* Finds the master copy of a trainer's variable, or NULL if it has none. */
TD_MUST_USE td_status td_trainer_find_master(const td_trainer *trainer, const char *name,
                                             td_arena *arena, td_variable **master,
                                             td_error *error);

/* A new reference to the master copy for `weights`. It keeps the elements of `saved`, which may be
 * NULL, wherever those round to the weights. */
TD_MUST_USE td_status td_master_copy(td_job *job, td_tensor *weights, td_tensor *saved,
                                     td_tensor **master);

/* Fails unless Adam's moments are ones that finite updates can leave. The check of an update takes
 * that for granted; see compute/ops/optimizers/update_bound.h. */
TD_MUST_USE td_status td_trainer_check_state(td_job *job, const td_trainer *trainer);
