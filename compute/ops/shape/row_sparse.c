/* The ops behind row-sparse values; see td_from_rows. Their ids are known to be in range. */
#include "compute/graph/builder/builder.h"

static td_status from_rows_shape(td_call *call) {
    const td_tensor *rows = td_input(call, 0), *values = td_input(call, 1);
    if (rows->shape.rank != 1 || values->shape.rank < 1 ||
        rows->shape.sizes[0] != values->shape.sizes[0])
        return TD_REFUSE(call, "there must be one id for each row");
    td_shape shape = values->shape;
    shape.sizes[0] = td_attr_int(call->attrs, "height");
    td_set_output(call, 0, values->dtype, &shape);
    return TD_OK;
}

static void from_rows_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                               td_value **dx) {
    dx[1] = TD_OP(builder, "Gather", dy[0], node->inputs[0]);
}

static void add_rows_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                              td_value **dx) {
    dx[0] = dy[0];
    dx[2] = TD_OP(builder, "Gather", dy[0], node->inputs[1]);
}

/* Leaves out the places at the end that MergeRows has freed. */
static td_status run_as_row_sparse(td_call *call) {
    const td_tensor *ids = td_input(call, 0);
    td_tensor *used_ids = NULL, used_rows = *td_input(call, 1);
    int64_t count = td_tensor_count(ids);
    while (count > 0 && td_tensor_int(ids, count - 1) < 0)
        count--;
    used_rows.shape.sizes[0] = count;
    TD_TRY(td_tensor_from_data(call->job, TD_INT64, &TD_SHAPE(count), ids->data, &used_ids));
    td_status status = td_tensor_row_sparse(call->job, used_ids, &used_rows,
                                            td_attr_int(call->attrs, "height"), &call->outputs[0]);
    td_tensor_release(used_ids);
    return status;
}

static const td_op ops[] = {
    {"FromRows",
     {{"rows", TD_ONLY(TD_INT64)}, {"values"}},
     {{"dense"}},
     {{TD_REQUIRED_ATTR("height", TD_ATTR_INT), TD_NOT_NEGATIVE}, {TD_INT("is_sum", 0)}},
     .dtype_slot = 1,
     .flags = TD_OP_INTERNAL,
     .shape = from_rows_shape,
     .gradient = from_rows_gradient},
    {"AddRows",
     {{"dense"}, {"rows", TD_ONLY(TD_INT64)}, {"values", .flags = TD_SAME_DTYPE}},
     {{"sum"}},
     .flags = TD_OP_INTERNAL | TD_OP_IN_PLACE,
     .shape = td_shape_like_input,
     .gradient = add_rows_gradient},
    {"AsRowSparse",
     {{"rows", TD_ONLY(TD_INT64)}, {"values"}},
     {{"sparse"}},
     {{TD_REQUIRED_ATTR("height", TD_ATTR_INT), TD_NOT_NEGATIVE}},
     .flags = TD_OP_INTERNAL,
     .run = run_as_row_sparse},
};
TD_REGISTER_OPS(ops);
