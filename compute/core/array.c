/* Arrays that were made by adding items at the ends share one list of items. Each is the one before
 * it with one more item, so there is at most one of each length, and the longest sees all the
 * places in use. Only the longest may claim a place beside those, with a compare-and-swap since two
 * threads may add to the same array at once. Any other array, and one whose list is full at that
 * end, copies its items to a new list with room to spare at both.
 *
 * A prefix has no list of its own, and only holds the array that it was cut from. */
#include "compute/core/array.h"

/* It holds a reference to each item in use. */
typedef struct td_shared_items {
    atomic_long references;
    atomic_size_t used;
    td_tensor *whole; /* for a prefix, which uses nothing else here */
    size_t capacity;
    size_t *starts; /* by length: where in `items` the array of that length starts */
    td_tensor *items[];
} td_shared_items;

/* Both give a reference to a list in which the place beside the array's items is the caller's. */
static td_shared_items *claim_place(const td_tensor *array, td_array_end end) {
    td_shared_items *list = array->shared_items;
    size_t count = array->item_count;
    if (!list || list->whole)
        return NULL;
    size_t start = list->starts[count];
    bool is_full = end == TD_AT_FRONT ? start == 0 : start + count == list->capacity;
    if (is_full || !atomic_compare_exchange_strong(&list->used, &count, count + 1))
        return NULL;
    list->references++;
    return list;
}

static td_shared_items *copy_with_room(td_job *job, const td_tensor *array) {
    size_t count = array->item_count, room = (count / 2) + 2, capacity = count + (2 * room);
    size_t bytes = (capacity * sizeof(td_tensor *)) + ((capacity + 1) * sizeof(size_t));
    td_shared_items *list = td_alloc(job->account, sizeof *list + bytes, &job->error);
    if (!list)
        return NULL;
    *list = (td_shared_items){.references = 1, .used = count + 1, .capacity = capacity};
    list->starts = (size_t *)(list->items + capacity);
    list->starts[count] = room;
    for (size_t i = 0; i < count; i++)
        list->items[room + i] = td_tensor_retain(array->items[i]);
    return list;
}

/* The place of the item that the array of this length added. */
static size_t added_place(const td_shared_items *list, size_t length) {
    size_t start = list->starts[length];
    return start < list->starts[length - 1] ? start : start + length - 1;
}

td_status td_array_extend(td_job *job, const td_tensor *array, td_array_end end, td_tensor *item,
                          td_tensor **longer) {
    TD_TRY(td_tensor_array(job, item->dtype, NULL, 0, longer));
    td_shared_items *list = claim_place(array, end);
    if (!list)
        list = copy_with_room(job, array);
    if (!list) {
        td_tensors_release(longer, 1);
        return TD_RESOURCE_EXHAUSTED;
    }
    size_t length = array->item_count + 1;
    list->starts[length] = list->starts[length - 1] - (end == TD_AT_FRONT);
    list->items[added_place(list, length)] = td_tensor_retain(item);
    (*longer)->shared_items = list;
    (*longer)->items = list->items + list->starts[length];
    (*longer)->item_count = length;
    return TD_OK;
}

td_status td_array_prefix(td_job *job, td_tensor *array, size_t count, td_tensor **prefix) {
    TD_TRY(td_tensor_array(job, array->dtype, NULL, 0, prefix));
    td_shared_items *list = td_alloc(job->account, sizeof *list, &job->error);
    if (!list) {
        td_tensors_release(prefix, 1);
        return TD_RESOURCE_EXHAUSTED;
    }
    td_tensor *whole = array->shared_items ? array->shared_items->whole : NULL;
    *list = (td_shared_items){.whole = td_tensor_retain(whole ? whole : array)};
    (*prefix)->shared_items = list;
    (*prefix)->items = array->items;
    (*prefix)->item_count = count;
    return TD_OK;
}

void td_array_release_shared(const td_tensor *array) {
    td_shared_items *list = array->shared_items;
    if (list->whole) {
        td_tensor_release(list->whole);
        td_free(list);
        return;
    }
    size_t count = array->item_count;
    /* The longest array takes the item that it added with it, since no other can reach that. */
    td_tensor *added = list->items[added_place(list, count)];
    if (atomic_compare_exchange_strong(&list->used, &count, count - 1))
        td_tensor_release(added);
    if (--list->references > 0)
        return;
    td_tensors_release(list->items + list->starts[list->used], list->used);
    td_free(list);
}
