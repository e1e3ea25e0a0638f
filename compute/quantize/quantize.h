/* Quantizes the float32 weights of a model, with no calibration data. Called on the job.
 *
 * It edits a copy of the graph (draft.h), one weight at a time: it finds the layers that read the
 * weight (readers.h), chooses a form that suits them all, rounds the weight (codes.h), and has the
 * layers read the result (rewire.h). Weights that the graph computes go first (computed.h). The new
 * graph has only public ops. Those that quantize activations do so by row or by image, so no row of
 * a batch affects another. */
#pragma once

#include "compute/draft/draft.h"

typedef struct {
    td_dtype weights; /* TD_INT8, TD_INT4, TD_FLOAT16 or TD_BFLOAT16 */
    int64_t block;    /* for TD_INT4: a power of two, from 16 to 256 */
    td_strings skip;  /* globs, for the names of weights and of the nodes that read them */
} td_quantize_options;

/* The lists are in the draft's arena. */
typedef struct {
    const td_graph_desc *desc;
    const char **replaced; /* the names of the weights */
    size_t replaced_count;
    size_t source_bytes, bytes; /* of all variables and constants, before and after */
} td_quantized;

/* Edits an open draft, and finishes it. A glob that matches no name is TD_NOT_FOUND. */
TD_MUST_USE td_status td_quantize_draft(td_draft *draft, const td_quantize_options *options,
                                        td_quantized *result);
