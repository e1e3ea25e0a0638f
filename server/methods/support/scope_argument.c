#include "server/methods/support/scope_argument.h"

#include "server/methods/support/session_models.h"

td_status td_request_scope(td_request *request, bool writes, td_named_scope *found) {
    const char *name = td_get_string(request->arguments, "scope", NULL);
    *found = (td_named_scope){request->session->variables};
    if (!name)
        return TD_OK;
    if (request->on_loop)
        return td_request_defer(request);
    TD_TRY(td_request_find_model(request, name, &found->named));
    if (writes && td_named_model_is_shared(found->named))
        return TD_FAIL(request->error, TD_FAILED_PRECONDITION,
                       "\"%s\" is published, and a published version never changes", name);
    found->scope = td_model_variables(found->named->model);
    return TD_OK;
}
