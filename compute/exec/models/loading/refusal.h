/* Decides from a new model's probes whether its graph can never run. */
#pragma once

#include "compute/exec/models/loading/probe.h"

/* Fails as `small` did, if other sizes would not cure that. `large` is `small` if no size is free.
 */
TD_MUST_USE td_status td_refuse_incurable(td_job *job, const td_probe *small,
                                          const td_probe *large);
