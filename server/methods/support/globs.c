#include "server/methods/support/globs.h"

#include "protocol/base/glob.h"

td_status td_request_globs(td_request *request, const char *argument, td_strings *globs) {
    const td_object *list = td_object_get(request->arguments, argument);
    *globs = (td_strings){.count = td_object_count(list)};
    if (!list)
        return TD_OK;
    if (globs->count > TD_MOST_GLOBS)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "%s has %zu globs, and may have %d",
                       argument, globs->count, TD_MOST_GLOBS);
    for (size_t i = 0; i < globs->count; i++)
        if (list->items[i].count > TD_LONGEST_GLOB)
            return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                           "%s: a glob is past the limit of %d bytes", argument, TD_LONGEST_GLOB);
    globs->items = td_object_strings(list, request->arena, request->error);
    return globs->items ? TD_OK : TD_RESOURCE_EXHAUSTED;
}
