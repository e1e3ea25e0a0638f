/* Which of a model's variables a trainer trains. It only reads the model. */
#pragma once

#include "compute/exec/models/model.h"

/* Each of `wanted` is the name of a variable or an input, or else a glob. If they have no `items`,
 * it picks the default ones: the dense float variables that are marked as parameters and, of those
 * without a mark, the ones of rank 1 or more that are not running statistics, sizes, or state that
 * the graph updates itself. The default is refused if something that is marked as lost or unknown
 * bears on the value `loss`, which must exist. The result is a copy in the arena. */
TD_MUST_USE td_status td_choose_parameters(td_job *job, const td_model *model, td_strings wanted,
                                           const char *loss, td_arena *arena,
                                           td_strings *parameters);

/* The declaration of the model's input of that name, or NULL. */
const td_port *td_input_named(const td_model *model, const char *name);
