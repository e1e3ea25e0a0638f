/* A list of references to tensors, kept in an arena so that they last as long as it does. It starts
 * as NULL. One thread at a time. */
#pragma once

#include "compute/core/tensor.h"

typedef struct td_tensor_refs td_tensor_refs;

/* Takes over the caller's reference, and releases it on failure. */
TD_MUST_USE td_status td_tensor_refs_add(td_tensor_refs **list, td_tensor *tensor, td_arena *arena,
                                         td_error *error);

/* Call it before the arena is cleared. */
void td_tensor_refs_release(td_tensor_refs *list);
