#include "compute/ops/math/product.h"

#include "compute/core/call.h"
#include "compute/ops/common/kernel_query.h"

static const td_loop_names names = {TD_PRODUCT_LOOPS, {"a_strides", "b_strides", "y_strides"}};

/* The loop that each operand does not move along. */
static const int unused_loop[] = {[TD_A] = TD_COLUMNS, [TD_B] = TD_ROWS, [TD_Y] = TD_DEPTH};

td_loops td_product_loops(const td_attr *attrs) {
    return td_loops_read(attrs, &names);
}

td_product td_product_of(const td_node *node) {
    td_product product = {.loops = td_product_loops(node->attrs),
                          .shape = node->outputs[0]->shape,
                          .activation = td_activation_read(node->attrs)};
    for (size_t i = 0; i < TD_PRODUCT_INPUTS; i++)
        product.inputs[i] = node->inputs[i];
    if (td_attr_get(node->attrs, "order")) {
        product.order = td_attr_string(node->attrs, "order");
        product.cost = td_attr_int(node->attrs, "cost");
    }
    return product;
}

static void write_attrs(td_loop_attrs *list, const td_product *product) {
    td_loops_write(list, &product->loops, &names, &product->shape);
    if (product->order) {
        list->attrs[list->count++] = (td_attr)TD_STRING("order", product->order);
        list->attrs[list->count++] = (td_attr)TD_INT("cost", product->cost);
    }
    list->count += td_activation_write(list->attrs + list->count, product->activation);
}

td_value *td_emit_product(td_builder *builder, const td_product *product) {
    td_loop_attrs list = {0};
    write_attrs(&list, product);
    return td_emit(builder, "Product", list.attrs, product->inputs, TD_PRODUCT_INPUTS);
}

bool td_product_is_supported(td_builder *builder, const td_product *product) {
    td_loop_attrs list = {0};
    write_attrs(&list, product);
    return td_would_support(builder, "Product", list.attrs, product->inputs, TD_PRODUCT_INPUTS, 1);
}

bool td_product_lacks_epilogue(td_call *call) {
    return !td_input(call, TD_PRODUCT_SCALE) && !td_input(call, TD_PRODUCT_SHIFT) &&
           !td_input(call, TD_PRODUCT_RESIDUAL) && !td_attr_get(call->attrs, "activation");
}

bool td_product_is_regular(const td_loops *loops) {
    for (int operand = TD_A; operand <= TD_Y; operand++) {
        bool adjacent = false;
        for (int loop = 0; loop < TD_PRODUCT_LOOPS; loop++) {
            if (loop == unused_loop[operand])
                continue;
            if (loops->sizes[loop] > 1 && loops->operands[operand].strides[loop] == 0)
                return false;
            adjacent |= td_loops_are_adjacent(loops, operand, loop);
        }
        if (!adjacent)
            return false;
    }
    return true;
}

/* Merges the batch loop `outer` into the fixed loop `inner`, if in each operand one step of `outer`
 * is a whole run of `inner`. An `inner` of size 1 takes over the strides of `outer`, which must
 * then move the same operands that `inner` is meant to move. */
static bool merge_loop(td_loops *loops, int outer, int inner) {
    int64_t size = loops->sizes[inner];
    for (int operand = TD_A; operand <= TD_Y; operand++) {
        const int64_t *strides = loops->operands[operand].strides;
        bool should_move = inner != unused_loop[operand];
        if (size > 1 && strides[outer] != strides[inner] * size)
            return false;
        if (size <= 1 && (strides[outer] != 0) != should_move)
            return false;
    }
    td_loops merged = *loops;
    for (int operand = TD_A; operand <= TD_Y && size == 1; operand++)
        merged.operands[operand].strides[inner] = merged.operands[operand].strides[outer];
    merged.sizes[inner] *= merged.sizes[outer];
    td_loops_remove(&merged, outer);
    if (!td_product_is_regular(&merged))
        return false;
    *loops = merged;
    return true;
}

td_loops td_product_merged(td_loops loops) {
    for (int outer = loops.count - 1; outer >= loops.fixed; outer--)
        if (merge_loop(&loops, outer, TD_ROWS) || merge_loop(&loops, outer, TD_DEPTH) ||
            merge_loop(&loops, outer, TD_COLUMNS))
            outer = loops.count; /* Start again, since a loop that did not merge may do so. */
    return loops;
}

td_format td_product_packing(const td_loops *merged, const td_shape *b) {
    const int64_t depth = merged->sizes[TD_DEPTH], columns = merged->sizes[TD_COLUMNS];
    const int64_t *strides = merged->operands[TD_B].strides;
    if (b->rank != 2 || td_loops_are_empty(merged) ||
        !td_loops_are_adjacent(merged, TD_Y, TD_COLUMNS))
        return TD_PLAIN;
    /* The last panel's padding may add a quarter to a weight, or more to a small one. */
    int64_t padding = (TD_PANEL_WIDTH - (columns % TD_PANEL_WIDTH)) % TD_PANEL_WIDTH;
    if (depth < 2 || columns < 4 || (padding * 4 > columns && padding * depth > 16384))
        return TD_PLAIN;
    if (b->sizes[0] == depth && b->sizes[1] == columns && strides[TD_COLUMNS] == 1)
        return TD_PANELS_LAST;
    if (b->sizes[0] == columns && b->sizes[1] == depth && strides[TD_DEPTH] == 1)
        return TD_PANELS_FIRST;
    return TD_PLAIN;
}

