/* Writes a checkpoint's tensors into the variables of a session or a model, all or none. For the
 * job that has the session to itself. */
#pragma once

#include "protocol/safetensors/safetensors.h"
#include "server/models/variables/named_scope.h"

typedef struct {
    const char **names;
    size_t count;
} td_name_list;

typedef struct {
    /* For the caller to set; the rest starts zeroed. */
    td_job *job;
    td_arena *arena;
    td_named_scope into;
    td_safetensors contents; /* borrowed */
    bool is_strict;          /* a name that is missing or unexpected is an error */

    /* What td_restore_prepare finds. */
    td_name_list missing;    /* the model has them, and the checkpoint does not, or not as frozen */
    td_name_list unexpected; /* the other way round */
    int64_t step;            /* of the trainer that was saved, or 0 */

    /* Private: how many of `missing`, which come first, are frozen weights that differ. */
    size_t differing_count;

    /* Private: the writes. The first are by tensor of the contents, and are NULL for one that is
     * left out. After them come those for which the checkpoint has no tensor. */
    td_variable **targets;
    td_tensor **values;
    size_t write_count;
} td_restore;

/* Does all that can fail, and writes nothing. Whatever the status, call td_restore_finish. */
TD_MUST_USE td_status td_restore_prepare(td_restore *restore);

/* If `status` is TD_OK, writes the variables, which cannot fail. Otherwise leaves them as they
 * were. Returns `status`. */
td_status td_restore_finish(td_restore *restore, td_status status);
