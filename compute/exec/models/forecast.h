/* Plans ahead for inputs that grow by the same step from run to run, as a decoder's cache does.
 * While one run computes, a job of its own compiles the plan that the next will need. */
#pragma once

#include "compute/exec/models/model_state.h"

typedef struct td_forecast td_forecast;

/* Notes the shapes of a run whose plan has this key. NULL unless it starts planning, for which it
 * borrows all that `order` points to. A forecast is only a guess, so nothing here can fail. */
td_forecast *td_forecast_begin(td_job *job, const td_plan_order *order, uint64_t key);

/* Waits for the planning, which is cut short if the job is stopped. Accepts NULL. */
void td_forecast_end(td_forecast *forecast);
