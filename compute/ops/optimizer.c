/* The internal ops that check and apply gradients. */
#include "compute/ops/optimizer.h"

#include <string.h>

int td_update_states(const td_attr *attrs) {
    if (td_attr_is(attrs, "kind", "sgd"))
        return 1 + (td_attr_float(attrs, "momentum") != 0);
    return 3 + (td_attr_int(attrs, "amsgrad") != 0);
}

td_update_settings td_update_settings_of(const td_call *call) {
    const td_attr *attrs = call->attrs;
    return (td_update_settings){.states = td_update_states(attrs),
                                .nesterov = td_attr_int(attrs, "nesterov"),
                                .decoupled = td_attr_is(attrs, "kind", "adamw"),
                                .sparse = strcmp(call->op->name, "OptimizerUpdateRows") == 0,
                                .weight_decay = td_attr_float(attrs, "weight_decay"),
                                .momentum = td_attr_float(attrs, "momentum"),
                                .dampening = td_attr_float(attrs, "dampening"),
                                .beta1 = td_attr_float(attrs, "beta1"),
                                .beta2 = td_attr_float(attrs, "beta2"),
                                .epsilon = td_attr_float(attrs, "eps")};
}

static td_status shape_like_inputs(td_call *call) {
    for (size_t i = 0; i < call->output_count; i++)
        td_set_output(call, i, td_input(call, i)->dtype, &td_input(call, i)->shape);
    return TD_OK;
}

static td_status norm_shape(td_call *call) {
    td_set_output(call, 0, TD_FLOAT64, &(td_shape){0});
    return TD_OK;
}

// clang-format off
#define FACTOR_SLOTS                                                                               \
    {"learning_rate", TD_ONLY(TD_FLOAT64)}, {"scale", TD_ONLY(TD_FLOAT64)},                        \
    {"step", TD_ONLY(TD_INT64)}
// clang-format on

static const td_op ops[] = {
    /* The norm of all the gradients together. It fails if the loss or a gradient is not finite, and
     * `names` says whose each gradient is. */
    {.name = "GradientNorm",
     .inputs = {{"loss", TD_ONLY(TD_FLOAT64)},
                {"gradients", TD_FLOATS, TD_VARIADIC | TD_OPTIONAL | TD_ANY_SIZE}},
     .outputs = {{"norm"}},
     .attrs = {{TD_OPTIONAL_ATTR("names", TD_ATTR_STRINGS)}},
     .flags = TD_OP_INTERNAL | TD_OP_EFFECT,
     .shape = norm_shape},

    /* Sorts rows by id and adds up those that share one. The places that this frees come last, with
     * the id -1 and zeros. */
    {.name = "MergeRows",
     .inputs = {{"ids", TD_ONLY(TD_INT64)}, {"rows", TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_FLOAT64)}},
     .outputs = {{"merged_ids"}, {"merged_rows"}},
     .dtype_slot = 1,
     .flags = TD_OP_INTERNAL,
     .shape = shape_like_inputs},

    {.name = "OptimizerUpdate",
     .inputs = {{"tensors", TD_FLOATS, TD_VARIADIC}, FACTOR_SLOTS},
     .outputs = {{"updated", 0, TD_VARIADIC}},
     .attrs = {TD_OPTIMIZER_ATTRS},
     .dtype_slot = 1,
     .flags = TD_OP_INTERNAL | TD_OP_IN_PLACE,
     .shape = shape_like_inputs},

    {.name = "OptimizerUpdateRows",
     .inputs = {{"tensors", TD_FLOATS, TD_VARIADIC},
                {"ids", TD_ONLY(TD_INT64), TD_ANY_SIZE},
                {"rows", TD_FLOATS, TD_ANY_SIZE},
                FACTOR_SLOTS},
     .outputs = {{"updated", 0, TD_VARIADIC}},
     .attrs = {TD_OPTIMIZER_ATTRS},
     .dtype_slot = 3,
     .flags = TD_OP_INTERNAL | TD_OP_IN_PLACE,
     .shape = shape_like_inputs},
};
TD_REGISTER_OPS(ops);
