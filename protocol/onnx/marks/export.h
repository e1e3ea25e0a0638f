/* A file of PyTorch's default exporter. Its signature lists the module's tensors, and its calls
 * (fx.h) say which of them each node was meant to read.
 *
 * By default the exporter then optimizes the file for inference, which damages it for training. It
 * merges tensors that are equal, computes ahead whatever depends only on tensors, folds batch norms
 * into convolutions, and erases nodes that do nothing in inference. So each call is compared with
 * what its nodes really read. A difference is repaired if it can have only one cause, and
 * is otherwise marked as lost.
 *
 *   export.c       runs the steps below, finds what is still missing, and gives each name its mark
 *   signature.c    reads the module's tensors
 *   operands.c     gives each node the tensors that its call names
 *   edge_cases.c   puts back label smoothing, and what ops do at a bound or with a masked row
 *   erased.c       puts back what only training needs: detach, dropout and running statistics
 *   lookup.c       small helpers that all of those share */
#pragma once

#include "protocol/onnx/marks/marks.h"

#define TD_OPTIMIZER_DAMAGE(what) "the exporter's optimizer " what "; export with optimize=False"

/* The most elements of a tensor that the optimizer merges, and of one that it computes from. */
#define TD_LARGEST_MERGED 1024
#define TD_LARGEST_FOLDED 8192

/* A parameter, buffer or constant of the module. */
typedef struct td_torch_tensor {
    const char *name; /* in the module's state_dict */
    td_mark_kind kind;
    td_onnx_variable *variable;   /* that holds it, or NULL */
    td_onnx_variable *rearranged; /* without that, one that holds its elements in another order */
    const char *arranged_by;      /* the ATen op whose order that is */
    const char *alias_of;         /* the variable that it is tied to, or NULL */

    bool is_used;                  /* a call or a folded value names it */
    bool is_merged;                /* the file has one variable for it and an equal tensor */
    bool is_statistic;             /* a batch norm keeps it */
    const char *new_value;         /* what the forward pass assigns to it, or NULL */
    const td_fx_call *last_reader; /* the last call whose nodes were found to read it */
} td_torch_tensor;

typedef struct {
    td_onnx_editor *editor;
    td_onnx_importer *importer;
    td_onnx_list tensors; /* of td_torch_tensor * */
    td_onnx_list calls;   /* of td_fx_call *, in the order of their first nodes */
    td_onnx_list results; /* of const char *: the FX names of the graph's outputs */

    bool is_quantized; /* by another tool, afterwards */

    td_map by_placeholder, by_name; /* to tensors, under "p_out_weight" and "out.weight" */
    td_map calls_by_name;
    td_map arguments; /* from the FX names of the graph's inputs to their names */
    td_map folded;    /* every name that a variable was computed from */
    td_map ports;     /* to the Td__Onnx__Port that describes a value */
    td_map operands;  /* those of the call that is being looked at */
} td_torch_export;

/* signature.c */

TD_MUST_USE td_status td_export_read_signature(td_torch_export *export,
                                               const Td__Onnx__Graph *message);

/* lookup.c */

td_torch_tensor *td_export_tensor_at(const td_torch_export *export, size_t index);

/* The tensor that an argument such as "%p_out_weight" names, or NULL. */
td_torch_tensor *td_export_argument(const td_torch_export *export, const char *argument);

void td_export_bind(td_torch_tensor *tensor, td_onnx_variable *variable);

/* Whether the file has nothing left of the FX node of that name. */
bool td_export_is_erased(const td_torch_export *export, const char *name);

td_node_desc *td_call_node_at(const td_fx_call *call, size_t index);

/* What one of the file's nodes was made from, or NULL. */
td_fx_call *td_export_call_of(const td_torch_export *export, const td_node_desc *node);

/* Marks `name` as lost, and the call's result as the value that this affects. */
TD_MUST_USE td_status td_export_mark_lost(td_torch_export *export, const td_fx_call *call,
                                          const char *name, const char *cause);

/* operands.c */

/* The call's argument that the node should read unchanged at that position; NULL if not known. */
const char *td_argument_of_input(const td_fx_call *call, const td_node_desc *node, size_t position);

/* Also sets `last_reader` of each tensor that the call's nodes read once they are repaired. */
TD_MUST_USE td_status td_export_restore_operands(td_torch_export *export, const td_fx_call *call);

/* erased.c */

/* For a call whose operands have been restored. */
TD_MUST_USE td_status td_export_restore_erased(td_torch_export *export, const td_fx_call *call);

/* edge_cases.c */

TD_MUST_USE td_status td_export_restore_edge_cases(td_torch_export *export, const td_fx_call *call);
