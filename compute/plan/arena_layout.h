/* The part of scheduling that lays out the arena. Called within td_build. */
#pragma once

#include "compute/plan/plan.h"

/* Given the steps and each value's kind of home and lifetime, prepares the kernels, and sets the
 * offsets of values and workspaces and the size of the arena. */
void td_lay_out_arena(td_builder *builder, td_schedule *schedule);

/* The home that owns a value's memory: its own, or for a view its base's. */
static inline td_home *td_owning_home(const td_schedule *schedule, const td_value *value) {
    td_home *home = &schedule->homes[value->id];
    return home->kind == TD_VIEWED ? &schedule->homes[home->base->id] : home;
}
