/* Makes an ONNX file trainable.
 *
 * ONNX describes inference. It does not say which tensors are parameters, and an exporter leaves
 * out or folds away what only training needs: detach, dropout, running statistics, or the fact that
 * two equal weights are not the same weight. This folder recovers what it can, and says it in the
 * graph's own form: as marks (graph_desc.h), as StopGradient nodes, and as attributes that only a
 * trainer reads.
 *
 * nodes.c applies each node's own metadata, as the node is read. Then marks.c opens the outermost
 * graph in an editor (editor.h), and takes one of two paths:
 *
 * - A file of PyTorch's default exporter says what each tensor is, and which call each node came
 *   from. export.h checks the nodes against that, and repairs them.
 * - Any other file has only names and structure to go by. torchscript.c undoes what PyTorch's older
 *   exporter does, and by_use.c tells parameters from buffers by how they are used.
 *
 * For either of PyTorch's exporters, splits.c then makes `split` differentiable.
 *
 * Only edge_cases.c changes the result of inference, and only to what PyTorch gives. What cannot be
 * repaired or understood is marked as lost or unknown. Such a model still runs, and only a trainer
 * refuses it, with the mark's cause. */
#pragma once

#include "protocol/onnx/marks/editor.h"
#include "protocol/onnx/marks/fx.h"

/* Adds at most TD_ONNX_MARK_ATTRS attributes. `*call` is what PyTorch made the node from, or
 * NULL. */
TD_MUST_USE td_status td_onnx_mark_node(td_onnx_importer *importer, const Td__Onnx__Node *message,
                                        td_onnx_mutable_node *node, td_fx_call **call);

/* For the outermost graph, once its nodes have been read. */
TD_MUST_USE td_status td_onnx_mark_graph(td_onnx_importer *importer, const Td__Onnx__Graph *message,
                                         td_graph_desc *graph);

/* The rest is for this folder. */

/* `*is_export` is false, and nothing is done, unless the file says what its tensors are. */
TD_MUST_USE td_status td_mark_export(td_onnx_editor *editor, const Td__Onnx__Graph *message,
                                     bool *is_export);
TD_MUST_USE td_status td_repair_torchscript(td_onnx_editor *editor);
TD_MUST_USE td_status td_slice_splits(td_onnx_editor *editor);
TD_MUST_USE td_status td_mark_by_use(td_onnx_editor *editor);
/* In torchscript.c, for variables that have been marked by their use. */
TD_MUST_USE td_status td_find_folded_formulas(td_onnx_editor *editor);
