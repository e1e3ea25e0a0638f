/* Which variables of a scope a checkpoint holds, and saving them. For the job that has the session
 * to itself. */
#pragma once

#include "server/models/checkpoint/files.h"
#include "server/models/variables/named_scope.h"

/* The variables that a checkpoint must cover, sorted by name, in a list in the arena. */
TD_MUST_USE td_status td_checkpoint_variables(const td_scope *scope, td_arena *arena,
                                              td_variable ***variables, size_t *count,
                                              td_error *error);

/* Writes the file, with those variables and the metadata that its `contents` have. A trainer
 * that has adapters leaves out its frozen weights (frozen.h). */
TD_MUST_USE td_status td_checkpoint_save(td_checkpoint_file *file, const td_named_scope *from);
