/* Takes a roster's running generations forward, one step at a time: it chooses the step's tokens,
 * computes them, and samples. Only the generator's job uses it.
 *
 * Each generation that is past its prompt gets one row. The rest of the step goes to prompts, a
 * piece at a time, and those pieces are short while others are waiting for their next token. */
#pragma once

#include "compute/generate/roster.h"
#include "compute/generate/step.h"

/* Zeroed, it is ready. */
typedef struct {
    td_step_plans plans;
    uint64_t steps;
    int halvings; /* of the rows of a step, since one did not fit in memory */
} td_stepper;

/* A failure ends only the generations that it is due to. */
void td_stepper_step(td_stepper *stepper, td_roster *roster);

void td_stepper_clear(td_stepper *stepper);
