#include "compute/ops/nn/cache.h"

#include "compute/ops/common/expansion.h"
#include "compute/ops/shape/strided.h"

enum { PAST, NEW, STARTS };
enum { BATCH, HEADS, TOKENS, WIDTH };

static td_status append_shape(td_call *call) {
    const td_tensor *past = td_input(call, PAST);
    td_shape shape = past->shape;
    shape.sizes[TOKENS] = td_attr_int(call->attrs, "length");
    td_set_output(call, 0, past->dtype, &shape);
    return TD_OK;
}

/* The starts and 0, 1, ..., count - 1, in shapes that broadcast to [batch, heads, count, 1]. */
static td_value *starts_of(td_builder *builder, const td_node *node) {
    return td_along(builder, node->inputs[STARTS], BATCH, 4);
}

static td_value *counting_to(td_builder *builder, int64_t count) {
    return td_along(builder, td_arange(builder, count), TOKENS, 4);
}

td_value *td_gather_tokens(td_builder *builder, td_value *cache, td_value *places) {
    td_shape shape = TD_SHAPE(cache->shape.sizes[BATCH], cache->shape.sizes[HEADS], 1, 1);
    return TD_OP_WITH(builder, "GatherND", TD_ATTRS(TD_INT("batch_dims", 2)), cache,
                      td_broadcast_to(builder, places, shape));
}

/* Where the new tokens lie in their operand, seen as [batch, heads, tokens, width]. */
static td_strided new_tokens(const td_node *node) {
    const int64_t *past = node->inputs[PAST]->shape.sizes, *new = node->inputs[NEW]->shape.sizes;
    return (td_strided){
        TD_SHAPE(past[BATCH], past[HEADS], new[1], past[WIDTH]),
        {td_attr_int(node->attrs, "first_column"), {new[1] * new[2], past[WIDTH], new[2], 1}}};
}

static void expand_append(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *past = node->inputs[PAST];
    if (td_target_has_kernel(&builder->target, "AppendToCache", past->dtype))
        return;
    const td_strided read = new_tokens(node);
    td_value *new = td_strided_read(builder, node->inputs[NEW], read.shape, read.from);
    td_shape one_token = past->shape;
    one_token.sizes[TOKENS] = 1;
    td_value *zeros = td_filled(builder, past->dtype, one_token, 0);
    td_value *sources = td_concat(builder, TOKENS, TD_VALUES(past, new, zeros));

    td_value *place = counting_to(builder, td_attr_int(node->attrs, "length"));
    td_value *starts = starts_of(builder, node);
    td_value *beyond = td_with_number(builder, "Min", TD_OP(builder, "Sub", place, starts),
                                      (double)new->shape.sizes[TOKENS]);
    td_value *indices = TD_OP(builder, "Where", TD_OP(builder, "Less", place, starts), place,
                              td_plus(builder, beyond, (double)past->shape.sizes[TOKENS]));
    outputs[0] = td_gather_tokens(builder, sources, indices);
}

static void append_gradient(td_builder *builder, const td_node *node,
                            td_value *const *output_gradients, td_value **input_gradients) {
    td_value *dy = output_gradients[0], *starts = starts_of(builder, node);
    const int64_t old = node->inputs[PAST]->shape.sizes[TOKENS];
    const int64_t added = node->inputs[NEW]->shape.sizes[1];
    td_value *is_kept = TD_OP(builder, "Less", counting_to(builder, old), starts);
    input_gradients[PAST] = td_masked(builder, is_kept, td_slice(builder, dy, TOKENS, 0, old));
    td_value *new =
        td_gather_tokens(builder, dy, TD_OP(builder, "Add", counting_to(builder, added), starts));
    input_gradients[NEW] =
        td_strided_write(builder, new, NULL, node->inputs[NEW]->shape, new_tokens(node).from);
}

static const td_op ops[] = {
    {"AppendToCache",
     .inputs = {{"past", TD_FLOATS}, {"new", 0, TD_SAME_DTYPE}, {"starts", TD_ONLY(TD_INT64)}},
     .outputs = {{"present"}},
     .attrs = {{TD_REQUIRED_ATTR("length", TD_ATTR_INT)}, {TD_INT("first_column", 0)}},
     .flags = TD_OP_INTERNAL, .shape = append_shape, .expand = expand_append,
     .gradient = append_gradient},
};
TD_REGISTER_OPS(ops);
