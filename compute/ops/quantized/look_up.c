/* LookUp(x, table) replaces each byte of x with the byte of a table of 256 that its bits number.
 * Only fusion emits it (compute/passes/byte_tables.c). */
#include "compute/core/call.h"
#include "compute/ops/quantized/integer_product.h"

static td_status look_up_shape(td_call *call) {
    td_set_output(call, 0, td_input(call, 1)->dtype, &td_input(call, 0)->shape);
    return TD_OK;
}

static const td_op ops[] = {
    {"LookUp", .inputs = {{"x", TD_BYTES}, {"table", TD_BYTES}}, .outputs = {{"y"}},
     .flags = TD_OP_INTERNAL, .shape = look_up_shape},
};
TD_REGISTER_OPS(ops);
