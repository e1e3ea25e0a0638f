/* A version taken apart into tensors, so that it can share each with other versions. These are its
 * parts, in this order:
 *
 *   graph        the description as MessagePack, with the variables that are not dense
 *   constant.N   the graph's Nth tensor attribute, if that is large; the graph has an empty one
 *   variable.X   each dense variable
 *
 * A large part is shared: it is known by its digest, and stored and held once for all of a tenant's
 * versions. A small one is in the version's own file. Publishing splits a model into parts, and
 * loading reads them. Both then assemble the version in the same way (assemble.h). One job. */
#pragma once

#include "compute/exec/models/model.h"
#include "server/models/catalog/part.h"

#define TD_GRAPH_PART "graph"
#define TD_CONSTANT_PREFIX "constant."
#define TD_VARIABLE_PREFIX "variable."

/* `td_version_parts parts = {.stored.memory.arena.account = account};` has none. */
typedef struct {
    td_stored_description stored; /* whose arena holds the lists */
    td_part *items;               /* one for each of its tensors */
    size_t count;
} td_version_parts;

/* Lists the parts of the model that td_model_create would make, and hashes those whose digests are
 * not known yet. The description's own variables must not be dense. Nothing stays borrowed. */
TD_MUST_USE td_status td_version_parts_split(td_job *job, const td_graph_desc *desc,
                                             const td_model_options *options,
                                             td_version_parts *parts);

/* Makes an item without a value for each tensor of a description that was decoded. */
TD_MUST_USE td_status td_version_parts_list(td_version_parts *parts, td_error *error);

void td_version_parts_clear(td_version_parts *parts);
