/* What the generators of a process need to know of each other when memory is short: which
 * generations hold a cache, and which have found no room for one. A generation's own generator
 * calls these. */
#pragma once

#include "compute/generate/generation_state.h"

/* Lists it as holding a cache, from just before it takes one; or as having freed that. */
void td_shortage_set_holding(td_generation *generation, bool holds);

/* Lists it as lacking room in `full`, once it has freed all that it had. Its tenant's younger
 * generations, of any model, then do not pass it there. */
void td_shortage_note_lack(td_generation *generation, const td_account *full,
                           const td_prefix_cache *prefixes);
void td_shortage_end_lack(td_generation *generation);

/* Whether to try to admit it: no older one is in its way, and its own lack may be over. Trying in
 * vain would evict what others could use. */
bool td_shortage_allows(td_generation *generation, const td_prefix_cache *prefixes);

/* Caches must leave room for their clients' requests. This evicts for that room and `need`, and
 * fails if it is lacking under some account where another generation could give way. */
TD_MUST_USE td_status td_leave_room(td_generation *generation, td_kv_need need, td_error *error);

/* Generations hold their prompts and feeds while they wait. This refuses one more, if the queue
 * would then take the room that its own members need. Any thread. */
TD_MUST_USE td_status td_check_queue(const td_generation *newcomer, const td_prefix_cache *prefixes,
                                     td_error *error);

/* The account that it has just found short: the one that td_leave_room named, or else the one with
 * the least room. */
const td_account *td_shortage_cause(td_generation *generation);

/* For a generation that has found `full` short of memory. True if waiting will not cure that: no
 * other generation has held any of it for a second, in which other requests could end. */
bool td_is_starved(td_generation *generation, const td_account *full);
