/* The internal ops that check and apply gradients. */
#include "compute/ops/optimizers/optimizer.h"

int td_update_states(const td_attr *attrs) {
    if (td_attr_is(attrs, "kind", "sgd"))
        return td_attr_float(attrs, "momentum") != 0 ? 2 : 1;
    return td_attr_int(attrs, "amsgrad") ? 4 : 3;
}

const char *td_adam_slot(int state) {
    static const char *const slots[] = {[TD_FIRST_MOMENT] = "exp_avg",
                                        [TD_SECOND_MOMENT] = "exp_avg_sq",
                                        [TD_PEAK_MOMENT] = "max_exp_avg_sq"};
    return slots[state];
}

/* The `details` of the ops that take a sparse gradient. */
static const bool takes_rows = true;

td_update_settings td_update_settings_of(const td_call *call) {
    const td_attr *attrs = call->attrs;
    return (td_update_settings){.states = td_update_states(attrs),
                                .nesterov = td_attr_int(attrs, "nesterov"),
                                .decoupled = td_attr_is(attrs, "kind", "adamw"),
                                .sparse = call->op->details == &takes_rows,
                                .has_master = td_attr_int(attrs, "has_master"),
                                .is_double = call->inputs[0]->dtype == TD_FLOAT64,
                                .weight_decay = td_attr_float(attrs, "weight_decay"),
                                .momentum = td_attr_float(attrs, "momentum"),
                                .dampening = td_attr_float(attrs, "dampening"),
                                .beta1 = td_attr_float(attrs, "beta1"),
                                .beta2 = td_attr_float(attrs, "beta2"),
                                .epsilon = td_attr_float(attrs, "eps")};
}

td_update_inputs td_update_inputs_of(td_call *call, const td_update_settings *settings) {
    td_update_inputs in = {.settings = *settings, .operands = td_all_inputs(call)};
    size_t tensor_count = call->input_count - TD_FACTOR_COUNT;
    in.operands_each = (size_t)in.settings.states + in.settings.has_master;
    in.parameter_count = in.settings.sparse ? 1 : tensor_count / (in.operands_each + 1);
    in.factors = call->inputs + tensor_count;
    in.gradients = in.factors - in.parameter_count;
    in.ids = in.settings.sparse ? call->inputs[in.operands_each] : NULL;
    return in;
}

td_status td_refuse_update(td_error *error, const td_attr *attrs, size_t parameter, int operand) {
    bool is_state = operand != TD_WEIGHTS && operand < td_update_states(attrs);
    return TD_FAIL(error, TD_INVALID_ARGUMENT,
                   "the update would leave %s'%s' not finite, so the step was not taken",
                   is_state ? "the optimizer's state for " : "",
                   td_attr_strings(attrs, "names").items[parameter]);
}

td_status td_refuse_new_value(td_error *error, const td_attr *attrs, size_t variable) {
    return TD_FAIL(error, TD_INVALID_ARGUMENT,
                   "the update would leave '%s' not finite, so nothing was updated",
                   td_attr_strings(attrs, "names").items[variable]);
}

static td_status shape_of_check(td_call *call) {
    (void)call;
    return TD_OK;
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
    {"norm", TD_ONLY(TD_FLOAT64)}, {"step", TD_ONLY(TD_INT64)}
#define DENSE_INPUTS .inputs = {{"tensors", TD_FLOATS, TD_VARIADIC}, FACTOR_SLOTS}, .dtype_slot = 1
#define SPARSE_INPUTS                                                                              \
    .inputs = {{"tensors", TD_FLOATS, TD_VARIADIC}, {"ids", TD_ONLY(TD_INT64), TD_ANY_SIZE},       \
               {"rows", TD_FLOATS, TD_ANY_SIZE}, FACTOR_SLOTS},                                    \
    .dtype_slot = 3, .details = &takes_rows
#define NAMES {TD_OPTIONAL_ATTR("names", TD_ATTR_STRINGS)}
#define UPDATE_ATTRS .attrs = {TD_OPTIMIZER_ATTRS, {TD_INT("has_master", 0)}, NAMES}
#define UPDATE                                                                                     \
    UPDATE_ATTRS, .outputs = {{"updated", 0, TD_VARIADIC}},                                        \
    .flags = TD_OP_INTERNAL | TD_OP_IN_PLACE, .shape = shape_like_inputs
#define CHECK .flags = TD_OP_INTERNAL | TD_OP_EFFECT, .shape = shape_of_check
// clang-format on

static const td_op ops[] = {
    /* The norm of all the gradients together. It fails if the loss or a gradient is not finite, and
     * `names` says whose each gradient is. */
    {.name = "GradientNorm",
     .inputs = {{"loss", TD_ONLY(TD_FLOAT64)},
                {"gradients", TD_FLOATS, TD_VARIADIC | TD_OPTIONAL | TD_ANY_SIZE}},
     .outputs = {{"norm"}},
     .attrs = {NAMES},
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

    {.name = "OptimizerUpdate", DENSE_INPUTS, UPDATE},
    {.name = "OptimizerUpdateRows", SPARSE_INPUTS, UPDATE},
    {.name = "CheckUpdate", DENSE_INPUTS, UPDATE_ATTRS, CHECK},
    {.name = "CheckUpdateRows", SPARSE_INPUTS, UPDATE_ATTRS, CHECK},
    {.name = "CheckFinite",
     /* Two slots, since the one that picks the kernel cannot mix dtypes. */
     .inputs = {{"first"}, {"others", 0, TD_VARIADIC}},
     .attrs = {NAMES},
     CHECK},
};
TD_REGISTER_OPS(ops);
