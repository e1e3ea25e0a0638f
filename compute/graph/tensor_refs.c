#include "compute/graph/tensor_refs.h"

struct td_tensor_refs {
    td_tensor *tensor;
    td_tensor_refs *next;
};

td_status td_tensor_refs_add(td_tensor_refs **list, td_tensor *tensor, td_arena *arena,
                             td_error *error) {
    td_tensor_refs *added = td_arena_alloc(arena, 1, sizeof *added, error);
    if (!added) {
        td_tensor_release(tensor);
        return TD_RESOURCE_EXHAUSTED;
    }
    *added = (td_tensor_refs){tensor, *list};
    *list = added;
    return TD_OK;
}

void td_tensor_refs_release(td_tensor_refs *list) {
    for (; list; list = list->next)
        td_tensor_release(list->tensor);
}
