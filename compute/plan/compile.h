/* The stages that take a builder's graph to a schedule. Each is called within td_build. */
#pragma once

#include "compute/plan/cache/cache.h"

/* Runs the passes, if asked, and expands late ops, on a graph whose outputs are set. */
void td_compile_rewrite(td_builder *builder, bool optimize);

/* Computes the nodes that depend only on weights, and gives each constant the format that its
 * reader wants. Both results are offered to other plans. Without `sharing`, it only
 * unpacks the constants that must be plain. */
void td_compile_constants(td_builder *builder, const td_plan_sharing *sharing);

/* Picks the kernels, orders the steps and places the values. It renumbers the graph's values. */
void td_compile_schedule(td_builder *builder, bool optimized, td_schedule *schedule);

/* All three. */
void td_compile(td_builder *builder, bool optimize, const td_plan_sharing *sharing,
                td_schedule *schedule);

/* The kernel for a node, or NULL if it is a view or is sized as it runs. */
const td_kernel *td_kernel_for(td_builder *builder, const td_node *node);

/* The format in which a use would like a constant. */
td_format td_wanted_format(td_builder *builder, td_use use);
