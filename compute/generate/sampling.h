/* Chooses a sequence's next token from its logits. The choice depends only on those, the settings
 * and the sequence so far. Any thread. */
#pragma once

#include "compute/cpu/isa.h"
#include "protocol/literal.h"

/* A row of logits must fit a tile's scratch. */
#define TD_MAX_VOCABULARY ((int64_t)(TD_SCRATCH_BYTES / sizeof(float)))

/* They apply in the order of the fields, as in transformers. */
typedef struct {
    double repetition_penalty;        /* 1 for none */
    td_ints suppress, suppress_first; /* the second only for the first new token */
    double temperature;               /* 0 takes the likeliest token */
    int64_t top_k;                    /* 0 for all */
    double top_p;
    uint64_t seed;
    bool wants_logprobs;
} td_sampling;

TD_MUST_USE td_status td_sampling_check(const td_sampling *sampling, int64_t vocabulary,
                                        td_error *error);

/* Refuses an id outside the vocabulary, in a message that names the list. */
TD_MUST_USE td_status td_check_token_ids(td_ints ids, const char *name, int64_t vocabulary,
                                         td_error *error);

typedef struct {
    const td_sampling *sampling;
    const float *logits;
    int64_t vocabulary;
    td_ints history;   /* the prompt, and the tokens since */
    int64_t generated; /* how many of those are new */

    int64_t token; /* -1 if a logit is NaN or infinite, or no token is allowed */
    float logprob; /* by the logits as they are given */
} td_choice;

/* Sets the last two fields. `scratch` has a float for each logit. */
void td_sample(td_isa isa, td_choice *choice, float *scratch);
