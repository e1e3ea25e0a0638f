/* Adds LoRA adapters to a model's linear layers, and freezes the rest. For the job of the draft.
 *
 * A layer's product stays as it is, so its weight stays packed and shared with the source. A Lora
 * node after it adds the adapter's part:
 *
 *     x --+--> product with W --> y.frozen --> Lora --> y
 *         '-------------------------------------^ ^-- MODULE.lora_A.weight, MODULE.lora_B.weight */
#pragma once

#include "compute/draft/draft.h"

typedef struct {
    int64_t rank; /* positive */
    double alpha;
    td_strings targets; /* globs; without `items`, all layers but the one that makes the logits */
    int64_t seed;
} td_adapt_options;

/* Finishes the draft. `*desc` and the names of the new variables are in its arena. */
TD_MUST_USE td_status td_adapt_draft(td_draft *draft, const td_adapt_options *options,
                                     const td_graph_desc **desc, td_strings *added);
