/* A decoder: a model, with what it takes to step many of its sequences at once.
 *
 * The graph as written computes one sequence, whose cache it takes and gives whole. Making a
 * decoder turns it into a graph whose rows are any tokens of any sequences:
 *
 *   signature.h       says what the inputs are for
 *   trace.h           emits the graph for one token, and sets apart what depends on the position
 *   find_attention.h  has attention read the cache in blocks, so that no shape has a length in it
 *   row_axis.h        gives each op an axis of rows
 *   row_graph.h       fuses the result once, for all numbers of rows
 *
 * A prompt's tokens are rows too, so each token is computed as if it came alone after its past. The
 * graph is cut in two. The body goes up to the last write to the cache, and runs for every row. The
 * head gives the logits, and runs only for the rows that are sampled.
 *
 * Where one of those stages fails, the decoder has an `obstacle`, and its sequences take whole runs
 * (whole_run.h). It never changes once it is made, so any job may use it. The model's variables
 * must not change either. */
#pragma once

#include "compute/generate/decoder/find_attention.h"
#include "compute/generate/decoder/row_graph.h"
#include "compute/generate/decoder/side_graph.h"

/* A side value that the body takes for each row, after its fixed parameters. */
typedef struct {
    size_t slot;
    td_dtype dtype;
    td_shape shape;
} td_row_input;

typedef enum { TD_BODY, TD_HEAD, TD_DECODER_PARTS } td_decoder_part;

typedef struct {
    td_arena arena;
    td_signature signature; /* it holds a reference to the model */
    const char *obstacle;   /* why it cannot step sequences together; NULL if it can */
    int64_t positions;      /* how many it has at most; INT64_MAX if no bound was found */

    /* Unless it has an obstacle. */
    td_cache_layout layout;
    td_side_graph side;
    td_row_input *row_inputs;
    size_t row_input_count;
    td_row_graph parts[TD_DECODER_PARTS]; /* the head takes the body's outputs */
} td_decoder;

/* It runs the model once, on these feeds. It fails if the graph is no decoder, or they do not suit.
 */
TD_MUST_USE td_status td_decoder_create(td_job *job, td_model *model, const td_feed *feeds,
                                        size_t feed_count, td_decoder **decoder);
void td_decoder_destroy(td_decoder *decoder);

/* A new reference to a part's plan, from the model's cache. */
TD_MUST_USE td_status td_decoder_plan(td_job *job, const td_decoder *decoder, td_decoder_part part,
                                      int64_t rows, td_plan **plan);
