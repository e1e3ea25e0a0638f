/* Plans ahead for inputs that grow by the same step from run to run, as a decoder's cache does.
 * While one run computes, a job of its own compiles the plan that the next will need. Both
 * functions are called on the run's job. */
#pragma once

#include "compute/exec/models/spec.h"

typedef struct td_forecast td_forecast;

/* Notes the shapes of a run whose plan's key has this hash. NULL unless it starts planning, for
 * which it borrows all that `spec` points to. A forecast is only a guess, so nothing here can fail.
 */
td_forecast *td_forecast_begin(td_job *job, const td_plan_spec *spec, uint64_t hash);

/* Waits for the planning, which is cut short if the job is stopped. Accepts NULL. */
void td_forecast_end(td_forecast *forecast);
