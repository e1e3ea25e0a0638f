/* Which of a program's variables a trainer trains. */
#pragma once

#include "compute/exec/program.h"

/* Checks the `wanted` names or, if they have no `items`, picks the dense float variables of rank 1
 * or more that are not running statistics, sizes, or state that the graph updates itself. The
 * result is a copy in the arena. */
TD_MUST_USE td_status td_choose_parameters(td_job *job, const td_program *program,
                                           td_strings wanted, td_arena *arena,
                                           td_strings *parameters);
