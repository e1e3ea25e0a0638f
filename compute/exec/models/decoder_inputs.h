/* What each input of a decoder is for, told by the names that exporters give them. Generation and
 * trainers both make up the inputs that follow from the tokens. Any thread may call these. */
#pragma once

#include "protocol/base/arena.h"
#include "protocol/graph_desc.h"

#define TD_LOGITS "logits"
#define TD_PAST_PREFIX "past_key_values."

typedef enum {
    TD_TOKEN_IDS,      /* input_ids */
    TD_ATTENTION_MASK, /* 0 for padding */
    TD_POSITIONS,      /* position_ids or cache_position */
    TD_USES_CACHE,     /* use_cache_branch */
    TD_LOGITS_TO_KEEP, /* for how many of the last tokens */
    TD_PAST,           /* past_key_values.X, which takes each run's present.X */
    TD_ENCODER_PAST,   /* the same, but only the first run's */
    TD_FED,            /* anything else, which the client must give */
} td_input_role;

td_input_role td_role_of_input(const char *name);

/* The name of the output that goes with a past, in the arena; NULL when there is no memory. */
TD_MUST_USE const char *td_present_of(const char *past, td_arena *arena, td_error *error);

/* The shape of a past or a flag before the first token. If the first axis is free, it is the batch.
 * Any other that is free starts empty. */
td_shape td_starting_shape(const td_port *port, int64_t batch);

/* The dtype that an input is made up in. */
TD_MUST_USE td_status td_made_up_dtype(const td_port *port, td_dtype *dtype, td_error *error);
