/* Edits the outermost graph of a description while its marks are worked out. The editor indexes the
 * values by name and counts each variable's readers. Nodes are changed in place, while new nodes,
 * variables and marks are collected until td_editor_commit. It borrows the importer and the graph.
 *
 * An edit must not change what the graph computes in inference, whatever the metadata claims. */
#pragma once

#include "protocol/onnx/importer.h"

/* An edit may look at one name or node many times. To keep that quick, a graph that passes these
 * limits is not edited at all. */
#define TD_EDITOR_LONGEST_NAME 1024
#define TD_EDITOR_MOST_ATTRS 64

typedef struct {
    const char *name;
    td_literal value;
    td_mark mark;     /* without a name until it is decided */
    size_t readers;   /* inputs of nodes, in subgraphs too, and outputs of graphs */
    bool is_replaced; /* it is left out if nothing reads it any more */

    /* For a file of PyTorch's default exporter; see export.h. */
    struct td_torch_tensor *tensor; /* what it is in the module, or NULL */
    td_strings folded_from;         /* all that the optimizer computed it from */
    bool is_folded_parameter;       /* one of those is a parameter */
    size_t rearranged_readers;      /* readers that may train it in those parameters' place */
} td_onnx_variable;

typedef struct {
    td_onnx_importer *importer;
    td_graph_desc *graph;
    td_node_desc *nodes; /* the file's, which stay in place; one without an op is removed */
    size_t node_count;
    td_onnx_list added_nodes; /* of td_node_desc */
    td_onnx_list variables;   /* of td_onnx_variable * */
    td_onnx_list marks;       /* of td_mark, besides the variables' own */
    size_t allowance;         /* the bytes that new variables and constants may still take */

    /* By the name of a value. */
    td_map variables_by_name, producers, inputs;
    td_map read; /* whether anything in the file reads it */
} td_onnx_editor;

/* Close it afterwards, also on failure. */
TD_MUST_USE td_status td_editor_open(td_onnx_importer *importer, td_graph_desc *graph,
                                     td_onnx_editor *editor);
/* Writes the edits and the marks into the graph. */
TD_MUST_USE td_status td_editor_commit(td_onnx_editor *editor);
void td_editor_close(td_onnx_editor *editor);

bool td_editor_fits_name(const char *name);
bool td_editor_fits_graph(const td_graph_desc *graph);

td_onnx_variable *td_editor_variable_at(const td_onnx_editor *editor, size_t index);
td_onnx_variable *td_editor_variable(const td_onnx_editor *editor, const char *name);
td_node_desc *td_editor_producer(const td_onnx_editor *editor, const char *name);
bool td_editor_defines(const td_onnx_editor *editor, const char *name);

/* That of a variable, or of a Constant that holds a tensor; else NULL. */
const td_literal *td_editor_literal(const td_onnx_editor *editor, const char *name);

/* An absent operand is "". */
const char *td_desc_input(const td_node_desc *node, size_t position);
const char *td_desc_output(const td_node_desc *node, size_t position);
bool td_desc_is(const td_node_desc *node, const char *op);

/* An attribute that has not been checked yet, or `otherwise` unless it is an integer. */
int64_t td_desc_int(const td_node_desc *node, const char *name, int64_t otherwise);

TD_MUST_USE td_status td_editor_set_input(td_onnx_editor *editor, td_node_desc *node,
                                          size_t position, const char *name);
TD_MUST_USE td_status td_editor_set_attr(td_onnx_editor *editor, td_node_desc *node, td_attr attr);

/* Adds a node with one output, under the name of the node `origin`. */
TD_MUST_USE td_status td_editor_emit(td_onnx_editor *editor, const td_node_desc *origin,
                                     const char *op, td_strings inputs, const td_attr *attrs,
                                     const char **output);

/* Makes the node read `op(inputs...)` at that position. */
TD_MUST_USE td_status td_editor_insert(td_onnx_editor *editor, td_node_desc *node, size_t position,
                                       const char *op, td_strings inputs, const td_attr *attrs);

/* Makes the node read a constant that equals the variable it reads now, or marks that as lost
 * if the allowance is spent. */
TD_MUST_USE td_status td_editor_insert_copy(td_onnx_editor *editor, td_node_desc *node,
                                            size_t position);

/* Makes the node read the transpose of `original` in place of the variable that equals that. */
TD_MUST_USE td_status td_editor_insert_transpose(td_onnx_editor *editor, td_node_desc *node,
                                                 size_t position, const td_onnx_variable *original);

/* Both give NULL if the name is taken or the allowance is spent. The new variable shares the
 * elements of `source`, or is a vector of `count` times `element`. */
TD_MUST_USE td_status td_editor_add_copy(td_onnx_editor *editor, const char *name,
                                         const td_onnx_variable *source, td_onnx_variable **added);
TD_MUST_USE td_status td_editor_add_vector(td_onnx_editor *editor, const char *name, td_dtype dtype,
                                           int64_t count, double element, td_onnx_variable **added);

void td_editor_set_kind(td_onnx_variable *variable, td_mark_kind kind);
TD_MUST_USE td_status td_editor_add_mark(td_onnx_editor *editor, td_mark mark);
