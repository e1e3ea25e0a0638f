/* A conditioning is all that follows from a generation's feeds, whatever its tokens: the encoder's
 * keys and values, and the masks and side values of each position. Generations with equal feeds
 * share one, as a node of the prefix cache, and it is charged to their tenant.
 *
 * Only the job of the decoder's generator uses one. */
#pragma once

#include "compute/generate/decoder/decoder.h"
#include "compute/generate/prefix_cache.h"

/* What a row needs to know of its position. */
typedef struct {
    td_key_mask *masks; /* by the decoder's mask rules */
    char *inputs;       /* the elements of its row inputs, one after another */
    float **biases;     /* which the masks point into */
    bool is_kept; /* by the conditioning. Biases are not, since all of them would be quadratic */
} td_position_values;

typedef struct {
    td_prefix prefix;
    const td_decoder *decoder;
    td_tensor **feeds;   /* by input */
    size_t tensor_count; /* from `feeds` on, with the slots */
    td_side_values side;
    float **encoder_blocks;
    int64_t encoder_keys; /* how many those hold */

    int64_t position_limit; /* the first position that the model is known not to have */
    td_position_values **positions;
    int64_t position_room;
} td_conditioning;

/* The length that all the feeds have on their encoder's axis, 0 if none has one, or -1. */
int64_t td_encoded_length(const td_signature *signature, td_tensor *const *feeds);

/* Whether the decoder can step with these feeds, which are by input: they must be of one sequence,
 * and agree on the length of the encoder's output. */
bool td_can_condition(const td_decoder *decoder, td_tensor *const *feeds);

/* Finds the one for these feeds among the children of `top`, or computes it. The caller becomes a
 * user of its prefix. */
TD_MUST_USE td_status td_conditioning_get(td_job *job, const td_decoder *decoder, td_prefix *top,
                                          td_tensor *const *feeds, td_conditioning **conditioning,
                                          bool *is_new);

/* If the model turns out not to have the position, this fails and lowers `position_limit`. */
TD_MUST_USE td_status td_position_values_get(td_job *job, td_conditioning *conditioning,
                                             int64_t position, td_position_values **values);

/* Accepts NULL. */
void td_position_values_release(const td_decoder *decoder, td_position_values *values);

/* Refuses a prompt of that length if it passes the model's positions. */
TD_MUST_USE td_status td_conditioning_check_prompt(td_job *job, td_conditioning *conditioning,
                                                   int64_t length);

/* That refusal. */
TD_MUST_USE td_status td_refuse_long_prompt(int64_t length, int64_t positions, td_error *error);
