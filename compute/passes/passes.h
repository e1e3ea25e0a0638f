/* Rewrites a builder's graph into a faster one with the same results. */
#pragma once

#include "compute/graph/detector/pattern.h"

/* Runs a stage to its fixed point. Call it within td_build, on a tidy graph; it leaves one. */
void td_run_passes(td_builder *builder, td_stage stage);

/* Common subexpressions. The same conditions hold. True if it changed the graph. */
bool td_merge_duplicates(td_builder *builder);
