/* What the files behind model.h share. */
#pragma once

#include "compute/exec/models/model.h"
#include "compute/graph/loader/load.h"
#include "compute/plan/argument.h"
#include "compute/plan/cache/cache.h"

/* What forecast.c remembers of a model's runs. Whoever sets `in_use` may use what follows it. */
typedef struct {
    _Atomic uint64_t last_key;
    atomic_bool in_use;
    uint64_t guessed_key;
    td_shape shapes[]; /* of the last run's inputs */
} td_trend;

struct td_model {
    atomic_long references;
    td_loaded_root loaded;
    td_scope *variables;
    td_port *outputs;
    td_trend *trend;
    bool *is_updated; /* by value id */
    bool has_ragged;  /* a variable is; offsets pass through parameters, but not constants */

    /* For each input and axis, at [input * TD_MAX_RANK + axis]: where its symbol first appears. */
    size_t *first_of_symbol;
};

/* What one plan is built from. */
typedef struct {
    const td_model *model;

    /* For each of the graph's inputs, then each of its variables, and last the random state. A
     * variable that is absent here is a constant of the plan. */
    td_argument *arguments;
    bool unsized_if_absent; /* an input that is absent is of an unknown type, rather than a fault */

    const td_value **fetches;
    size_t fetch_count;
    bool skip_updates;
    const td_port *zeros;
    size_t zero_count;

    td_value **values; /* set by td_model_emit: what each value of the graph became, by id */
} td_plan_order;

static inline size_t td_argument_count(const td_loaded_graph *graph) {
    return graph->ir.input_count + graph->variable_count + 1;
}

/* A hash of all that the order's plan depends on. */
uint64_t td_plan_key(const td_plan_order *order);

/* Emits what a td_plan_order needs, and sets the outputs and updates. For td_build. */
void td_model_emit(td_builder *builder, void *order);

/* Checks the new model's shapes and dtypes, infers those of its outputs, and packs its weights.
 */
TD_MUST_USE td_status td_model_probe(td_job *job, td_model *model);

/* Finds the tensor for each input and updated variable, and checks it against what is declared.
 * `targets`, by the same index, gets the variable that an update of it would write, if any. */
TD_MUST_USE td_status td_model_bind(const td_model *model, const td_run *run,
                                    td_argument *arguments, td_variable **targets, td_error *error);

/* Refuses an update that would change a variable's dtype or shape. */
TD_MUST_USE td_status td_check_update(const char *name, const td_tensor *before,
                                      const td_tensor *after, td_error *error);
