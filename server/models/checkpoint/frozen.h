/* The checkpoint of a trainer that has adapters leaves out the frozen weights. For each it has an
 * entry of metadata instead, tensord.frozen.NAME, with the weight's dtype, sizes and digest. A load
 * compares those with the variables that it does not write. An adapter's scale is no variable, so
 * it has an entry too, tensord.scale.MODULE. For the job that has the session. */
#pragma once

#include "protocol/safetensors/safetensors.h"
#include "server/models/named_model.h"

/* Takes the frozen weights out of a list of the model's variables, and adds their entries to the
 * metadata, in the arena. For any other model than such a trainer, it does nothing. */
TD_MUST_USE td_status td_frozen_leave_out(td_job *job, const td_named_model *named, td_arena *arena,
                                          td_variable **variables, size_t *count,
                                          td_safetensors *contents);

/* The name of the weight that an entry stands for; NULL for any other metadata. */
const char *td_frozen_name(const td_metadata *entry);

/* Whether the value is the one that the entry stands for. */
TD_MUST_USE td_status td_frozen_matches(td_job *job, const td_metadata *entry, td_tensor *value,
                                        td_arena *arena, bool *matches);

/* Refuses a checkpoint whose adapters were trained with other scales than the model's have. */
TD_MUST_USE td_status td_frozen_check_scales(td_job *job, const td_model *model,
                                             const td_safetensors *contents, td_arena *arena);
