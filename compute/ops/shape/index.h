/* Reading and writing by index. Gather has a kernel, and the other public ops come down to it and
 * to three internal ones. The first two check a client's indices, and turn them into int64 ids,
 * which number the elements of the attribute `shape` in row-major order:
 *
 *   ElementIds(indices; shape, axis, from_end)  for each index, the id of its own position, with
 *                                               the index as the coordinate on `axis`
 *   TupleIds(indices; shape, batch_dims)        for each tuple along the last axis, the id of its
 *                                               position on the batch axes followed by the tuple
 *   ScatterRows(data, ids, updates; reduction)  data[h, w], with row i of updates[n, w] put or
 *                                               reduced into row ids[i], in order; it does not
 *                                               check the ids */
#pragma once

#include "compute/graph/builder/builder.h"

/* The dtypes in which ScatterRows can reduce. It can put any. */
#define TD_REDUCED_DTYPES                                                                          \
    (TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64) | TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64))

/* Emits a ScatterRows, in a wider dtype where it must. `reduction` is "none", "add", "mul", "max"
 * or "min". */
td_value *td_scatter_rows(td_builder *builder, td_value *data, td_value *ids, td_value *updates,
                          const char *reduction);

/* The one message for an index that is out of range; returns TD_INVALID_ARGUMENT. */
td_status td_refuse_index(td_error *error, int64_t index, int64_t size);
