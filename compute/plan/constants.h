/* The stage of compiling that readies a graph's constants. Called within td_build. */
#pragma once

#include "compute/plan/plan.h"

/* Computes the nodes that depend only on weights, and gives each constant the format and placement
 * that its reader wants. The results are shared with other plans. Without `sharing`, it converts
 * only the constants that their readers could not take as they are. */
void td_compile_constants(td_builder *builder, const td_plan_sharing *sharing);

/* The format in which a use would like a constant, or TD_ANY_FORMAT. */
td_format td_wanted_format(td_builder *builder, td_use use);
