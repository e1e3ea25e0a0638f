/* Finds the tensors that a run is given, and checks them against what the graph declares. */
#pragma once

#include "compute/exec/models/spec.h"

/* Fills in a spec's `arguments`, which start zeroed, with borrowed tensors. `targets`, by the same
 * index, gets the variable that an update of that argument would write, if there is one. */
TD_MUST_USE td_status td_bind_arguments(const td_model *model, const td_run *run,
                                        td_argument *arguments, td_variable **targets,
                                        td_error *error);

/* Refuses a tensor that is not of the dtype, kind and shape that its input declares. */
TD_MUST_USE td_status td_check_feed(const td_port *port, const td_tensor *tensor, td_error *error);
