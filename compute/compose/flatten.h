/* Copies the client's graph into the composition's lists, with every Call inlined. */
#pragma once

#include "compute/compose/composition.h"

/* Refuses, before it copies anything, a result that would be past the limits on size and depth. */
TD_MUST_USE td_status td_flatten(td_composition *composition);
