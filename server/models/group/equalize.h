/* Makes the variables of a model equal on all members of a group.
 *
 * Each variable is copied from one member. If a client has written it while in this group, that is
 * the member, and writes of different values on two members are an error. Any other variable comes
 * from the member with the highest step, or the lowest rank among those.
 *
 * Each run repeats that error until a client writes the variable again, and that write then wins.
 * For the job that has the session to itself. */
#pragma once

#include "compute/collective/group.h"
#include "server/models/named_model.h"

/* To be called for each variable of a model that a client has written. */
void td_replica_note_write(const td_group *group, td_variable *variable);

/* One member's copy of a model, during a run. */
typedef struct {
    td_job *job;
    td_arena *arena;
    td_named_model *named;
    td_strings per_replica; /* the variables that each member keeps to itself */
} td_replica;

/* Whether a client has written a shared variable here since the members were last made equal. */
bool td_replica_has_writes(const td_replica *replica);

/* Hashes the shared variables into `*sum`, which is then not 0 if there are any. */
TD_MUST_USE td_status td_replica_checksum(const td_replica *replica, int64_t *sum);

/* All members call it together, with the rank that has the highest step, and with whether each rank
 * has writes. It is all or none, so a member lost on the way leaves a whole step's state. */
TD_MUST_USE td_status td_replica_equalize(const td_replica *replica, int furthest,
                                          const bool *has_writes);
