/* Replica analysis: which values of a loaded graph are certainly the same, bit for bit, on all
 * replicas of a group, however often the graph runs. It only reads the graph and its variables, on
 * the job's thread. */
#pragma once

#include "compute/core/scope.h"
#include "compute/graph/loaded_graph.h"

/* Both lists are by value id. */
typedef struct {
    bool *differs;
    /* The operand, or for a variable the update, that made a value differ; NULL at a source. */
    const td_value **causes;
} td_replica_labels;

/* The labels hold until one of the graph's `variables` is written from outside. Those in `own`
 * differ from the start. It fails with TD_INVALID_ARGUMENT if some replicas
 * could reach a collective that others skip. The labels are in the arena. */
TD_MUST_USE td_status td_analyze_replicas(td_job *job, const td_loaded_graph *graph,
                                          const td_scope *variables, td_strings own,
                                          td_arena *arena, td_replica_labels *labels);

/* The names of the values that lead from a source of difference to `value`, in the arena. */
TD_MUST_USE td_status td_divergence_path(const td_replica_labels *labels, const td_value *value,
                                         td_arena *arena, td_strings *path, td_error *error);
