/* Proves, without computing it, that an update leaves finite values finite. It is in the C that
 * CUDA also compiles.
 *
 * Updates run in place, after the last point at which a step can be refused, and a trial run of
 * each would cost half as much again. So td_update_stays_finite first bounds the step from the
 * gradients' norm, and the trial run happens only if that bound is too large.
 *
 * The proof needs no bound on the weights. Adding less than half of the gap between the two largest
 * floats to a finite one cannot overflow, since the sum rounds back. */
#pragma once

#include "compute/ops/optimizers/update_rule.h"

#include <float.h>

/* No element is larger in magnitude than these. */
typedef struct {
    double gradient, first_moment, weight;
} td_magnitudes;

TD_PORTABLE double td_largest_state(const td_update_settings *settings) {
    return settings->is_double ? DBL_MAX : FLT_MAX;
}

/* A bound on the first moment. Adam's is an average of gradients whose squares left its second
 * moment finite, and the factor of 2 allows for rounding. A trainer checks that any state that it
 * is given keeps to this bound. */
TD_PORTABLE double td_first_moment_limit(const td_update_settings *settings) {
    if (settings->states <= TD_SECOND_MOMENT)
        return td_largest_state(settings);
    return 2 * sqrt(td_largest_state(settings)) / sqrt(1 - settings->beta2);
}

/* What is known without reading any state. `norm` is that of all the gradients together. */
TD_PORTABLE td_magnitudes td_known_magnitudes(const td_update_settings *settings, double norm,
                                              int64_t repeats) {
    td_magnitudes most = {norm * (double)repeats, td_first_moment_limit(settings),
                          td_largest_state(settings)};
    return most;
}

/* How many of a sparse gradient's `rows` may have one id. Only plain SGD takes them unmerged. */
TD_PORTABLE int64_t td_most_repeats(const td_update_settings *settings, int64_t rows) {
    return settings->states == 1 && !settings->has_master ? rows : 1;
}

/* Bounds on the terms of update_rule.h's formulas: g, the new m, and what the rate multiplies. */
typedef struct {
    double gradient, moment, direction;
} td_update_terms;

TD_PORTABLE td_update_terms td_bound_terms(const td_update_rule *rule, td_magnitudes most) {
    double gradient = fabs(rule->scale) * most.gradient;
    if (rule->decay != 0)
        gradient += rule->decay * most.weight;
    td_update_terms terms = {gradient, 0, gradient};
    if (rule->states > TD_FIRST_MOMENT) {
        terms.moment = (rule->first_keep * most.first_moment) + (fabs(rule->first_gain) * gradient);
        terms.direction =
            rule->nesterov ? gradient + (rule->first_keep * terms.moment) : terms.moment;
    }
    if (rule->states > TD_SECOND_MOMENT)
        terms.direction /= rule->epsilon;
    return terms;
}

/* True if the update cannot overflow. False means only that it might. The comparisons are written
 * so that a NaN fails them. */
TD_PORTABLE bool td_update_stays_finite(const td_update_settings *settings,
                                        const td_update_rule *rule, td_magnitudes most) {
    /* An eighth of half the gap between the two largest floats, which leaves room for rounding. */
    double harmless = settings->is_double ? 0x1p967 : 0x1p100;
    if (settings->has_master) /* A half's range ends far below its master's. */
        return false;
    td_update_terms terms = td_bound_terms(rule, most);
    if (rule->states > TD_SECOND_MOMENT &&
        !(terms.gradient * terms.gradient < harmless && rule->epsilon >= FLT_MIN))
        return false;
    return rule->rate < harmless && rule->shrink > 0 && most.gradient < harmless &&
           terms.gradient < harmless && terms.moment < harmless &&
           terms.direction < td_largest_state(settings) / 2 &&
           rule->rate * terms.direction < harmless;
}

/* An infinity or a NaN that was there before, as in a mask, may stay. */
TD_PORTABLE bool td_stops_being_finite(double before, double after) {
    return !isfinite(after) && after != before && !isnan(before);
}
