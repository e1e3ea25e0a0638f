/* References to tensors that last as long as an arena does. */
#pragma once

#include "compute/core/tensor.h"

typedef struct td_held td_held;

/* Takes over the caller's reference, and releases it on failure. */
TD_MUST_USE td_status td_hold(td_held **list, td_tensor *tensor, td_arena *arena, td_error *error);

/* Call it before the arena is cleared. */
void td_held_release(td_held *list);
