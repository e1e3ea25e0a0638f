/* The IR: nodes, which apply ops, and the values that flow between them, each assigned once.
 *
 * A builder (builder/builder.h) makes a graph for one set of input types, and passes rewrite it.
 * Its nodes and values lie in the builder's arena, and only the builder's job may touch them until
 * the graph is compiled. A loaded graph (loaded_graph.h) keeps a client's nodes in the same form.
 *
 * Rewriting is lazy. A pass appends nodes and calls td_value_replace, which leaves the old nodes
 * where they are. td_graph_tidy then applies all replacements at once. A graph is "tidy" from then
 * until the next change. */
#pragma once

#include "compute/core/op.h"

typedef struct {
    td_node *node;
    size_t position; /* among its operands */
} td_use;

struct td_value {
    size_t id;        /* unique in its graph, and below the graph's `value_count` */
    const char *name; /* NULL for one that a rule or a pass made */

    /* Whether the type is known before the graph runs. Arrays are never sized. A row-sparse value
     * is a dense one that a FromRows node produces. */
    bool sized;
    td_dtype dtype;
    td_shape shape;
    td_format format;
    td_placement placement;
    td_tensor *lod; /* of a ragged value; only the number of offsets per level may be read */
    int levels;

    td_tensor *constant; /* its elements, if they are known; the graph holds the reference */
    bool traced;         /* a constant that is not folded; see td_traced */
    td_node *producer;   /* NULL for an input, a variable or a constant */
    size_t position;     /* among the producer's outputs */

    /* Used only while a graph is emitted; see builder/float16.c. */
    td_value *unrounded; /* a float16 value in float32, or NULL */
    bool is_cast;        /* `unrounded` is only for ops that compute; a Cast reads this value */

    /* As of the last td_graph_tidy. */
    td_use *uses;
    size_t use_count;
    bool is_output; /* something outside the graph reads it: a fetch, a store or an update */

    td_value *replacement; /* see td_value_replace */
};

/* The part of a training step that a node is in. Any other graph has no backward pass. */
typedef enum {
    TD_FORWARD,
    TD_LOSS_CHUNK, /* see compute/passes/loss_chunks.c */
    TD_BACKWARD,   /* with the optimizer: all that late ops expand into */
} td_phase;

struct td_node {
    size_t id; /* its place in `nodes`, as of the last td_graph_tidy */
    const td_op *op;
    size_t op_index;      /* td_op_index(op) */
    const td_attr *attrs; /* checked, with defaults filled in */

    /* In schema order, with NULL for an absent one; without a variadic slot, one per slot. After
     * the inputs come the values that the node's subgraphs capture, and then, if `keyed`, the key
     * for the random numbers that it draws when it runs. */
    td_value **inputs, **outputs;
    size_t input_count, output_count, capture_count;
    bool keyed;
    bool standalone; /* it is an eager op, loaded alone */
    bool expanded;   /* it is a TD_OP_LATE node whose expansion has taken its place */

    const char *name;         /* the client's, or NULL */
    const td_node *origin;    /* the node of a loaded graph that this one came from, or NULL */
    const td_node_desc *desc; /* in a loaded graph, what it was loaded from */
    const char *fusion;       /* the pattern that made it, or NULL */
    td_phase phase;
    size_t sort_key; /* td_graph_tidy puts lower keys first, as far as inputs allow */
};

typedef struct {
    const char *variable;
    td_value *target; /* the variable or input, as the run finds it */
    td_value *value;
} td_update;

typedef struct td_graph {
    td_node **nodes; /* producers before their readers */
    size_t node_count, node_capacity;
    size_t value_count;
    td_value **inputs, **outputs;
    size_t input_count, output_count;

    td_update *updates;
    size_t update_count;
    td_use *use_pool; /* what the values' `uses` point into */
    size_t use_capacity;
} td_graph;

/* Whether the value is a constant whose elements rules and passes can read. */
static inline bool td_is_readable_constant(const td_value *value) {
    return value->constant && td_host_can_read(value->constant);
}

/* Whether the value is a constant that needs no gradient. */
static inline bool td_is_fixed(const td_value *value) {
    return value->constant && !value->traced;
}

/* The slot of its op that a node's input is in. */
const td_slot *td_input_slot(const td_node *node, size_t position);

/* A node's operands are its inputs, its captures and its key. */
static inline size_t td_node_operand_count(const td_node *node) {
    return node->input_count + node->capture_count + node->keyed;
}

bool td_node_is(const td_node *node, const char *op);

/* The node that produces `value` if it is of that op, else NULL. */
td_node *td_produced_by(const td_value *value, const char *op);

/* Whether that input is unsized, in a slot that allows it. */
bool td_node_leaves_open(const td_node *node, size_t position);

/* Whether the node can be planned and fused: its inputs and outputs are sized and dense, apart from
 * inputs that it leaves open. */
bool td_node_is_static(const td_node *node);

/* Whether it must run although nothing reads its outputs. */
bool td_node_has_effects(const td_node *node);

/* Whether its expansion, or a subgraph of it, may draw random numbers. */
bool td_node_draws_random(const td_node *node);

/* The tensor that a loaded attribute holds, borrowed; NULL when it is absent. */
td_tensor *td_attr_tensor(const td_attr *attrs, const char *name);

/* Makes every reader of `old`, and the graph's outputs, read `value` from the next tidy on.
 * `value` must not depend on `old`. */
void td_value_replace(td_value *old, td_value *value);

/* Follows replacements; accepts NULL. */
td_value *td_value_current(td_value *value);

/* Applies replacements, drops what no output or effect needs, sorts the nodes and lists the uses
 * of each value. Takes time in proportion to the graph's size, and fails on a cycle. */
TD_MUST_USE td_status td_graph_tidy(td_graph *graph, td_arena *arena, td_error *error);

/* The same for a graph that is to keep all its nodes. */
TD_MUST_USE td_status td_graph_sort(td_graph *graph, td_arena *arena, td_error *error);

/* Starts the message with the op and the name of the client's node that `node` came from. */
void td_node_blame(const td_node *node, td_error *error);

/* What a shape rule or a kernel's hooks see of a sized value. It holds no references. */
td_tensor td_value_type(const td_value *value);

/* Appends to a list that only this function has grown, starting from an empty one. */
TD_MUST_USE td_status td_values_append(td_value ***values, size_t *count, td_value *value,
                                       td_arena *arena, td_error *error);

TD_MUST_USE td_status td_graph_append(td_graph *graph, td_node *node, td_arena *arena,
                                      td_error *error);

/* The name that a call's operand was bound by, or "". */
const char *td_input_name(const td_call *call, size_t position);
const char *td_output_name(const td_call *call, size_t position);
