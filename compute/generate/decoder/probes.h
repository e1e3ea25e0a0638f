/* The probes are the two made-up runs for which a decoder is traced (trace.h). Each takes one
 * token, and they differ in the lengths of the past and of the encoder's output. Call what takes a
 * builder within td_build. */
#pragma once

#include "compute/generate/decoder/signature.h"
#include "compute/graph/builder/builder.h"

#define TD_PROBES 2

/* Of the past, and of the encoder's output, in each probe. */
extern const int64_t td_probe_pasts[TD_PROBES], td_probe_encodings[TD_PROBES];

/* The axis of a feed or an encoder's past that is as long as the encoder's output, or -1. */
int td_encoder_axis(const td_decoder_input *input);

/* A parameter for a past or a feed, and a constant for any other input. */
td_value *td_probe_input(td_builder *builder, const td_decoder_input *input, int probe);

/* If the node compares a number that counts the tokens with a bound that the probes have yet to
 * reach: the first position at which it gives the other answer. Otherwise 0. Each list has the
 * node's operands in one probe. */
int64_t td_flip_position(const td_node *node, td_value *const *first, td_value *const *second);
