/* Arrays that were made by appending share one list of items, and each sees a prefix of it. The
 * list counts the places in use. An array that sees them all claims the next place, with a
 * compare-and-swap since two threads may append to the same array at once. Any other array, and one
 * whose list is full, copies its items to a new list with room to spare. */
#include "compute/core/array.h"

/* It holds a reference to each item in use. */
typedef struct td_shared_items {
    atomic_long references;
    atomic_size_t used;
    size_t capacity;
    td_tensor *items[];
} td_shared_items;

/* Both give a reference to a list in which the place after the array's items is the caller's. */
static td_shared_items *claim_next_place(const td_tensor *array) {
    td_shared_items *list = array->shared_items;
    size_t count = array->item_count;
    if (!list || count == list->capacity ||
        !atomic_compare_exchange_strong(&list->used, &count, count + 1))
        return NULL;
    list->references++;
    return list;
}

static td_shared_items *copy_with_room(td_job *job, const td_tensor *array) {
    size_t count = array->item_count, capacity = 2 * (count + 1);
    td_shared_items *list =
        td_alloc(job->account, sizeof *list + (capacity * sizeof(td_tensor *)), &job->error);
    if (!list)
        return NULL;
    *list = (td_shared_items){.references = 1, .used = count + 1, .capacity = capacity};
    for (size_t i = 0; i < count; i++)
        list->items[i] = td_tensor_retain(array->items[i]);
    return list;
}

td_status td_array_append(td_job *job, const td_tensor *array, td_tensor *item,
                          td_tensor **longer) {
    TD_TRY(td_tensor_array(job, item->dtype, NULL, 0, longer));
    td_shared_items *list = claim_next_place(array);
    if (!list)
        list = copy_with_room(job, array);
    if (!list) {
        td_tensors_release(longer, 1);
        return TD_RESOURCE_EXHAUSTED;
    }
    list->items[array->item_count] = td_tensor_retain(item);
    (*longer)->shared_items = list;
    (*longer)->items = list->items;
    (*longer)->item_count = array->item_count + 1;
    return TD_OK;
}

void td_array_release_shared(const td_tensor *array) {
    td_shared_items *list = array->shared_items;
    size_t count = array->item_count;
    /* The longest array takes its last item with it, since no shorter one can reach that. */
    td_tensor *last = list->items[count - 1];
    if (atomic_compare_exchange_strong(&list->used, &count, count - 1))
        td_tensor_release(last);
    if (--list->references > 0)
        return;
    td_tensors_release(list->items, list->used);
    td_free(list);
}
