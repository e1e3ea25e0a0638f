/* A draft: a private copy of a model's graph that can be edited, and then made into another model.
 *
 * The copy is loaded, so its values know their uses. Edits change only its descriptions, and so the
 * nodes and values go on showing the graph as it was. It belongs to one job. */
#pragma once

#include "compute/exec/models/model.h"

#include <sys/queue.h>

/* The outermost graph, a subgraph or a function. */
typedef struct td_draft_graph {
    const td_loaded_graph *loaded;
    td_node_desc *added;
    size_t added_count;
    STAILQ_ENTRY(td_draft_graph) link;
} td_draft_graph;

typedef struct {
    td_job *job;
    td_loaded_root root;                  /* its arena holds all that the draft allocates */
    STAILQ_HEAD(, td_draft_graph) graphs; /* the outermost first */
    td_binding *variables;                /* the old ones first, in the order of the graph's */
    size_t variable_count;
    td_mark *marks; /* of the new variables */
    size_t mark_count;
    td_map by_address; /* the graphs */
    td_map names;      /* the set of the names of all values, in any graph */
    td_map origins;    /* from variables to the `value` of their TD_MARK_ORIGIN */
    td_map removed;    /* the set of names that the outermost graph no longer has */
} td_draft;

/* The description has no variables of its own, and the draft borrows those given. Whatever the
 * status, td_draft_clear follows, and the draft must not move until then. */
TD_MUST_USE td_status td_draft_open(td_job *job, const td_graph_desc *desc,
                                    const td_binding *variables, size_t count, td_draft *draft);
void td_draft_clear(td_draft *draft);

/* Appends to a list that only this function has grown, starting from an empty one. */
TD_MUST_USE td_status td_draft_append(td_draft *draft, void *list, size_t *count, const void *item,
                                      size_t size);

/* The draft's form of a graph that one of its nodes holds or calls. */
td_draft_graph *td_draft_graph_of(const td_draft *draft, const td_loaded_graph *loaded);

/* A name that no graph has: "STEM.SUFFIX", with a number after it if need be. */
TD_MUST_USE td_status td_draft_new_name(td_draft *draft, const char *stem, const char *suffix,
                                        const char **name);

/* A node with one output, as the functions below take it. They copy its lists. */
typedef struct {
    const char *op;
    td_strings inputs;
    const char *output;
    const td_attr *attrs;
} td_new_node;
#define TD_NAMES(...)                                                                              \
    ((td_strings){(const char *[]){__VA_ARGS__}, TD_COUNT_OF(((const char *[]){__VA_ARGS__}))})

TD_MUST_USE td_status td_draft_add_node(td_draft *draft, td_draft_graph *graph, td_new_node node);

/* The node keeps its own name. */
TD_MUST_USE td_status td_draft_replace_node(td_draft *draft, const td_node *old, td_new_node node);

/* The name of a node's input, as edited so far; "" if it is absent. */
const char *td_draft_input(const td_node *node, size_t position);
void td_draft_set_input(const td_node *node, size_t position, const char *name);

/* Renames the result of a node that has only one. */
TD_MUST_USE td_status td_draft_set_output(td_draft *draft, const td_node *node, const char *name);

/* What the module called the tensor that a variable was made from, if that is marked; or NULL. */
const char *td_draft_origin(const td_draft *draft, const char *variable);
TD_MUST_USE td_status td_draft_add_mark(td_draft *draft, td_mark mark);

/* These retain the tensor. */
TD_MUST_USE td_status td_draft_add_variable(td_draft *draft, const char *name, td_tensor *tensor,
                                            td_mark_kind kind);
TD_MUST_USE td_status td_draft_set_variable(td_draft *draft, const td_value *variable,
                                            td_tensor *tensor);

/* Adds a tensor that no trainer trains by default: a variable, or in a nested graph a constant. It
 * retains the tensor. */
TD_MUST_USE td_status td_draft_add_tensor(td_draft *draft, td_draft_graph *graph, const char *name,
                                          td_tensor *tensor);

/* Where the draft keeps a variable of the outermost graph. Its value is NULL once it is removed. */
td_binding *td_draft_variable(const td_draft *draft, const td_value *variable);

/* Removes a variable, or the node that makes a value. */
TD_MUST_USE td_status td_draft_remove(td_draft *draft, const td_draft_graph *graph,
                                      const td_value *value);

/* Removes a node whose result another has taken over. */
void td_draft_remove_node(const td_node *node);

bool td_draft_has_removed(const td_node *node);

/* Of all variables and constants, unpacked. Call it before the editing, or after. */
size_t td_draft_bytes(const td_draft *draft);

/* Ends the editing. `*desc` and `draft->variables` are then what td_model_create needs. */
TD_MUST_USE td_status td_draft_finish(td_draft *draft, const td_graph_desc **desc);
