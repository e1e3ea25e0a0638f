/* Reading and writing by index. Gather has a kernel, and the other public ops come down to it and
 * to three internal ones. The first two check a client's indices, and give int64 ids, which count
 * the elements of the attribute `shape` in row-major order:
 *
 *   ElementIds(indices; shape, axis, from_end)  of each index's own position, with the index as
 *                                               its place on `axis`
 *   TupleIds(indices; shape, batch_dims)        of the position on the first `batch_dims` axes,
 *                                               followed by the tuple on the last axis
 *   ScatterRows(data, ids, updates; reduction)  data[h, w] with each row of updates[n, w] put or
 *                                               reduced into row ids[n], in order. It trusts the
 * ids
 */
#pragma once

#include "compute/graph/builder/builder.h"

/* The dtypes in which ScatterRows can reduce. It can put any. */
#define TD_REDUCED_DTYPES                                                                          \
    (TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64) | TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64))

/* Emits a ScatterRows, in a wider dtype where it must. `reduction` is "none", "add", "mul", "max"
 * or "min". */
td_value *td_scatter_rows(td_builder *builder, td_value *data, td_value *ids, td_value *updates,
                          const char *reduction);

/* The one message for an index off its axis; returns TD_INVALID_ARGUMENT. */
td_status td_refuse_index(td_error *error, int64_t index, int64_t size);
