/* A list of values that grows in a builder's arena. Zeroed, it is empty. */
#pragma once

#include "compute/graph/builder/builder.h"

typedef struct {
    td_value **items;
    size_t count;
} td_value_list;

/* Call it within td_build. */
static inline void td_value_list_append(td_builder *builder, td_value_list *list, td_value *value) {
    td_build_check(builder, td_values_append(&list->items, &list->count, value, &builder->arena,
                                             builder->error));
}
