#include "compute/ops/quantized/narrow.h"

#include "compute/core/call.h"

static td_status product_shape(td_call *call) {
    const int column_axis = (int)td_attr_int(call->attrs, "column_axis");
    const td_encoding encoding = td_encoding_of(call->attrs);
    for (size_t i = 0; i < call->output_count; i++) {
        const td_shape weight = td_widened_shape(
            &encoding, &td_input(call, td_narrow_input(i, TD_WEIGHT_CODES))->shape);
        td_set_output(
            call, i, TD_FLOAT32,
            &TD_SHAPE(td_attr_ints(call->attrs, "a_sizes").items[0], weight.sizes[column_axis]));
    }
    return TD_OK;
}

static td_status convolved_shape(td_call *call) {
    td_window window = td_window_of(call->attrs);
    td_shape y = td_window_output_shape(&window, td_input(call, TD_CONV_X)->shape.sizes[0],
                                        td_input(call, TD_CONV_FILTER)->shape.sizes[0]);
    td_set_output(call, 0, TD_FLOAT32, &y);
    return TD_OK;
}

static td_status gathered_shape(td_call *call) {
    td_encoding encoding = td_encoding_of(call->attrs);
    td_shape table = td_widened_shape(&encoding, &td_input(call, TD_WEIGHT_CODES)->shape);
    if (td_attr_int(call->attrs, "transposed"))
        table = TD_SHAPE(table.sizes[1], table.sizes[0]);
    td_shape shape = td_input(call, TD_GATHERED_ROWS)->shape;
    for (int axis = 1; axis < table.rank; axis++)
        TD_TRY(td_shape_append(&shape, table.sizes[axis], call->error));
    td_set_output(call, 0, TD_FLOAT32, &shape);
    return TD_OK;
}

// clang-format off
#define EPILOGUE_INPUT(name) {name, TD_ONLY(TD_FLOAT32), TD_OPTIONAL}
#define PARAMETER(name) {name, TD_STORED_DTYPES, TD_OPTIONAL}
// clang-format on

static const td_op ops[] = {
    /* A is a matrix of `a_sizes`, and `column_axis` is the axis of a weight that B's columns are
       on. If it is `transposed`, the weight is packed as for columns on the other axis. */
    {"NarrowProduct",
     .inputs = {{"A", TD_FLOATS},
                EPILOGUE_INPUT("scale"),
                EPILOGUE_INPUT("residual"),
                {"weights", TD_STORED_DTYPES, TD_VARIADIC | TD_OPTIONAL}},
     .outputs = {{"Y", 0, TD_VARIADIC}},
     .attrs = {{TD_REQUIRED_ATTR("a_sizes", TD_ATTR_INTS)},
               {TD_REQUIRED_ATTR("a_strides", TD_ATTR_INTS)},
               {TD_INT("a_offset", 0)},
               {TD_INT("column_axis", 0)},
               {TD_INT("transposed", 0)},
               TD_ENCODING_ATTRS,
               TD_ACTIVATION_ATTRS},
     .flags = TD_OP_INTERNAL, .shape = product_shape},
    {"NarrowConvolve",
     .inputs = {{"X", TD_ONLY(TD_FLOAT32)},
                {"W", TD_STORED_DTYPES},
                EPILOGUE_INPUT("B"),
                EPILOGUE_INPUT("scale"),
                EPILOGUE_INPUT("residual"),
                PARAMETER("W_scale"),
                PARAMETER("W_zero_point")},
     .outputs = {{"Y"}}, .attrs = {TD_WINDOW_ATTRS, {TD_INT("group", 1)}, TD_ACTIVATION_ATTRS},
     .flags = TD_OP_INTERNAL, .shape = convolved_shape},
    {"GatherWeights",
     .inputs = {{"x", TD_STORED_DTYPES},
                PARAMETER("scale"),
                PARAMETER("zero_point"),
                {"indices", TD_INDICES, TD_KEEPS_ROWS}},
     .outputs = {{"y"}}, .attrs = {TD_ENCODING_ATTRS, {TD_INT("transposed", 0)}},
     .flags = TD_OP_INTERNAL, .shape = gathered_shape},
};
TD_REGISTER_OPS(ops);
