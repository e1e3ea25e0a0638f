/* The importer repairs what an exporter did to a model's variables, and its marks say how. A
 * checkpoint of the same file without those repairs has other tensors than the graph. Here it is
 * given the same repairs, wherever that keeps what the checkpoint computes:
 *
 *   - Variables that were merged each take the one tensor, and its optimizer state.
 *   - A bias that was left out is zeros, and so is the state of a scalar that was not trained.
 *   - The state of a buffer or constant is left out, unless the trainer has a use for it.
 *   - A tied head is left out if it is still the transpose of its table.
 *
 * Whatever else differs stays so, and is reported as missing or unexpected. */
#pragma once

#include "compute/exec/models/model.h"
#include "protocol/safetensors/safetensors.h"

/* Changes only contents that have a seal, since any other file may lack a tensor by mistake, and
 * that leave out no frozen weights. The new list of tensors is in the arena. */
TD_MUST_USE td_status td_checkpoint_repair(const td_model *model, td_arena *arena,
                                           td_safetensors *contents, td_error *error);

/* Whether the name is that of an output head which the importer tied to an embedding table. The
 * graph then has no such variable, although a checkpoint may. */
bool td_checkpoint_is_tied_head(const td_model *model, const char *name);
