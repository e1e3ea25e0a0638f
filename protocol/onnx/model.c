/* How an ONNX file becomes a description. It is read once, from the model downwards:
 *
 * 1. Here: the opset, and the definitions of the model's functions.
 * 2. graph.c: the initializers (tensor.c), which become variables, and the ports (port.c).
 * 3. graph.c again, for each node. Its attributes are read, and so its subgraphs, from step 2. A
 *    call of a function becomes a Call (function.c), PyTorch's metadata is applied (marks/nodes.c),
 *    and the node is upgraded to the newest opset (upgrade.c).
 * 4. For the outermost graph: marks/ works out what it means to training, and names.c escapes the
 *    names that the server reserves.
 *
 * The importer does not check that an op exists or that its operands fit; the loader does that.
 * Raw and external weights are not copied, so the description points into the files.
 *
 * A file is untrusted, and two of its bytes can unpack to hundreds. So the arena has a budget in
 * proportion to the file's size. td_onnx_locations makes the same pass, but only lists the files
 * of external data, so that a client knows which to send. */
#include "protocol/onnx/importer.h"

enum { GRAPH_FIELD = 7 };

#define BUDGET_FOR_ANY_FILE ((size_t)256 << 20)
#define BUDGET_PER_BYTE 32

static td_status read_model(td_onnx_importer *importer, td_onnx_bytes bytes, td_graph_desc *graph) {
    Td__Onnx__Model *model;
    td_onnx_list graphs = {0};
    TD_TRY(td_onnx_unpack_except(importer, &td__onnx__model__descriptor, bytes, GRAPH_FIELD,
                                 &graphs, &model));
    if (graphs.count != 1)
        return TD_FAIL(importer->error, TD_INVALID_ARGUMENT,
                       "not an ONNX model: it has %zu graphs instead of one", graphs.count);
    importer->is_from_pytorch = td_onnx_text_is(model->producer, "pytorch");
    TD_TRY(td_onnx_opset(importer, model->opsets, model->n_opsets, &importer->model_opset));
    for (size_t i = 0; i < model->n_functions; i++)
        TD_TRY(td_onnx_define_function(importer, model->functions[i]));

    *graph = (td_graph_desc){0};
    TD_TRY(td_onnx_graph(importer, &(td_onnx_scope){importer->model_opset},
                         *(td_onnx_bytes *)graphs.items, graph));
    graph->functions = importer->functions.items;
    graph->function_count = importer->functions.count;
    return TD_OK;
}

static td_status import(td_onnx_importer *importer, const void *model, size_t bytes,
                        const td_onnx_file *files, size_t file_count, td_graph_desc *graph) {
    importer->files.account = importer->arena->account;
    importer->definitions.account = importer->arena->account;
    importer->calls_by_text.account = importer->arena->account;
    importer->budget = importer->arena->bytes + BUDGET_FOR_ANY_FILE + (BUDGET_PER_BYTE * bytes);
    td_status status = TD_OK;
    for (size_t i = 0; status == TD_OK && i < file_count; i++)
        status =
            td_map_put(&importer->files, files[i].location, (void *)&files[i], importer->error);
    if (status == TD_OK)
        status = read_model(importer, (td_onnx_bytes){bytes, (uint8_t *)model}, graph);
    td_map_clear(&importer->files);
    td_map_clear(&importer->definitions);
    td_map_clear(&importer->calls_by_text);
    return status;
}

td_status td_onnx_import(const void *model, size_t bytes, const td_onnx_file *files,
                         size_t file_count, td_arena *arena, td_graph_desc *graph,
                         td_error *error) {
    td_onnx_importer importer = {.arena = arena, .error = error, .repairs = true};
    return import(&importer, model, bytes, files, file_count, graph);
}

td_status td_onnx_import_unrepaired(const void *model, size_t bytes, const td_onnx_file *files,
                                    size_t file_count, td_arena *arena, td_graph_desc *graph,
                                    td_error *error) {
    td_onnx_importer importer = {.arena = arena, .error = error};
    return import(&importer, model, bytes, files, file_count, graph);
}

td_status td_onnx_locations(const void *model, size_t bytes, td_arena *arena, td_strings *locations,
                            td_error *error) {
    td_onnx_importer importer = {.arena = arena, .error = error, .listing = true};
    td_graph_desc graph;
    TD_TRY(import(&importer, model, bytes, NULL, 0, &graph));
    *locations = (td_strings){importer.locations.items, importer.locations.count};
    return TD_OK;
}
