/* Turns an optimizer's groups into options for each parameter. For one job. */
#pragma once

#include "compute/train/trainer.h"

/* Lists in the order of the parameters. */
typedef struct {
    double *rate_scales, *weight_decays;
} td_parameter_options;

/* The lists go into the arena. A glob that matches none of the parameters is TD_NOT_FOUND. */
TD_MUST_USE td_status td_apply_parameter_groups(td_job *job, const td_optimizer *optimizer,
                                                td_strings parameters, td_arena *arena,
                                                td_parameter_options *options);
