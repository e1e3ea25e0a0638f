/* What a graph.run does besides in a replica group. */
#pragma once

#include "server/methods/support/session_models.h"

/* The argument `per_replica`, in the request's arena. */
TD_MUST_USE td_status td_read_per_replica(td_request *request, td_strings *own);

/* Comes before anything else that a run of the model can fail at, in a group or not. If the run is
 * the whole group's, it refuses a graph that would diverge and makes the variables equal. Then
 * `*is_joint` is set, even on failure, and the run must end in td_group_vote. */
TD_MUST_USE td_status td_replica_run_begin(td_request *request, td_named_model *named,
                                           bool evaluates, bool *is_joint);

/* Gives the `broadcast` inputs of a joint run rank 0's values. */
TD_MUST_USE td_status td_replica_run_feed(td_request *request, const td_named_model *named,
                                          td_run *run);
