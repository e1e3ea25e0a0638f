#include "protocol/onnx/marks/marks.h"

static td_status mark(td_onnx_editor *editor, const Td__Onnx__Graph *message) {
    bool is_export;
    TD_TRY(td_mark_export(editor, message, &is_export));
    if (!is_export) {
        TD_TRY(td_repair_torchscript(editor));
        TD_TRY(td_mark_by_use(editor));
    }
    if (editor->importer->is_from_pytorch)
        TD_TRY(td_slice_splits(editor));
    return td_editor_commit(editor);
}

td_status td_onnx_mark_graph(td_onnx_importer *importer, const Td__Onnx__Graph *message,
                             td_graph_desc *graph) {
    td_onnx_editor editor;
    td_status status = td_editor_open(importer, graph, &editor);
    if (status == TD_OK)
        status = mark(&editor, message);
    td_editor_close(&editor);
    return status;
}
