/* The globs that say which weights stay as they are. For the job of the draft. */
#pragma once

#include "compute/quantize/readers.h"

/* TD_NOT_FOUND if one matches no variable, no node and no node's output. */
TD_MUST_USE td_status td_check_globs(const td_draft *draft, td_strings globs);

/* Accepts NULL, which matches none. These two give up once the job is stopped. */
bool td_skips_name(td_job *job, td_strings globs, const char *name);

/* Whether one matches a name of the weight, a node that reads it, or such a node's output. */
bool td_skips_weight(td_job *job, td_strings globs, const td_weight_uses *uses);
