#include "server/methods/support/feeds.h"

#include "server/rpc/arguments.h"

static td_status read_feed(td_request *request, const td_object *value, td_feed *feed) {
    if (td_object_has_bytes(value)) {
        TD_TRY(td_object_check(value, TD_FIELD_STRING, "a variable's name", request->error));
        return td_request_variable(request, value->bytes, &feed->variable);
    }
    TD_TRY(td_request_tensor(request, value, &feed->value));
    return td_request_hold_tensor(request, feed->value);
}

td_status td_request_feeds(td_request *request, const td_feed **feeds, size_t *count) {
    const td_object *map = td_object_get(request->arguments, "feeds");
    td_feed *list =
        td_arena_alloc(request->arena, td_object_count(map), sizeof *list, request->error);
    if (!list)
        return TD_RESOURCE_EXHAUSTED;
    *feeds = list;
    *count = 0;
    for (size_t i = 0; i < td_object_count(map); i++) {
        if (td_object_value(map, i)->type == TD_OBJECT_NIL)
            continue;
        td_feed *feed = &list[(*count)++];
        feed->name = td_object_key(map, i)->bytes;
        td_status status = read_feed(request, td_object_value(map, i), feed);
        if (status != TD_OK) {
            td_error_prepend(request->error, "feed \"%.200s\": ", feed->name);
            return status;
        }
    }
    return TD_OK;
}
