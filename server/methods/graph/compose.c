#include "server/methods/graph/compose.h"

#include "compute/compose/compose.h"
#include "protocol/msgpack/decode.h"
#include "server/methods/support/session_models.h"

/* Each is loaded again, so this bounds the work that a short request can ask for. */
enum { MOST_MODELS = 1024 };

static td_status find_model(td_request *request, const td_object *entry, td_arena *arena,
                            td_model_function *function) {
    function->model = td_get_string(entry, "model", NULL);
    function->trainable = td_get_boolean(entry, "trainable", true);
    td_named_model *named = NULL;
    td_model_options options;
    TD_TRY(td_request_find_model(request, function->model, &named));
    TD_TRY(td_named_model_describe(named, arena, &function->desc, &options, request->error));
    function->variables = options.variables;
    function->variable_count = options.variable_count;
    return TD_OK;
}

static td_status find_models(td_request *request, const td_object *functions, td_arena *arena,
                             td_model_function **models, size_t *count) {
    size_t room = TD_MIN(td_object_count(functions), MOST_MODELS);
    *models = td_arena_alloc(arena, room, sizeof **models, request->error);
    if (!*models)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < td_object_count(functions); i++) {
        const td_object *entry = td_object_value(functions, i);
        if (!td_is_model_function(entry))
            continue;
        if (*count == MOST_MODELS)
            return TD_FAIL(request->error, TD_RESOURCE_EXHAUSTED,
                           "the functions are past the limit of %d models", MOST_MODELS);
        td_model_function *model = &(*models)[(*count)++];
        model->function = i;
        td_status status = find_model(request, entry, arena, model);
        if (status != TD_OK) {
            td_error_prepend(request->error,
                             "function '%.200s': ", td_object_key(functions, i)->bytes);
            return status;
        }
    }
    return TD_OK;
}

td_status td_request_build_graph(td_request *request, const td_object *graph, const char *name,
                                 td_model_options options, td_arena *arena,
                                 td_named_model **named) {
    td_graph_desc desc, flat;
    td_model_function *models = NULL;
    size_t count = 0;
    TD_TRY(td_decode_graph_with_models(graph, arena, &desc, request->error));
    TD_TRY(find_models(request, td_object_get(graph, "functions"), arena, &models, &count));
    if (count == 0)
        return td_named_model_build(&request->job, name, &desc, &options, named);

    td_composition *composition = NULL;
    td_status status =
        td_compose(&request->job, &desc, models, count, &composition, &flat, &options);
    if (status == TD_OK)
        status = td_named_model_build(&request->job, name, &flat, &options, named);
    td_composition_destroy(composition);
    return status;
}
