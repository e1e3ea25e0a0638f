/* Runs a decoder's whole graph on some tokens of one sequence, as a client would with graph.run. It
 * is right for any decoder, but copies the cache and needs a new plan for each length. */
#pragma once

#include "compute/generate/decoder/signature.h"

typedef struct {
    td_token_span tokens;
    td_tensor *const *feeds; /* by input; borrowed */

    /* By input: references to what the pasts are fed, or NULL where they are yet to start. A run
     * that succeeds replaces those of the roles in `presents` by what it computes. */
    td_tensor **pasts;
    td_set presents;

    td_tensor **logits; /* gets the last token's, in float32 on the host; or NULL if not wanted */
} td_whole_run;

TD_MUST_USE td_status td_run_whole_decoder(td_job *job, const td_signature *signature,
                                           const td_whole_run *run);

/* Completes a signature by a run on one token: its vocabulary, and the shapes of its presents. */
TD_MUST_USE td_status td_signature_measure(td_job *job, td_signature *signature,
                                           td_tensor *const *feeds);
