/* What the back ends share of the ops that end a training step.
 *
 * OptimizerUpdate takes each parameter followed by its state, then every gradient, and then the
 * factors; its outputs are the new parameters and state. OptimizerUpdateRows takes one parameter
 * and its state, the ids and rows of its gradient, and the factors. It applies the rows one by
 * one, up to the first id that is negative.
 *
 * CheckUpdate and CheckUpdateRows take the same inputs and write nothing. They fail, before the
 * commit, if that update would make a finite value infinite or NaN. CheckFinite does the same for
 * any other update: it takes some variables' new values, and then their old ones.
 *
 * The factors are scalar tensors, so that a captured plan can be replayed: the learning rate, what
 * the gradients are multiplied by, their norm before that, and the number of the step from 1, or 0
 * to change nothing. */
#pragma once

#include "compute/core/call.h"
#include "compute/ops/optimizers/update_rule.h"

// clang-format off
#define TD_OPTIMIZER_ATTRS                                                                         \
    {TD_STRING("kind", "sgd"), .choices = "sgd|adam|adamw"}, {TD_FLOAT("weight_decay", 0)},        \
    {TD_FLOAT("momentum", 0)}, {TD_FLOAT("dampening", 0)}, {TD_INT("nesterov", 0)},                \
    {TD_FLOAT("beta1", 0)}, {TD_FLOAT("beta2", 0)}, {TD_FLOAT("eps", 0)}, {TD_INT("amsgrad", 0)}
// clang-format on

enum { TD_LEARNING_RATE, TD_GRADIENT_SCALE, TD_GRADIENT_NORM, TD_STEP_NUMBER, TD_FACTOR_COUNT };

/* How many tensors an optimizer with these attributes keeps for a parameter, counting the
 * weights. */
int td_update_states(const td_attr *attrs);

/* PyTorch's name for one of Adam's states, from TD_FIRST_MOMENT on. */
const char *td_adam_slot(int state);

/* The settings of an update or of its check, which are the same for all steps. */
td_update_settings td_update_settings_of(const td_call *call);

/* Where things are among the inputs of an update or of its check. */
typedef struct {
    td_update_settings settings;
    size_t parameter_count;
    size_t operands_each;
    td_tensor *const *operands;  /* of the first parameter, and then of each other */
    td_tensor *const *gradients; /* by parameter; the rows of a sparse one */
    const td_tensor *ids;        /* of those rows, or NULL */
    td_tensor *const *factors;
} td_update_inputs;

td_update_inputs td_update_inputs_of(td_call *call, const td_update_settings *settings);

/* The refusals of the checks, in the same words on every back end. `operand` is a place in the
 * parameter's run of operands. */
TD_MUST_USE td_status td_refuse_update(td_error *error, const td_attr *attrs, size_t parameter,
                                       int operand);
TD_MUST_USE td_status td_refuse_new_value(td_error *error, const td_attr *attrs, size_t variable);
