/* Dynamic batching: runs of one published model, from any sessions, are stacked along their first
 * axis and computed together, if their rows provably cannot affect each other. The named model owns
 * its batcher, and any number of jobs may use it at once. */
#pragma once

#include "compute/exec/models/model.h"
#include "server/models/batching/batch_proofs.h"

#define TD_MAX_BATCH_SIZE 4096
#define TD_MAX_BATCH_DELAY_MS 10000

typedef struct {
    int64_t size; /* the most rows in a batch; 0 for no batching */
    double delay_ms;
} td_batching;

/* How many batches have been computed, and how many runs were in them. */
typedef struct {
    atomic_ullong batches, runs;
} td_batch_counts;

typedef struct td_batcher td_batcher;

/* Refuses a model whose inputs and outputs have no free first axis. It borrows the model, and the
 * counts that it adds to. */
TD_MUST_USE td_status td_batcher_create(td_job *job, td_model *model, td_batching settings,
                                        td_batch_counts *counts, td_batcher **batcher);
void td_batcher_destroy(td_batcher *batcher);

/* These accept NULL. The obstacle is why runs have had to be computed alone, or is empty. */
td_batching td_batcher_settings(const td_batcher *batcher);
td_batch_obstacle td_batcher_obstacle(const td_batcher *batcher);

/* As td_model_run. A run that cannot join others, or whose batch fails, is computed alone, so it
 * gets no error but its own. */
TD_MUST_USE td_status td_batcher_run(td_job *job, td_batcher *batcher, td_run *run);
