#include "compute/graph/held.h"

struct td_held {
    td_tensor *tensor;
    td_held *next;
};

td_status td_hold(td_held **list, td_tensor *tensor, td_arena *arena, td_error *error) {
    td_held *held = td_arena_alloc(arena, 1, sizeof *held, error);
    if (!held) {
        td_tensor_release(tensor);
        return TD_RESOURCE_EXHAUSTED;
    }
    *held = (td_held){tensor, *list};
    *list = held;
    return TD_OK;
}

void td_held_release(td_held *list) {
    for (; list; list = list->next)
        td_tensor_release(list->tensor);
}
