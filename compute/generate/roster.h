/* The roster of a generator: which of its generations are running, and which wait for memory.
 *
 *                       admitted, oldest first
 *     new ---> WAITING ------------------------> RUNNING ---> ended
 *                 ^                                 |
 *                 +---------------------------------+
 *                  an older one needs its memory
 *
 * A generation is admitted once there is room for the tokens that it has, and takes more as it
 * grows. When there is none, the youngest gives up its cache and waits again. It later computes the
 * same bits anew, from what the prefix cache still has. So the oldest here goes on, and a
 * generation fails for memory only if it cannot fit alone.
 *
 * shortage.h orders the generations of different models.
 *
 * Only the generator's job uses it. */
#pragma once

#include "compute/generate/generation_state.h"

/* Of a tenant. Any thread. */
typedef struct {
    atomic_long running, waiting;
    atomic_size_t held_bytes; /* that the running ones' sessions are charged for blocks */
    _Atomic uint64_t prompt_tokens, cached_tokens, generated_tokens, preemptions;
} td_generation_counts;

TAILQ_HEAD(td_generation_list, td_generation);

typedef struct {
    td_job *job;
    const td_decoder *decoder;
    td_generation_counts *counts;
    td_prefix prefixes; /* the top of the decoder's tree */

    struct td_generation_list waiting; /* the oldest first */
    struct td_generation_list running; /* those that have gone longest without a step first */
} td_roster;

/* It borrows all four. */
void td_roster_init(td_roster *roster, td_job *job, const td_decoder *decoder,
                    td_prefix_cache *cache, td_generation_counts *counts);

/* Takes over a reference. The tenant's counts have it as waiting already. */
void td_roster_add(td_roster *roster, td_generation *generation);

/* Ends those that were stopped or are late, admits those that fit, and gives each running one room
 * for its next token. */
void td_roster_update(td_roster *roster);

void td_roster_finish(td_roster *roster, td_generation *generation, td_ending ending);

/* For a failure whose message is the job's. A shortage of memory only makes someone wait, who may
 * be another generation, unless that cannot help. */
void td_roster_fail(td_roster *roster, td_generation *generation, td_status status);

/* Ends them all, with the job's message. */
void td_roster_fail_all(td_roster *roster, td_status status);
