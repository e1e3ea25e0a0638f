/* Takes a builder's graph, whose outputs are set, to a schedule. There are four stages:
 *
 *     rewrite    passes simplify and fuse, and late ops expand          (here)
 *     constants  what depends only on weights is computed and packed    (constants.h)
 *     recompute  if asked, a backward pass computes activations again   (recompute.h)
 *     schedule   kernels are picked, and values get their memory        (schedule.h)
 *
 * All of it is for `builder->target`, and is called within td_build. */
#pragma once

#include "compute/plan/plan.h"

/* The first stage alone. Without `optimize` it runs no passes. */
void td_compile_rewrite(td_builder *builder, bool optimize);

/* `sharing` is NULL for a graph that is run once, and not cached. */
void td_compile(td_builder *builder, bool optimize, const td_plan_sharing *sharing,
                td_schedule *schedule);
