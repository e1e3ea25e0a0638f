/* Chooses the plan of a training step that fits into the memory that its job has left. */
#pragma once

#include "compute/exec/models/spec.h"

/* As td_spec_plan. If the usual plan would not fit, this gives one that recomputes as few of its
 * activations as it must, or all if that is not enough. `targets` are the variables, by argument.
 */
TD_MUST_USE td_status td_plan_within_quota(td_job *job, td_plan_spec *spec,
                                           td_variable *const *targets, td_plan **plan);