td_matrix td_matrix_of(td_value *value, int64_t rows, int64_t columns, bool transposed) {
    return (td_matrix){.value = value,
                       .rows = rows,
                       .columns = columns,
                       .row_stride = transposed ? 1 : columns,
                       .column_stride = transposed ? rows : 1};
}

td_product td_product_of_matrices(td_matrix a, td_matrix b) {
    return (td_product){
        .inputs = {a.value, b.value},
        .shape = TD_SHAPE(a.rows, b.columns),
        .loops = {.fixed = TD_PRODUCT_LOOPS,
                  .count = TD_PRODUCT_LOOPS,
                  .sizes = {a.rows, b.columns, a.columns},
                  .operands = {[TD_A] = {a.offset, {a.row_stride, 0, a.column_stride}},
                               [TD_B] = {b.offset, {0, b.column_stride, b.row_stride}},
                               [TD_Y] = {0, {b.columns, 1, 0}}}}};
}

static td_status product_shape(td_call *call) {
    td_shape shape = td_loops_read_shape(call->attrs);
    td_set_output(call, 0, td_input(call, TD_A)->dtype, &shape);
    return TD_OK;
}

static void swap_sizes(int64_t *items, int first, int second) {
    int64_t held = items[first];
    items[first] = items[second];
    items[second] = held;
}

/* dA = dY B' and dB = A' dY are the same loops with other roles: the operand trades places with Y,
 * and the loop that it does not move along becomes the depth. */
static td_value *gradient_of(td_builder *builder, td_product product, int operand,
                             td_value *gradient) {
    td_loops *loops = &product.loops;
    td_access access = loops->operands[operand];
    loops->operands[operand] = loops->operands[TD_Y];
    loops->operands[TD_Y] = access;
    swap_sizes(loops->sizes, unused_loop[operand], TD_DEPTH);
    for (int i = TD_A; i <= TD_Y; i++)
        swap_sizes(loops->operands[i].strides, unused_loop[operand], TD_DEPTH);
    product.shape = product.inputs[operand]->shape;
    product.inputs[operand] = gradient;
    product.order = NULL;
    return td_emit_product(builder, &product);
}

static void product_gradient(td_builder *builder, const td_node *node,
                             td_value *const *output_gradients, td_value **input_gradients) {
    for (int operand = TD_A; operand <= TD_B; operand++)
        input_gradients[operand] =
            gradient_of(builder, td_product_of(node), operand, output_gradients[0]);
}

bool td_try_projections(td_builder *builder, const td_loops *loops, const td_node *const *products,
                        size_t count, td_value **outputs) {
    td_value *inputs[1 + (2 * TD_MAX_PROJECTIONS)] = {products[0]->inputs[TD_A]};
    for (size_t i = 0; i < count; i++) {
        inputs[1 + i] = products[i]->inputs[TD_B];
        inputs[1 + count + i] = products[i]->inputs[TD_PRODUCT_SHIFT];
    }
    const td_shape shape = TD_SHAPE(loops->sizes[TD_ROWS], loops->sizes[TD_COLUMNS]);
    td_loop_attrs list = {0};
    td_loops_write(&list, loops, &names, &shape);
    bool has_shifts = inputs[1 + count] != NULL;
    size_t input_count = 1 + (has_shifts ? 2 * count : count);
    if (!td_would_support(builder, "Projections", list.attrs, inputs, input_count, count))
        return false;
    td_emit_many(builder, "Projections", list.attrs, inputs, input_count, outputs, count);
    return true;
}

static td_status projections_shape(td_call *call) {
    td_loops loops = td_product_loops(call->attrs);
    td_shape shape = td_loops_read_shape(call->attrs);
    for (size_t i = 0; i < call->output_count; i++) {
        const td_tensor *weight = td_input(call, 1 + i);
        shape.sizes[shape.rank - 1] = td_tensor_count(weight) / loops.sizes[TD_DEPTH];
        td_set_output(call, i, weight->dtype, &shape);
    }
    return TD_OK;
}

#define PRODUCT_ATTRS                                                                              \
    TD_LOOP_ATTRS, TD_STRIDES_ATTR("a_strides"), TD_STRIDES_ATTR("b_strides"),                     \
        TD_STRIDES_ATTR("y_strides")

static const td_op ops[] = {
    {.name = "Product",
     .inputs = {{"A"},
                {"B", 0, TD_SAME_DTYPE},
                {"scale", 0, TD_OPTIONAL | TD_SAME_DTYPE},
                {"shift", 0, TD_OPTIONAL | TD_SAME_DTYPE},
                {"residual", 0, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"Y"}},
     .attrs = {PRODUCT_ATTRS,
               TD_ACTIVATION_ATTRS,
               {TD_OPTIONAL_ATTR("order", TD_ATTR_STRING)},
               {TD_OPTIONAL_ATTR("cost", TD_ATTR_INT)}},
     .flags = TD_OP_INTERNAL,
     .shape = product_shape,
     .gradient = product_gradient},
    {.name = "Projections",
     .inputs = {{"A"}, {"parameters", 0, TD_VARIADIC | TD_SAME_DTYPE}},
     .outputs = {{"Y", 0, TD_VARIADIC}},
     .attrs = {PRODUCT_ATTRS},
     .flags = TD_OP_INTERNAL,
     .shape = projections_shape},
};
TD_REGISTER_OPS(ops);
