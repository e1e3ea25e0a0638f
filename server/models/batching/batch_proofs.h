/* The verdicts on whether a published model's rows are independent
 * (compute/exec/independence/proof.h), kept for each set of sizes that it has been asked about. Any
 * number of jobs at once. */
#pragma once

#include "compute/exec/models/model.h"

typedef struct td_batch_proofs td_batch_proofs;

/* It borrows the model, whose inputs all have a first axis, and at once tries made-up sizes. */
TD_MUST_USE td_status td_batch_proofs_create(td_job *job, td_model *model,
                                             td_batch_proofs **proofs);
void td_batch_proofs_destroy(td_batch_proofs *proofs);

/* Whether `rows` rows like those of `feeds`, one for each input, may be computed together. A proof
 * that cannot be finished, for lack of memory or time, is a no. */
bool td_batch_proofs_allow(td_job *job, td_batch_proofs *proofs, td_tensor *const *feeds,
                           int64_t rows);

/* Short enough that a reply with it needs no more memory than its writer starts with. */
typedef struct {
    char text[160];
} td_batch_obstacle;

/* Why the latest proof that failed did; empty if none has. */
td_batch_obstacle td_batch_proofs_obstacle(td_batch_proofs *proofs);
