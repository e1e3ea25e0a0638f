/* Plans the part of a graph whose sizes depend on data, once a run has computed those sizes.
 *
 * A speech model, say, predicts a duration, and all its later layers are as long as that. As
 * dynamic steps they would be neither fused nor given packed weights. So they are cut off, as the
 * plan's remainder, and one step takes their place:
 *
 *     x -> Conv -> Round -> Range -> Conv -> Relu -> Conv -> y
 *
 *     x -> Conv -> Round -> Range -> Remainder -> y
 *
 * That step finds or compiles a plan for the types of its operands, and runs it. Only the job that
 * is building or running the plan may call these. */
#pragma once

#include "compute/exec/executor/steps.h"

/* Both are called within td_build, on a tidy graph that no pass has changed, and leave one. */

/* Does nothing unless there is a remainder that is worth a plan. Its plans go into `graph`'s cache,
 * which must also be that of the plan that is being built. */
void td_cut_remainder(td_builder *builder, const td_loaded_graph *graph);

/* For a graph that is never run: sizes its remainder as if each value that sizes depend on held
 * `size`. That shows the formats in which the remainder will want its weights. */
void td_guess_remainder(td_builder *builder, int64_t size);

/* Whether td_cut_remainder would cut. */
bool td_has_remainder(td_builder *builder);

/* Runs a Remainder node. The arguments are those of td_node_run, which is also `run_node`. */
TD_MUST_USE td_status td_remainder_run(td_job *job, const td_node *node, td_tensor *const *operands,
                                       const td_eager_options *options, td_node_runner *run_node,
                                       td_tensor **outputs);
