/* A joint run: one that all members of a replica group make together, each of its own copy of a
 * model. For the job that has the session to itself. */
#pragma once

#include "server/models/group/equalize.h"

typedef struct {
    td_replica replica;     /* for the caller to fill in; the rest starts zeroed */
    td_tensor **broadcasts; /* by input: rank 0's values, which are kept until the end */
} td_joint_run;

/* Decides whether a run is a joint one, and readies the model for the job's group, or for none.
 * Call it for every run, before anything else that can fail. Once `*is_joint` is set, the run must
 * end in td_joint_run_end whatever happens, because the other members wait for its vote. */
TD_MUST_USE td_status td_joint_run_decide(td_job *job, td_named_model *named, bool evaluates,
                                          bool *is_joint);

/* Refuses a graph that would let the variables diverge, and members that differ in their graph or
 * in `rate`, the learning rate, which may be NULL. Then it makes the variables equal if need be. */
TD_MUST_USE td_status td_joint_run_begin(const td_joint_run *joint, const double *rate);

/* Gives the `broadcast` inputs rank 0's values. One that is not fed is looked up in `session`. */
TD_MUST_USE td_status td_joint_run_feed(td_joint_run *joint, const td_scope *session, td_run *run);

/* Votes with `status`, unless the run's gate has voted already, and gives the outcome. */
TD_MUST_USE td_status td_joint_run_end(td_joint_run *joint, td_status status);
