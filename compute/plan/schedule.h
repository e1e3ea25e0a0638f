/* The last stage of compiling, which turns nodes into steps. Called within td_build. */
#pragma once

#include "compute/plan/plan.h"

/* Picks and prepares the kernels, orders the steps and gives each value a home. It renumbers the
 * graph's values, inputs first. */
void td_compile_schedule(td_builder *builder, bool optimized, td_schedule *schedule);

/* The target's kernel for a node, or NULL if it is a view or would be a dynamic step. */
const td_kernel *td_kernel_for(td_builder *builder, const td_node *node);
