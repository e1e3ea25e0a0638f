/* Visits a description's tensor attributes in a fixed order, which gives each its number in a
 * version's file: node by node, with a subgraph where its attribute stands, and then the functions.
 * Any thread. */
#pragma once

#include "protocol/graph_desc.h"

/* The caller sets the first two, and zeroes the rest. */
typedef struct td_attr_walk {
    /* It may change the attribute, so the caller must own the description. */
    td_status (*visit)(void *context, td_attr *attr, size_t number);
    void *context;

    size_t count;      /* of the attributes visited */
    bool has_subgraph; /* an attribute is a graph */
} td_attr_walk;

/* With a NULL `visit`, it only counts. */
TD_MUST_USE td_status td_walk_tensor_attrs(const td_graph_desc *graph, td_attr_walk *walk);
