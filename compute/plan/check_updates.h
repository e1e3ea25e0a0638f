/* Keeps a graph's updates from making a finite element of a variable infinite or NaN. */
#pragma once

#include "compute/graph/builder/builder.h"

/* Adds nodes that fail the run, before its commit, if an update would. An optimizer's updates come
 * with checks of their own. Call it within td_build, on a tidy graph; it leaves one. */
void td_check_updates_are_finite(td_builder *builder);
