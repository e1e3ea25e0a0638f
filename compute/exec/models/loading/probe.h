/* Shape rules know only numbers, so a graph with free sizes is examined by probing: it is emitted,
 * and never run, for sizes that are made up. Loading makes two probes, with all free sizes small
 * and then all large, or one if no size is free. From those it learns whether to refuse the graph
 * (refusal.h), the shapes of its outputs (output_shapes.h) and the formats for its weights
 * (packing.h). The first two go on to odder sizes when they are in doubt, and the last to
 * fitted ones (fitting.h) if both probes fail.
 *
 * A probe belongs to the job that is loading the model. */
#pragma once

#include "compute/exec/models/spec.h"

/* Each free size is `first` plus a multiple of `stride`, which differs from symbol to symbol. */
typedef struct {
    int64_t first, stride;
} td_sizing;

#define TD_SMALL_SIZES ((td_sizing){.first = 3})
#define TD_LARGE_SIZES ((td_sizing){.first = 224})
#define TD_ODD_SIZING_COUNT 4
extern const td_sizing td_odd_sizes[TD_ODD_SIZING_COUNT];

typedef struct {
    /* The caller sets these. */
    td_model *model;
    td_target target;
    td_sizing sizes;
    /* Sizes that overrule those, or 0, indexed as the model's `first_of_symbol`; or NULL. */
    const int64_t *fitted;
    bool doubts_scalars; /* a loose input of rank 0 is taken to be of an unknown shape */
    /* It goes on to run the passes, and gives the loaded graph's named values their dtypes. */
    bool rewrites;
    bool guesses; /* before it rewrites, it makes up the sizes that depend on data too */

    td_plan_spec spec;
    td_builder builder;
    bool is_emitted;    /* all the nodes and updates were, so any failure came from rewriting */
    bool has_remainder; /* see remainder.h; set only if it rewrites */
    td_status status;
    td_error error; /* unless the status is TD_OK */
} td_probe;

/* Whatever comes of it, td_probe_clear follows. */
void td_probe_run(td_job *job, td_probe *probe);
/* Accepts one that never ran. */
void td_probe_clear(td_probe *probe);

/* The index of the first node after the last that gave a value, or after all nodes if the probe
 * failed in the updates. One more than that if it was emitted whole. */
size_t td_probe_progress(const td_probe *probe);

/* A probe, not yet run, of the same model and target with other sizes. It does not rewrite. */
static inline td_probe td_probe_like(const td_probe *other, td_sizing sizes) {
    return (td_probe){.model = other->model, .target = other->target, .sizes = sizes};
}

bool td_has_free_sizes(const td_graph_desc *desc);

/* Some exporters declare an input of any shape as one of rank 0. */
static inline bool td_is_loose_scalar(const td_port *port) {
    return port->loose && port->has_shape && port->shape.rank == 0;
}
