/* The plans of one loaded graph and of those nested in it, and the tensors that they have derived
 * from its weights. All of it can be dropped at any time. Any thread. */
#pragma once

#include "compute/exec/plan.h"

#define TD_PLANS_PER_CACHE 64

typedef struct td_plan_cache td_plan_cache;

/* What is cached is charged to the job's account, whichever job comes to need it. */
TD_MUST_USE td_status td_plan_cache_create(td_job *job, bool optimize, td_plan_cache **cache);
void td_plan_cache_destroy(td_plan_cache *cache);
void td_plan_cache_clear(td_plan_cache *cache);
bool td_plan_cache_optimizes(const td_plan_cache *cache);

/* A new reference to the plan for `key`, a seeded hash of all that `build` depends on. If there is
 * none, `build` emits a graph and sets its outputs, and that is compiled and cached. */
TD_MUST_USE td_status td_plan_cache_get(td_job *job, td_plan_cache *cache, uint64_t key,
                                        void (*build)(td_builder *, void *context), void *context,
                                        td_plan **plan);

/* Whether it has the plan for `key` on the CPU. Asking does not count as a use. */
bool td_plan_cache_holds(const td_plan_cache *cache, uint64_t key);

/* A new reference, or NULL. */
td_tensor *td_derived_find(td_plan_cache *cache, uint64_t key);

/* Keeps `tensor` for as long as a plan holds it, and its sources with it, so that their addresses
 * stay theirs. Without the memory for that it keeps nothing. */
void td_derived_add(td_job *job, td_plan_cache *cache, uint64_t key, td_tensor *const *sources,
                    size_t source_count, td_tensor *tensor);
