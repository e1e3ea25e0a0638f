/* What the generators of a process need to know of each other when memory is short: which
 * generations hold a cache, and under what accounts. Any thread. */
#pragma once

#include "compute/generate/generation_state.h"

void td_holder_add(td_generation *generation);
void td_holder_remove(td_generation *generation);

/* The account, or the one of its ancestors, that has the least room left. */
td_account *td_tightest_account(td_account *account);

/* Caches must leave room for their clients' requests. This evicts for that room, and fails if it is
 * lacking under some account where another generation could give way. */
TD_MUST_USE td_status td_leave_room(const td_generation *generation, td_error *error);

/* For a generation that has found `full` short of memory. True if waiting will not cure that: no
 * other generation holds any of it, and a second has passed for other requests to end. */
bool td_is_starved(td_generation *generation, const td_account *full);
