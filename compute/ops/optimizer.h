/* What the back ends share of the ops that end a training step.
 *
 * OptimizerUpdate takes each parameter followed by its state, then every gradient, and then the
 * factors; its outputs are the new parameters and state. OptimizerUpdateRows takes one parameter
 * and its state, the ids and rows of its gradient, and the factors. It applies the rows one by
 * one, up to the first id that is negative.
 *
 * The factors are scalar tensors, so that a captured plan can be replayed: the learning rate, what
 * the gradients are multiplied by, and the number of the step from 1, or 0 to change nothing. */
#pragma once

#include "compute/core/call.h"
#include "compute/ops/update_rule.h"

// clang-format off
#define TD_OPTIMIZER_ATTRS                                                                         \
    {TD_STRING("kind", "sgd"), .choices = "sgd|adam|adamw"}, {TD_FLOAT("weight_decay", 0)},        \
    {TD_FLOAT("momentum", 0)}, {TD_FLOAT("dampening", 0)}, {TD_INT("nesterov", 0)},                \
    {TD_FLOAT("beta1", 0)}, {TD_FLOAT("beta2", 0)}, {TD_FLOAT("eps", 0)}, {TD_INT("amsgrad", 0)}
// clang-format on

enum { TD_LEARNING_RATE, TD_GRADIENT_SCALE, TD_STEP_NUMBER, TD_FACTOR_COUNT };

/* How many operands each parameter has, given the attributes of either op. */
int td_update_states(const td_attr *attrs);

td_update_settings td_update_settings_of(const td_call *call);
