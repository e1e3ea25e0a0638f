/* Computes one tensor from constants, by an expression that is written like an op's expansion. */
#pragma once

#include "compute/graph/builder/builder.h"

/* Emits ops on constants, and returns the result. It fails as any rule does. */
typedef td_value *td_expression(td_builder *builder, const void *context);

/* Gives a new reference. With `optimize` the passes run first. */
TD_MUST_USE td_status td_expression_run(td_job *job, td_expression *expression, const void *context,
                                        bool optimize, td_tensor **result);
