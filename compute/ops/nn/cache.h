/* The internal op that extends a decoder's keys or values, when each sample has its own length:
 *
 *     AppendToCache(past, new, starts; length, first_column)
 *
 *     past     [batch, heads, any, width]
 *     new      [batch, tokens, any], whose heads lie side by side from `first_column` on
 *     starts   int64 [batch]
 *     result   [batch, heads, length, width], which is no shorter than the past
 *
 * Each head of the result holds the first `start` tokens of the past, then the new ones, and then
 * zeros. The op does not check the starts: each must be within the past, and leave room for the new
 * tokens. Where the target has no kernel, it expands into a gather. */
#pragma once

#include "compute/graph/builder/builder.h"

/* The tokens of a cache at `places`, which is int64 [batch, 1, count, 1]. */
td_value *td_gather_tokens(td_builder *builder, td_value *cache, td_value *places);
