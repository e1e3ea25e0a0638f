/* Reads the input as an ONNX model, and as its external file, and checks the graph. */
#include "protocol/onnx/onnx.h"
#include "compute/exec/models/model.h"
#include "tests/fuzz/fuzz.h"

static void check_graph(const td_graph_desc *graph, td_account *account) {
    static td_pool *pool;
    td_job job;
    if (!pool && td_pool_create(1, &pool, &job.error) != TD_OK)
        assert(!"no pool");
    td_job_init(&job, pool, account);
    td_model *model = NULL;
    if (td_model_create(&job, graph, &(td_model_options){.optimize = true}, &model) == TD_OK)
        td_model_release(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    td_arena arena = td_fuzz_begin();
    td_error error;
    td_strings locations;
    td_onnx_file external = {"", bytes, size};
    if (td_onnx_locations(bytes, size, &arena, &locations, &error) == TD_OK && locations.count > 0)
        external.location = locations.items[0];
    td_graph_desc graph;
    if (td_onnx_import(bytes, size, &external, *external.location != '\0', &arena, &graph,
                       &error) == TD_OK)
        check_graph(&graph, arena.account);
    td_fuzz_end(&arena);
    return 0;
}
