/* How the names in a checkpoint meet those of a graph, by the graph's marks. With them a PyTorch
 * state_dict loads into an export of its module, which has one name for a tied weight, lacks what
 * is unused, and has constants besides. */
#pragma once

#include "compute/exec/models/model.h"
#include "protocol/safetensors/safetensors.h"

/* Gives a tensor that is stored under an alias its variable's name. Leaves out one that the graph
 * does not need, or that only repeats another. The new list of tensors is in the arena. */
TD_MUST_USE td_status td_checkpoint_resolve_names(const td_model *model, td_arena *arena,
                                                  td_safetensors *contents, td_error *error);

/* Puts into `names` each variable that a checkpoint need not hold. */
TD_MUST_USE td_status td_checkpoint_list_optional(const td_model *model, td_map *names,
                                                  td_error *error);
