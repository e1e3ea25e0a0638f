/* The inside of a composition, for the files behind compose.h. */
#pragma once

#include "compute/compose/compose.h"

/* A list that grows in the composition's arena. */
typedef struct {
    void *items;
    size_t count, capacity;
} td_growing_list;

/* A variable of a called model, and what the latest call has made its new value, if anything. */
typedef struct {
    const char *name;     /* FUNCTION.NAME */
    const char *updated;  /* by the model's `updates` */
    const char *assigned; /* by the mark of a buffer */
} td_callee_variable;

/* A function that is a model. */
typedef struct {
    const char *name;
    const td_model_function *given;
    const td_graph_desc *placeholder; /* the empty graph that the client's loaded graph calls */
    td_loaded_root loaded;
    td_callee_variable *variables; /* in the order of the loaded graph's */
} td_callee;

struct td_composition {
    td_job *job;
    td_error *error;
    td_arena arena;
    td_loaded_root client; /* the graph as the client gave it */
    td_callee *callees;
    size_t callee_count;

    td_map callees_by_name;
    td_map call_counts; /* from a model's name to the number of its calls so far */
    td_map name_counts; /* from each name of a value, in any graph, to how often it was asked for */

    /* Of the outermost graph of the result. */
    td_growing_list nodes, variables, updates, marks;
};

/* What stands in the result for a value of a loaded graph. */
typedef struct {
    const char *name; /* "" for an input that a call of a plain function skips */
    /* Instead of a name: which input of a model the value depends on, and its call left out. */
    const char *missing;
    const td_port *port; /* if it is an input of the outermost graph */
} td_flat_value;

/* One copy of a loaded graph. */
typedef struct {
    td_composition *composition;
    const td_loaded_graph *graph;
    td_flat_value *values;  /* by id */
    td_growing_list *nodes; /* where its nodes go: the outermost graph's list, or a subgraph's */
    td_callee *callee;      /* the model that the graph is, or is part of; or NULL */
    size_t earlier_calls;   /* of that model */
} td_graph_copy;

TD_MUST_USE td_status td_list_append(td_composition *composition, td_growing_list *list,
                                     const void *item, size_t size);

/* Adds one to the count under `key`, which must outlive the map, and gives the count before. */
TD_MUST_USE td_status td_count_key(td_composition *composition, td_map *counts, const char *key,
                                   size_t *before);

/* Replaces `*name`, unless it is NULL, with "FUNCTION.NAME". */
TD_MUST_USE td_status td_qualify(td_composition *composition, const td_callee *callee,
                                 const char **name);

/* A name that no value has yet: `name`, qualified if the copy is part of a model, and with "#2",
 * "#3" and so on after it if that is taken. */
TD_MUST_USE td_status td_new_value_name(const td_graph_copy *copy, const char *name,
                                        const char **unique);

/* Appends a node of one input and one output. */
TD_MUST_USE td_status td_add_unary_node(const td_graph_copy *copy, td_node_desc node,
                                        const char *input, const char *output);

/* Refuses a value that is missing. */
TD_MUST_USE td_status td_require_value(const td_graph_copy *copy, const td_value *value);
