#include "server/methods/support/derived_model.h"

#include "server/methods/support/session_models.h"
#include "server/models/name_rules.h"

td_status td_request_derive_model(td_request *request, td_draft_editor edit, const void *options) {
    const char *name = td_get_string(request->arguments, "name", NULL);
    td_named_model *source = NULL, *named = NULL;
    TD_TRY(td_check_new_name(name, request->error));
    TD_TRY(td_request_model(request, &source));
    td_graph_desc desc;
    td_model_options given;
    TD_TRY(td_named_model_describe(source, request->arena, &desc, &given, request->error));

    td_draft draft;
    const td_graph_desc *edited = NULL;
    td_status status =
        td_draft_open(&request->job, &desc, given.variables, given.variable_count, &draft);
    if (status == TD_OK)
        status = edit(request, &draft, options, &edited);
    if (status == TD_OK) {
        /* The description comes from a model that was loaded before. */
        td_model_options model_options = {.optimize = given.optimize,
                                          .trusted = true,
                                          .variables = draft.variables,
                                          .variable_count = draft.variable_count};
        status = td_named_model_build(&request->job, name, edited, &model_options, &named);
    }
    td_draft_clear(&draft);
    if (status == TD_OK)
        status = td_request_install_model(request, named);
    td_named_model_release(named);
    return status;
}
