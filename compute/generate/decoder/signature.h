/* A decoder's signature: what each of a graph's inputs is for, told by the names that exporters
 * give them. It borrows from the model, and never changes once it is read. */
#pragma once

#include "compute/exec/models/decoder_inputs.h"
#include "compute/exec/models/model.h"
#include "compute/graph/builder/builder.h"

typedef struct {
    const td_port *port;
    td_input_role role;
    const char *present;   /* for a past */
    td_shape shape;        /* of that present, after one token */
    td_shape window_shape; /* of a past that has a fixed size (sliding_cache.h); else of rank 0 */
} td_decoder_input;

typedef struct {
    td_model *model;
    td_decoder_input *inputs; /* in the graph's order */
    size_t input_count;
    int64_t longest_run; /* the most tokens that one run after a past may take */
    bool has_first_run;  /* a run without a past takes a branch of its own, with any number */
    int64_t vocabulary;  /* the number of logits */
} td_signature;

/* Fails with what the graph lacks. The list of inputs goes into the arena. */
TD_MUST_USE td_status td_signature_read(td_model *model, td_arena *arena, td_signature *signature,
                                        td_error *error);

/* Checks a client's feeds, and sorts them into `by_input`, which borrows them. */
TD_MUST_USE td_status td_signature_match_feeds(const td_signature *signature, const td_feed *feeds,
                                               size_t count, td_tensor **by_input, td_error *error);

/* One of the model's variables, as a constant. Call it within td_build. */
td_value *td_decoder_variable(td_builder *builder, const td_signature *signature, const char *name);

/* The tokens [first, first + count) of a sequence. */
typedef struct {
    const int64_t *ids; /* from the first of them on */
    int64_t first, count;
} td_token_span;

/* What a run on those tokens feeds to an input that is not TD_FED. For a past,
 * that is what it starts as. */
TD_MUST_USE td_status td_make_decoder_input(td_job *job, const td_decoder_input *input,
                                            td_token_span tokens, td_tensor **tensor);
