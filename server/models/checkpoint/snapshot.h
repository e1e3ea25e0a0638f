/* Which variables of a scope a checkpoint holds, and saving them. For the job that has the session
 * to itself. */
#pragma once

#include "compute/core/scope.h"
#include "server/models/checkpoint/files.h"

/* The variables that a save writes, sorted by name, in a list in the arena. */
TD_MUST_USE td_status td_checkpoint_variables(const td_scope *scope, td_arena *arena,
                                              td_variable ***variables, size_t *count,
                                              td_error *error);

/* Writes the file, with those variables and the metadata that its `contents` have. */
TD_MUST_USE td_status td_checkpoint_save(td_checkpoint_file *file, const td_scope *scope);
