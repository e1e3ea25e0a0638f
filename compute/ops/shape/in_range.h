/* InRange(x; name, low, high), the internal op that checks lengths and positions that only a run
 * will know. It gives `x` as int64, and fails, naming it, if an element is not in [low, high]. */
#pragma once

#include "compute/graph/builder/builder.h"

td_value *td_in_range(td_builder *builder, td_value *x, const char *name, int64_t low,
                      int64_t high);
