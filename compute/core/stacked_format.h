/* Stacked formats, for a tensor whose items along the first axis are used apart, such as the two
 * directions of a recurrent layer. Each item is packed by itself, in one of the formats of
 * format.h, whose functions all take these too. */
#pragma once

#include "compute/core/format.h"

#define TD_STACKED_FORMATS 0x100

/* The items are td_format_bytes / sizes[0] apart, and aligned. */
static inline td_format td_stacked(td_format of_items) {
    return (td_format)(of_items | TD_STACKED_FORMATS);
}

static inline td_shape td_stacked_item_shape(const td_shape *shape) {
    td_shape item = {.rank = shape->rank - 1};
    for (int axis = 0; axis < item.rank; axis++)
        item.sizes[axis] = shape->sizes[axis + 1];
    return item;
}
