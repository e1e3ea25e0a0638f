/* The names that a client may give to variables, models and uploads. Any thread. */
#pragma once

#include "protocol/base/status.h"

/* Refuses "", and a name with '@', which the server keeps for gradients, state and versions. */
TD_MUST_USE td_status td_check_new_name(const char *name, td_error *error);
