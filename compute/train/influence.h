/* How each value of a loaded graph bears on its loss. It only reads the graph. */
#pragma once

#include "compute/graph/loaded_graph.h"

/* Each includes those before it. */
typedef enum {
    TD_NO_INFLUENCE,
    TD_PRECEDES_LOSS, /* the loss is computed from it, if only from its shape */
    TD_CHANGES_LOSS,  /* its elements matter */
    TD_GETS_GRADIENT,
} td_influence;

/* Gives a list by value id, in the arena. */
TD_MUST_USE td_status td_trace_influences(const td_loaded_graph *graph, const td_value *loss,
                                          td_arena *arena, td_influence **influences,
                                          td_error *error);
