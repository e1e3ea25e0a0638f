/* Unique. Its outputs' sizes depend on the elements of X, so it is expanded only once X is known,
 * and the expansion does the work. Each slice along the axis becomes a row of sort keys. Sorting
 * the rows puts equal ones together, which gives three of the outputs as constants, and Y is a
 * Gather. */
#include "compute/ops/common/operands.h"
#include "compute/ops/shape/ranking.h"

#include <string.h>

#define CHUNK 65536

/* Room for count * each int64s. It is not zeroed, since clearing so much could delay a cancel. */
static void *alloc_words(td_builder *builder, int64_t count, int64_t each) {
    td_tensor *room = NULL;
    td_build_check(builder,
                   td_tensor_create(builder->job, TD_INT64, &TD_SHAPE(count, each), &room));
    td_builder_hold(builder, room);
    return room->data;
}

/* The keys of X, with a row for each index of the axis. */
static const uint64_t *key_rows(td_builder *builder, const td_tensor *x, int64_t outer,
                                int64_t size, int64_t inner) {
    uint64_t *keys = alloc_words(builder, td_tensor_count(x), 1);
    size_t element = td_dtype_size(x->dtype);
    td_ranking poller = {.job = builder->job};
    for (int64_t done = 0, total = td_tensor_count(x), run = 0; done < total; done += run) {
        int64_t place = done, column = done % inner, index = done / inner % size;
        run = TD_MIN(CHUNK, outer == 1 ? total - done : inner - column);
        if (outer > 1)
            place = (((index * outer) + (done / inner / size)) * inner) + column;
        td_sort_keys(keys + place, (char *)x->data + ((size_t)done * element), x->dtype,
                     (size_t)run);
        td_build_check(builder, td_ranking_spend(&poller, run + 16));
    }
    return keys;
}

/* Sorts the rows into `order->entries`. Returns, for each row, the first row that equals it. */
static int64_t *first_equals(td_builder *builder, td_ranking *order) {
    int64_t width = order->width;
    int64_t *firsts = alloc_words(builder, order->count, 1);
    order->entries = alloc_words(builder, order->count, sizeof(td_ranked) / sizeof(int64_t));
    for (int64_t row = 0; row < order->count; row++) {
        order->entries[row] = (td_ranked){width > 0 ? order->rows[row * width] : 0, row};
        td_build_check(builder, td_ranking_spend(order, 4));
    }
    td_build_check(builder, td_ranking_heap(order));
    td_build_check(builder, td_ranking_sort(order));
    for (int64_t i = 0, first = 0; i < order->count; i++) {
        int64_t row = order->entries[i].index;
        if (i == 0 || memcmp(order->rows + (row * width), order->rows + (first * width),
                             (size_t)width * sizeof *order->rows) != 0)
            first = row;
        firsts[row] = first;
        td_build_check(builder, td_ranking_spend(order, width + 4));
    }
    return firsts;
}

static void expand_unique(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    const td_tensor *elements = x->constant;
    if (!td_attr_get(node->attrs, "axis"))
        x = td_reshape(builder, x, TD_SHAPE(td_shape_count(&x->shape)));
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), x->shape.rank);
    int64_t outer = td_shape_product(&x->shape, 0, axis), size = x->shape.sizes[axis];
    int64_t inner = td_shape_product(&x->shape, axis + 1, x->shape.rank);
    td_ranking order = {.count = size,
                        .rows = key_rows(builder, elements, outer, size, inner),
                        .width = outer * inner,
                        .job = builder->job};
    const int64_t *firsts = first_equals(builder, &order);

    int64_t *indices = alloc_words(builder, size, 3);
    int64_t *inverse = indices + size, *counts = inverse + size, distinct = 0;
    bool sorted = td_attr_int(node->attrs, "sorted");
    for (int64_t i = 0; i < size; i++) { /* in either order, a row's first equal comes before it */
        int64_t row = sorted ? order.entries[i].index : i;
        if (firsts[row] == row) {
            indices[distinct] = row;
            counts[distinct] = 0;
            inverse[row] = distinct++;
        } else {
            inverse[row] = inverse[firsts[row]];
        }
        counts[inverse[row]]++;
        td_build_check(builder, td_ranking_spend(&order, 4));
    }
    outputs[1] = td_int_list(builder, indices, (size_t)distinct);
    outputs[2] = td_int_list(builder, inverse, (size_t)size);
    outputs[3] = td_int_list(builder, counts, (size_t)distinct);
    outputs[0] = TD_OP_WITH(builder, "Gather", TD_ATTRS(TD_INT("axis", axis)), x, outputs[1]);
}

static const td_op ops[] = {
    {"Unique", .inputs = {{"X", 0, TD_SIZING | TD_NO_GRADIENT}},
     .outputs = {{"Y"},
                 {"indices", 0, TD_OPTIONAL},
                 {"inverse_indices", 0, TD_OPTIONAL},
                 {"counts", 0, TD_OPTIONAL}},
     .attrs = {{TD_OPTIONAL_ATTR("axis", TD_ATTR_INT)}, {TD_INT("sorted", 1), .range = TD_FLAG}},
     .expand = expand_unique},
};
TD_REGISTER_OPS(ops);
