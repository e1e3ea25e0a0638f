/* The inside of a model, for the files behind model.h. */
#pragma once

#include "compute/exec/models/model.h"
#include "compute/graph/loaded_graph.h"

/* What forecast.c remembers of a model's runs, which it tells apart by the hashes of their plans'
 * keys. The job that sets `in_use` may use the fields after it. */
typedef struct {
    _Atomic uint64_t last_hash;
    atomic_bool in_use;
    uint64_t guessed_hash;
    td_shape shapes[]; /* of the last run's inputs */
} td_trend;

struct td_model {
    atomic_long references;
    td_loaded_root loaded;
    td_scope *variables;
    td_port *outputs;
    td_trend *trend;
    bool *is_updated; /* by value id */
    /* A variable is ragged. Such a one is passed to each run, since a constant loses its offsets.
     */
    bool has_ragged;

    /* For each input and axis, at [input * TD_MAX_RANK + axis]: the index, counted in the same way,
     * of the first axis with the same symbol. */
    size_t *first_of_symbol;
};
