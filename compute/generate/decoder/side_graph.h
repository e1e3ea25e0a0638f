/* The side graph computes the side values (trace.h) that the step graph and its masks need. It is
 * the decoder's own nodes, run as eager ops with their true shapes, so it is right whatever they
 * do.
 *
 * Its values lie in numbered slots. Those that do not depend on the position are computed once for
 * a set of feeds, and the rest once for each position. A side graph never changes once it is made.
 */
#pragma once

#include "compute/generate/decoder/trace.h"

typedef struct td_side_step td_side_step;

typedef struct {
    const td_signature *signature;
    td_side_step *steps;
    size_t step_count, slot_count, most_operands;
    bool *is_read_later; /* by slot. Slot 0 stays empty, for absent operands */
    int64_t *kept;       /* by input: the most tokens that a past holds, or 0 for all */
    td_tensor_refs *constants;
} td_side_graph;

/* Asks for a side value, and returns its slot. Unless it `is_read_later`, for each position,
 * whoever runs the graph may release it once td_side_graph_run_once has given it. */
size_t td_side_slot(td_trace *trace, td_trace_value *value, bool is_read_later);

/* Makes the graph of all that was asked for, in `arena`. Call it within td_build, and
 * td_side_graph_clear whatever comes of that. */
void td_side_graph_make(td_trace *trace, td_arena *arena, td_side_graph *graph);
void td_side_graph_clear(td_side_graph *graph);

typedef struct {
    td_tensor **slots;       /* references */
    td_tensor *const *feeds; /* by input, with the encoder's pasts; only for the first function */
    int64_t encoder_length;
} td_side_values;

/* Fills the slots that do not depend on the position. */
TD_MUST_USE td_status td_side_graph_run_once(td_job *job, const td_side_graph *graph,
                                             const td_side_values *values);

/* Fills the others. td_side_graph_release_position follows, whatever the status. */
TD_MUST_USE td_status td_side_graph_run_position(td_job *job, const td_side_graph *graph,
                                                 const td_side_values *values, int64_t position);
void td_side_graph_release_position(const td_side_graph *graph, const td_side_values *values);

/* How many tokens a past holds before the one at a position. */
static inline int64_t td_past_length(int64_t kept, int64_t position) {
    return kept > 0 ? TD_MIN(kept, position) : position;
}
