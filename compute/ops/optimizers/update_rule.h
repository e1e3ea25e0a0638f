/* An optimizer's arithmetic for one step, in the C that CUDA also compiles. */
#pragma once

#include "compute/ops/common/formulas.h"

/* Places in a parameter's run of operands. SGD's momentum is its first moment. */
enum { TD_WEIGHTS, TD_FIRST_MOMENT, TD_SECOND_MOMENT, TD_PEAK_MOMENT, TD_MAX_STATES };

/* For a parameter that is a half, TD_WEIGHTS is its float32 master copy, and the half itself is one
 * more operand after the states. */
enum { TD_MAX_OPERANDS = TD_MAX_STATES + 1 };

/* What the attributes fix for all steps. */
typedef struct {
    int states; /* counting the weights: 1 or 2 for SGD, 3 for Adam and 4 for AMSGrad */
    bool nesterov, decoupled, sparse;
    bool has_master; /* the parameters are halves */
    bool is_double;  /* the parameters are float64 */
    double weight_decay, momentum, dampening, beta1, beta2, epsilon;
} td_update_settings;

/* For weights w, a gradient g, and moments m and v:
 *
 *     g = scale * g + decay * w        m = first_keep * m + first_gain * g
 *     SGD:  w -= rate * (m, or g without momentum, or g + first_keep * m for Nesterov)
 *     Adam: v = second_keep * v + (1 - second_keep) * g * g
 *           w = shrink * w - rate * m / (root_gain * sqrt(v or its peak) + epsilon)
 */
typedef struct {
    int states;
    bool nesterov;
    double scale, decay, shrink, rate;
    double first_keep, first_gain, second_keep, root_gain, epsilon;
} td_update_rule;

TD_PORTABLE td_update_rule td_update_rule_for(const td_update_settings *settings,
                                              double learning_rate, double scale, int64_t step) {
    td_update_rule rule = {settings->states, settings->nesterov, scale, settings->weight_decay, 1,
                           learning_rate};
    if (settings->states <= TD_SECOND_MOMENT) {
        rule.first_keep = settings->momentum;
        rule.first_gain = step == 1 ? 1 : 1 - settings->dampening;
        return rule;
    }
    if (settings->decoupled) {
        rule.shrink = 1 - (learning_rate * rule.decay);
        rule.decay = 0;
    }
    rule.first_keep = settings->beta1;
    rule.first_gain = 1 - rule.first_keep;
    rule.second_keep = settings->beta2;
    rule.rate /= 1 - pow(rule.first_keep, (double)step);
    rule.root_gain = 1 / sqrt(1 - pow(rule.second_keep, (double)step));
    /* PyTorch's SparseAdam adds epsilon before it corrects the bias, and its Adam after. */
    rule.epsilon = settings->epsilon * (settings->sparse ? rule.root_gain : 1);
    return rule;
}
