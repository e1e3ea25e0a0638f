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

// clang-format off
#define TD_OPTIMIZER_ATTRS                                                                         \
    {TD_STRING("kind", "sgd"), .choices = "sgd|adam|adamw"}, {TD_FLOAT("weight_decay", 0)},        \
    {TD_FLOAT("momentum", 0)}, {TD_FLOAT("dampening", 0)}, {TD_INT("nesterov", 0)},                \
    {TD_FLOAT("beta1", 0)}, {TD_FLOAT("beta2", 0)}, {TD_FLOAT("eps", 0)}, {TD_INT("amsgrad", 0)}
// clang-format on

enum { TD_LEARNING_RATE, TD_GRADIENT_SCALE, TD_STEP_NUMBER, TD_FACTOR_COUNT };

/* Places in a parameter's run of operands. SGD's momentum is its first moment. */
enum { TD_WEIGHTS, TD_FIRST_MOMENT, TD_SECOND_MOMENT, TD_PEAK_MOMENT, TD_MAX_STATES };

/* One step's arithmetic, for weights w, a gradient g, and moments m and v:
 *
 *     g = scale * g + decay * w        m = first_keep * m + first_gain * g
 *     SGD:  w -= rate * (m, or g without momentum, or g + first_keep * m for Nesterov)
 *     Adam: v = second_keep * v + (1 - second_keep) * g * g
 *           w = shrink * w - rate * m / (root_gain * sqrt(v or its peak) + epsilon) */
typedef struct {
    int states; /* with the weights; it also tells SGD from Adam, and that from AMSGrad */
    bool nesterov;
    double scale, decay, shrink, rate;
    double first_keep, first_gain, second_keep, root_gain, epsilon;
} td_update_rule;

/* How many operands each parameter has, given the attributes of either op. */
int td_update_states(const td_attr *attrs);

td_update_rule td_update_rule_of(const td_call *call, double learning_rate, double scale,
                                 int64_t step);
