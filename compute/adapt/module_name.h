/* Names the PyTorch module that a layer came from. Any thread. */
#pragma once

#include "compute/adapt/layers.h"

/* `origin` is the module's name for the layer's weight, if the graph marks one, or NULL. The result
 * is a path such as "encoder.layer.0.query" where the file tells it, and else the weight's name. It
 * is in the arena, or NULL if there is no room. */
const char *td_module_name(const td_layer *layer, const char *origin, td_arena *arena,
                           td_error *error);
