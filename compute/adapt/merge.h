/* Folds adapters into the weights that they adapt. For the job of the draft. */
#pragma once

#include "compute/draft/draft.h"

/* Replaces each float weight W that has an adapter with W + scale * B @ A, and removes the adapter.
 * One on a quantized weight stays, since rounding would erase it. Call it on a draft that has not
 * been edited, and finish the draft afterwards. */
TD_MUST_USE td_status td_merge_adapters(td_draft *draft);
