/* Puts a new model's weights, for good, in the format and placement that its kernels read. Its
 * plans then use them as they are, and the model holds one copy of each. */
#pragma once

#include "compute/exec/models/loading/probe.h"

/* Given a probe that rewrote the graph and succeeded, makes a list in `arena`, by a variable's
 * value id, of the format that all its readers want, or TD_PLAIN if they differ. */
TD_MUST_USE td_status td_choose_weight_formats(td_probe *probe, td_arena *arena,
                                               const td_format **formats);

/* Clear the probes first. They hold references to the plain weights, each of which should be freed
 * as soon as it is packed. */
TD_MUST_USE td_status td_pack_weights(td_job *job, td_model *model, const td_target *target,
                                      const td_format *formats);
