#include "compute/autograd/sparse_gradient.h"

#include "compute/autograd/running_sum.h"
#include "compute/graph/builder/driver.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/shape/strided.h"

/* Takes the axes of `whole` before `first_kept` together as its rows. `dy` has one for each id. */
static td_value *rows_of(td_builder *builder, td_shape whole, int first_kept, td_value *ids,
                         td_value *dy) {
    td_shape shape = TD_SHAPE(td_shape_count(&ids->shape));
    ids = td_reshape(builder, ids, shape);
    for (int axis = first_kept; axis < whole.rank; axis++)
        shape.sizes[shape.rank++] = whole.sizes[axis];
    return td_from_rows(builder, ids, td_reshape(builder, dy, shape),
                        td_shape_product(&whole, 0, first_kept));
}

static td_value *gradient_of_gather(td_builder *builder, const td_node *node, td_value *dy) {
    td_shape whole = node->inputs[0]->shape;
    int axis = td_build_axis(builder, td_attr_int(node->attrs, "axis"), whole.rank);
    if (axis == 0) { /* The op's own rule gives rows. */
        td_value *gradients[2] = {0};
        node->op->gradient(builder, node, &dy, gradients);
        return gradients[0];
    }
    if (td_attr_get(node->attrs, "padding_idx") || td_attr_int(node->attrs, "scale_grad_by_freq"))
        return NULL;
    int64_t outer = td_shape_product(&whole, 0, axis), size = whole.sizes[axis];
    td_shape column = TD_SHAPE(td_shape_count(&node->inputs[1]->shape), 1);
    td_value *indices = TD_OP_WITH(builder, "TupleIds", TD_ATTRS(TD_INTS("shape", &size, 1)),
                                   td_reshape(builder, node->inputs[1], column));
    td_value *starts =
        td_times(builder, td_along(builder, td_arange(builder, outer), 0, 2), (double)size);
    return rows_of(builder, whole, axis + 1, TD_OP(builder, "Add", starts, indices), dy);
}

static bool keeps_axis(const td_slicing *slicing, const td_shape *part, int axis) {
    return part->sizes[axis] == slicing->whole.sizes[axis] && slicing->steps[axis] == 1;
}

static td_value *gradient_of_slice(td_builder *builder, const td_node *node, td_value *dy) {
    const td_shape *part = &node->outputs[0]->shape;
    td_slicing slicing;
    if (!td_slicing_of(node, &slicing))
        return NULL;
    int first_kept = part->rank;
    while (first_kept > 1 && keeps_axis(&slicing, part, first_kept - 1))
        first_kept--;
    int64_t count = td_shape_product(part, 0, first_kept);
    int64_t *ids = td_build_alloc(builder, (size_t)count, sizeof *ids);
    for (int64_t i = 0; i < count; i++) {
        int64_t rest = i, stride = 1;
        for (int axis = first_kept; axis-- > 0;) {
            ids[i] +=
                stride * (slicing.starts[axis] + (rest % part->sizes[axis] * slicing.steps[axis]));
            rest /= part->sizes[axis];
            stride *= slicing.whole.sizes[axis];
        }
    }
    return rows_of(builder, slicing.whole, first_kept, td_int_list(builder, ids, (size_t)count),
                   dy);
}

td_value *td_gradient_of_part(td_builder *builder, const td_node *node, td_value *dy) {
    if (td_node_is(node, "Gather"))
        return gradient_of_gather(builder, node, dy);
    return td_node_is(node, "StridedRead") ? gradient_of_slice(builder, node, dy) : NULL;
}

td_value *td_add_sparsely(td_builder *builder, td_value *earlier, td_value *term) {
    const td_node *from_rows = td_static_producer(term, "FromRows");
    if (from_rows)
        term = td_as_row_sparse(builder, from_rows);
    return earlier ? TD_OP(builder, "SumGradients", earlier, term) : term;
}

static td_status run_sum(td_call *call) {
    td_sum *sum = NULL;
    td_status status = td_sum_add(call->job, &sum, call->inputs[0]);
    if (status == TD_OK)
        status = td_sum_add(call->job, &sum, call->inputs[1]);
    if (status == TD_OK)
        status = td_sum_read(call->job, &sum, td_summing_dtype(call->inputs[0]->dtype),
                             &call->outputs[0]);
    td_sum_release(sum);
    return status;
}

/* Sequences are never sized. */
static void expand_add(td_builder *builder, const td_node *node, td_value **outputs) {
    const char *op = node->inputs[0]->sized ? "Add" : "SumGradients";
    outputs[0] = TD_OP(builder, op, node->inputs[0], node->inputs[1]);
}

#define ANY_KIND (TD_ANY_KIND | TD_ONLY(TD_ROW_SPARSE))

static const td_op ops[] = {
    /* Adds gradients that stay sparse, or those of a sequence, on the host. */
    {"SumGradients", .inputs = {{"A", .kinds = ANY_KIND}, {"B", .kinds = ANY_KIND}},
     .outputs = {{"sum"}}, .flags = TD_OP_INTERNAL, .run = run_sum},

    /* Add, for the gradients of a value that may turn out to be a sequence. */
    {"AddGradients", .inputs = {{"A", .kinds = ANY_KIND}, {"B", .kinds = ANY_KIND}},
     .outputs = {{"sum"}}, .flags = TD_OP_INTERNAL, .expand = expand_add},
};
TD_REGISTER_OPS(ops);
