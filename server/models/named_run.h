/* One run of a named model: an inference, which may be batched, or a trainer's step or evaluation.
 * For the job that has the session to itself, or for any job if the model is shared and the run
 * uses no variable of the session. */
#pragma once

#include "compute/autograd/tape.h"
#include "server/models/named_model.h"

typedef enum { TD_INFERS, TD_STEPS, TD_EVALUATES } td_run_task;

typedef struct {
    td_named_model *named;
    td_run_task task; /* TD_INFERS exactly if the model has no trainer */
    td_run run;       /* a step's last fetch must be TD_NEXT_STEP */
    bool records;     /* an inference is put on the tape, for a backward pass */

    /* For a step. Both are borrowed, and may be NULL. */
    const double *rate; /* in place of the trainer's learning rate */
    td_tensor *place;   /* in the training data; kept only if the step commits */

    td_record *record; /* set if it `records`; the caller releases it, whatever the status */
} td_named_run;

/* What it fetches if the client names nothing. */
const td_port *td_named_run_default_fetches(const td_named_run *call, size_t *count);

/* Turns a fresh random state of the session's into this run's, in place. */
void td_named_run_seed(td_named_run *call, td_tensor *state);

/* As td_model_run, and keeps the tape in step with the variables that it reads and writes. */
TD_MUST_USE td_status td_named_run_execute(td_job *job, td_named_run *call);
