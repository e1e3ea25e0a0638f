#include "protocol/onnx/marks/marks.h"

static td_status mark(td_onnx_editor *editor, const Td__Onnx__Graph *message) {
    bool is_export;
    TD_TRY(td_mark_export(editor, message, &is_export));
    if (!is_export) {
        TD_TRY(td_repair_torchscript(editor));
        TD_TRY(td_mark_by_use(editor));
        TD_TRY(td_find_folded_formulas(editor));
    }
    if (editor->importer->is_from_pytorch)
        TD_TRY(td_slice_splits(editor));
    return td_editor_commit(editor);
}

td_status td_onnx_mark_graph(td_onnx_importer *importer, const Td__Onnx__Graph *message,
                             td_graph_desc *graph) {
    if (!td_editor_fits_graph(graph)) {
        static const td_mark unread = {
            "its marks", TD_MARK_LOST,
            .cause = "they are not read where a name has more than 1024 bytes, or a node more than "
                     "64 attributes; name the variables to train in 'params'"};
        graph->marks = &unread;
        graph->mark_count = 1;
        return TD_OK;
    }
    td_onnx_editor editor;
    td_status status = td_editor_open(importer, graph, &editor);
    if (status == TD_OK)
        status = mark(&editor, message);
    td_editor_close(&editor);
    return status;
}
