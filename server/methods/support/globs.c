#include "server/methods/support/globs.h"

/* These bound the time that matching takes. */
enum { MOST_GLOBS = 1024, LONGEST_GLOB = 1024 };

td_status td_request_globs(td_request *request, const char *argument, td_strings *globs) {
    const td_object *list = td_object_get(request->arguments, argument);
    *globs = (td_strings){.count = td_object_count(list)};
    if (!list)
        return TD_OK;
    if (globs->count > MOST_GLOBS)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "%s has %zu globs, and may have %d",
                       argument, globs->count, MOST_GLOBS);
    for (size_t i = 0; i < globs->count; i++)
        if (list->items[i].count > LONGEST_GLOB)
            return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                           "%s: a glob is past the limit of %d bytes", argument, LONGEST_GLOB);
    globs->items = td_object_strings(list, request->arena, request->error);
    return globs->items ? TD_OK : TD_RESOURCE_EXHAUSTED;
}
