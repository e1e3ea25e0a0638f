/* Matches the names in a checkpoint with a model's variables, by the marks in its description. That
 * lets a PyTorch state_dict load into an export of its module, although the export has only one
 * name for a tied weight, and lacks the weights that are unused. Any thread. */
#pragma once

#include "compute/exec/models/model.h"
#include "protocol/safetensors/safetensors.h"

/* Gives a tensor that is stored under an alias its variable's name. Leaves out one that the graph
 * does not need, or that only repeats another. The new list of tensors is in the arena. */
TD_MUST_USE td_status td_checkpoint_resolve_aliases(const td_model *model, td_arena *arena,
                                                    td_safetensors *contents, td_error *error);
