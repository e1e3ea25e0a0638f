/* Gradient hooks that run a model, and the two things that any run of a model on a session's
 * variables must do first. One job at a time for all that a session can reach. */
#pragma once

#include "compute/autograd/leaf.h"
#include "compute/exec/models/model.h"

/* Refreshes the variables that the run will read; see td_variable_refresh. */
TD_MUST_USE td_status td_run_refresh(td_job *job, const td_model *model, const td_run *run);

/* Notes in the journal each variable that the run's updates will write. */
TD_MUST_USE td_status td_run_note_updates(td_journal *journal, td_model *model, const td_run *run);

/* Adds a hook with the `id`, `when` and `clear` of `hook`, which retains the model. An incoming
 * hook's graph maps one input to one output. A reduced hook's inputs are the variables of the same
 * names in the leaf's scope. `random` is an int64[2] state that no other hook or run starts from.
 */
TD_MUST_USE td_status td_leaf_add_graph_hook(td_job *job, td_leaf *leaf, td_hook hook,
                                             td_model *model, const td_tensor *random);
