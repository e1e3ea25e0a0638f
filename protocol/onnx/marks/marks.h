/* Works out what an ONNX file means to training, and says it in the graph's own form: as marks
 * (graph_desc.h), as StopGradient nodes, and as attributes that only a trainer looks at.
 *
 *   nodes.c         what a node's own metadata says, as each node is read
 *   export.h        a whole file of PyTorch's default exporter, which says what each tensor is
 *   torchscript.c   the habits of PyTorch's older exporter
 *   splits.c        gives a gradient to what either exporter makes of `split`
 *   unmarked.c      any file that does not say: what is plainly a parameter by its use
 *
 * Only corners.c changes the result of a plain run, and only to what PyTorch gives. What cannot be
 * repaired or understood is marked as lost or unknown, which only a trainer refuses. */
#pragma once

#include "protocol/onnx/marks/editor.h"
#include "protocol/onnx/marks/fx.h"

/* Adds at most TD_ONNX_MARK_ATTRS attributes. `*call` is what PyTorch made the node from, or
 * NULL. */
TD_MUST_USE td_status td_onnx_mark_node(td_onnx_importer *importer, const Td__Onnx__Node *message,
                                        td_onnx_draft *node, td_fx_call **call);

/* For the outermost graph, once its nodes have been read. */
TD_MUST_USE td_status td_onnx_mark_graph(td_onnx_importer *importer, const Td__Onnx__Graph *message,
                                         td_graph_desc *graph);

/* The rest is for this folder. */

bool td_fx_is_batch_norm(const td_fx_call *call);

/* The rate that a call of attention was given; 0 for any other call. */
double td_fx_attention_dropout(const td_fx_call *call);

/* `*is_export` is false, and nothing is done, unless the file says what its tensors are. */
TD_MUST_USE td_status td_mark_export(td_onnx_editor *editor, const Td__Onnx__Graph *message,
                                     bool *is_export);
TD_MUST_USE td_status td_repair_torchscript(td_onnx_editor *editor);
TD_MUST_USE td_status td_slice_splits(td_onnx_editor *editor);
TD_MUST_USE td_status td_mark_by_use(td_onnx_editor *editor);
/* In torchscript.c, for variables that have been marked by their use. */
TD_MUST_USE td_status td_find_folded_formulas(td_onnx_editor *editor);
