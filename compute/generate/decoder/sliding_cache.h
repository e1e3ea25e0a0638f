/* The two ways in which a graph keeps only a window of its cache:
 *
 *   - A Slice takes the last tokens of a present, and perhaps of a past.
 *   - GroupQueryAttention with sliding_window_cache takes a past of a fixed size, and moves the
 *     tokens within it.
 *
 * Stepping does neither. It keeps all tokens, so that a prefix can be shared, and hides the old
 * ones. */
#pragma once

#include "compute/generate/decoder/signature.h"
#include "compute/graph/builder/builder.h"

/* Gives a `window_shape` to each past of a fixed size. Files often leave the width of its heads
 * free, so this sizes the graph for a first run on these feeds, which are by input. */
TD_MUST_USE td_status td_size_sliding_caches(td_job *job, td_signature *signature,
                                             td_tensor *const *feeds);

/* As td_emit_unrounded, but a cache of a fixed size grows instead. */
void td_emit_without_sliding(td_builder *builder, const td_node *node, td_value *const *operands,
                             td_value **outputs);

/* For a Slice whose inputs are sized, and whose data has the shape `longer` when it has grown: how
 * many of the last tokens it keeps, 0 for all, or -1 if it takes some other part. */
int64_t td_tokens_kept_by(td_builder *builder, const td_node *slice, const td_shape *longer);
