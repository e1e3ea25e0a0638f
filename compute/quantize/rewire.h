/* Puts a weight's codes in its place in a draft. For the job of that draft. */
#pragma once

#include "compute/quantize/codes.h"
#include "compute/quantize/readers.h"

typedef struct {
    td_draft_graph *graph; /* that defines it */
    const char *name;
    td_shape shape;
    td_weight_uses uses;
    td_recipe recipe;
} td_source_weight;

/* Adds the codes and scales, and has each reader read those. It removes the weight's other
 * aliases, and leaves the weight itself to the caller. */
TD_MUST_USE td_status td_rewire_weight(td_draft *draft, const td_source_weight *weight,
                                       td_codes codes);
