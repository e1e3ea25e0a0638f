/* A spec says which of a model's plans is wanted: for what arguments, and to compute what. It gives
 * the plan's key, and the graph to compile if the cache has no such plan. It borrows all that it
 * points to, and belongs to one job. */
#pragma once

#include "compute/exec/models/model_state.h"
#include "compute/plan/argument.h"

typedef struct {
    const td_model *model;

    /* For each of the graph's inputs, then each of its variables, and last the random state. So an
     * index here is also a value id. A variable that is absent is a constant of the plan. */
    td_argument *arguments;
    bool unsized_if_absent; /* an input that is absent is of an unknown type, rather than a fault */

    const td_value **fetches;
    size_t fetch_count;
    const td_port *zeros; /* see td_run */
    size_t zero_count;
    int recompute_level; /* see compute/plan/recompute.h */

    /* Set by td_spec_emit, in the builder's arena, and filled in as far as it gets. */
    td_value **values;        /* what each value of the loaded graph became, by id */
    const bool *needed_nodes; /* which of its nodes are to be emitted */
} td_plan_spec;

static inline size_t td_argument_count(const td_loaded_graph *graph) {
    return graph->ir.input_count + graph->variable_count + 1;
}

/* Emits what a td_plan_spec needs, and sets the outputs and updates. For td_build. */
void td_spec_emit(td_builder *builder, void *spec);

/* A new reference to the plan, which is compiled if need be. */
TD_MUST_USE td_status td_spec_plan(td_job *job, td_plan_spec *spec, td_plan **plan);

/* Refuses an update that would change a variable's dtype or shape. */
TD_MUST_USE td_status td_check_update(const char *name, const td_tensor *before,
                                      const td_tensor *after, td_error *error);
