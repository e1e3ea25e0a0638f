/* Removes what the edits of a draft have left without a reader. For the job of the draft. */
#pragma once

#include "compute/draft/draft.h"

/* That is variables, and the Identity and Transpose nodes on the way from them. */
TD_MUST_USE td_status td_draft_remove_abandoned(td_draft *draft);
