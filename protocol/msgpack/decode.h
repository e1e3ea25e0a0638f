/* Reads the protocol's values, nodes and graphs from scanned objects. What it returns points into
 * the objects and the arena, and lives as long as both. */
#pragma once

#include "protocol/graph_desc.h"
#include "protocol/msgpack/object.h"

/* A value of any kind, which has passed td_literal_check. */
TD_MUST_USE td_status td_decode_literal(const td_object *object, td_arena *arena,
                                        td_literal *literal, td_error *error);

/* A list of sizes, which has passed td_shape_check. NULL is rank 0. */
TD_MUST_USE td_status td_decode_shape(const td_object *object, td_shape *shape, td_error *error);

/* From a string such as "float32". */
TD_MUST_USE td_status td_decode_dtype(const td_object *object, td_dtype *dtype, td_error *error);

/* A map of attributes, or NULL for none. */
TD_MUST_USE td_status td_decode_attrs(const td_object *object, td_arena *arena,
                                      const td_attr **attrs, td_error *error);

/* A list of names, a map from slots to names or lists of names, or NULL for none.
 *
 * With `values`, an operand may also be an inline value. The i-th operand is then named "@i", which
 * no client can give to a variable, and `(*values)[i]` is its object; for the others it is NULL. */
TD_MUST_USE td_status td_decode_operands(const td_object *object, const char *what, td_arena *arena,
                                         td_operand_names *names, const td_object ***values,
                                         td_error *error);

/* A list of nodes, or NULL for none. */
TD_MUST_USE td_status td_decode_nodes(const td_object *object, td_arena *arena,
                                      const td_node_desc **nodes, td_error *error);

TD_MUST_USE td_status td_decode_graph(const td_object *object, td_arena *arena,
                                      td_graph_desc *graph, td_error *error);

/* The same, but the graph's own functions may be `{model, trainable?}`. Such an entry is checked,
 * and decoded as an empty graph. */
TD_MUST_USE td_status td_decode_graph_with_models(const td_object *object, td_arena *arena,
                                                  td_graph_desc *graph, td_error *error);
bool td_is_model_function(const td_object *entry);
