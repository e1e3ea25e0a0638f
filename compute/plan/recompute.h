/* Trades time for memory in a training step: activations that the backward pass needs are dropped
 * after the forward pass, and computed again just before they are read. The copies are of the fused
 * nodes, so they give the same bits. */
#pragma once

#include "compute/graph/builder/builder.h"

/* Level n drops about n / TD_RECOMPUTE_LEVELS of the activations' bytes. The highest level costs
 * nearly one more forward pass. */
#define TD_RECOMPUTE_LEVELS 8

/* Returns the bytes of activations that the graph held for its backward pass before; level 0 only
 * counts them. Call it within td_build, on a tidy graph that no pass will see again. */
size_t td_recompute_activations(td_builder *builder, int level);
