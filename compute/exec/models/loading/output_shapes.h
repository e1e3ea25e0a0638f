/* Infers, from a new model's probes, the types of the outputs that do not declare theirs. */
#pragma once

#include "compute/exec/models/loading/probe.h"

/* Writes the model's `outputs`. Both probes succeeded; `large` is `small` if no size is free. */
void td_infer_output_shapes(td_job *job, const td_probe *small, const td_probe *large);
