/* The executor for a GPU target, which runs on the job's stream. */
#pragma once

#include "compute/exec/executor/steps.h"

extern const td_executor td_device_executor;
