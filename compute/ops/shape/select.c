/* Ops that pick elements by their values. Each finds indices, and leaves the rest to Gather.
 *
 * TopIndices(X; k, largest) ranks each row of a matrix. Equal elements keep their order. */
#include "compute/core/call.h"
#include "compute/ops/common/operands.h"

#include <inttypes.h>

#define CHUNK 1024

static void expand_top_k(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    td_shape shape = x->shape;
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), shape.rank);
    td_ints k = td_sizing_ints(builder, node, 1);
    int64_t outer = td_shape_product(&shape, 0, axis), size = shape.sizes[axis];
    int64_t inner = td_shape_product(&shape, axis + 1, shape.rank);
    if (k.count != 1 || k.items[0] < 0)
        TD_BUILD_REFUSE(builder, "K must be one number, and not negative");
    if (k.items[0] > size)
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(k.items[0], size),
                              "K is %" PRId64 ", but the size is %" PRId64, k.items[0], size);
    shape.sizes[axis] = k.items[0];

    const int64_t swap[] = {0, 2, 1};
    td_value *rows = x;
    if (inner != 1)
        rows = td_transpose(builder, td_reshape(builder, x, TD_SHAPE(outer, size, inner)), swap);
    td_value *top = TD_OP_WITH(
        builder, "TopIndices",
        TD_ATTRS(TD_INT("k", k.items[0]), TD_INT("largest", td_attr_int(node->attrs, "largest"))),
        td_reshape(builder, rows, TD_SHAPE(outer * inner, size)));
    if (inner != 1)
        top = td_transpose(builder, td_reshape(builder, top, TD_SHAPE(outer, inner, k.items[0])),
                           swap);
    outputs[1] = td_reshape(builder, top, shape);
    outputs[0] =
        TD_OP_WITH(builder, "GatherElements", TD_ATTRS(TD_INT("axis", axis)), x, outputs[1]);
}

static td_status top_indices_shape(td_call *call) {
    td_set_output(call, 0, TD_INT64,
                  &TD_SHAPE(td_input(call, 0)->shape.sizes[0], td_attr_int(call->attrs, "k")));
    return TD_OK;
}

static td_status non_zero_shape(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    int64_t count = td_tensor_count(x), found = 0;
    for (int64_t first = 0; first < count; first += CHUNK) {
        uint8_t truths[CHUNK];
        size_t length = (size_t)TD_MIN(CHUNK, count - first);
        td_convert(truths, TD_BOOL, (char *)x->data + ((size_t)first * td_dtype_size(x->dtype)),
                   x->dtype, length);
        for (size_t i = 0; i < length; i++)
            found += truths[i];
        if (first / CHUNK % 256 == 255)
            TD_TRY(td_job_poll(call->job));
    }
    td_set_output(call, 0, TD_INT64, &TD_SHAPE(x->shape.rank, found));
    return TD_OK;
}

static void expand_compress(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0];
    const td_tensor *condition = node->inputs[1]->constant;
    if (!td_attr_get(node->attrs, "axis"))
        x = td_reshape(builder, x, TD_SHAPE(td_shape_count(&x->shape)));
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), x->shape.rank);

    /* The condition is read as a flat list, which may be shorter or longer than the axis. */
    int64_t length = TD_MIN(td_tensor_count(condition), x->shape.sizes[axis]);
    td_value *flags = td_constant_data(builder, TD_BOOL, TD_SHAPE(length), condition->data);
    td_value *chosen = TD_OP(builder, "NonZero", flags);
    outputs[0] = TD_OP_WITH(builder, "Gather", node->attrs, x,
                            td_reshape(builder, chosen, TD_SHAPE(chosen->shape.sizes[1])));
}

static const td_op ops[] = {
    /* The result is in order whether or not `sorted` asks for that. */
    {"TopK", .inputs = {{"X", TD_NUMBERS}, {"K", TD_INDICES, TD_SIZING}},
     .outputs = {{"Values"}, {"Indices"}},
     .attrs = {{TD_INT("axis", -1)},
               {TD_INT("largest", 1), .range = TD_FLAG},
               {TD_INT("sorted", 1), .range = TD_FLAG}},
     .expand = expand_top_k},
    {"TopIndices", .inputs = {{"X", TD_NUMBERS, TD_NO_GRADIENT}}, .outputs = {{"indices"}},
     .attrs = {{TD_REQUIRED_ATTR("k", TD_ATTR_INT)}, {TD_INT("largest", 1)}},
     .flags = TD_OP_INTERNAL, .shape = top_indices_shape},
    {"NonZero", .inputs = {{"X", 0, TD_SIZING | TD_NO_GRADIENT}}, .outputs = {{"Y"}},
     .shape = non_zero_shape},
    {"Compress", .inputs = {{"input"}, {"condition", TD_ONLY(TD_BOOL), TD_SIZING}},
     .outputs = {{"output"}}, .attrs = {{TD_OPTIONAL_ATTR("axis", TD_ATTR_INT)}},
     .expand = expand_compress},
};
TD_REGISTER_OPS(ops);
