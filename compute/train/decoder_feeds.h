/* Makes up what a run of a decoder's trainer is not fed, so that the tokens alone are a batch:
 *
 *     the cache    empty
 *     the mask     all ones
 *     positions    counted from each row's first token, after any padding on its left
 *     the labels   of the loss "next_token": the tokens, less those that padding makes no target
 *
 * The graph stays as it is, so its inference form still generates. For one job. */
#pragma once

#include "compute/train/trainer.h"

/* The input with the tokens that the graph continues, or NULL. */
const td_port *td_decoder_tokens(const td_graph_desc *desc);

/* Whether the graph takes a cache. */
bool td_takes_cache(const td_graph_desc *desc);

/* Whether the input is the cache, the mask, the positions or the like. */
bool td_follows_from_tokens(const td_graph_desc *desc, const td_port *port);

/* All that it points to is its own, except the run's feeds and the ports' names. */
typedef struct {
    td_arena arena;
    td_feed *feeds; /* the run's, and then those that were made up */
    size_t given_count, count;
    bool is_empty; /* the tokens have no rows */
} td_decoder_feeds;

/* `model` is the trainer's. Labels are made unless `next_token`, its loss, is NULL. Nothing is made
 * unless the tokens are a dense [batch, length] or [length]. Clear the result afterwards, also on
 * failure. */
TD_MUST_USE td_status td_complete_decoder_feeds(td_job *job, const td_model *model,
                                                const td_loss *next_token, const td_run *run,
                                                td_decoder_feeds *result);
void td_decoder_feeds_clear(td_decoder_feeds *result);
