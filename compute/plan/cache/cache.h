/* The plans of one loaded graph and of those nested in it. Any can be dropped at any time. Any
 * thread.
 *
 * Whoever causes a plan pays for it: it is built and kept on the account of the job that first
 * needed it. What a tenant's sessions share, the tensors that are derived from weights and the
 * memory of a GPU's recordings, is the tenant's to pay for, unless the graph is the session's own.
 * Tenants share nothing here, so one neither pays for another's plans nor pushes them out. */
#pragma once

#include "compute/plan/derived.h"

#define TD_PLANS_PER_CACHE 64 /* for each tenant */

typedef struct td_plan_cache td_plan_cache;

TD_MUST_USE td_status td_plan_cache_create(td_job *job, bool optimize, td_plan_cache **cache);

/* No job may be using the cache during these two. */
void td_plan_cache_destroy(td_plan_cache *cache);
void td_plan_cache_clear(td_plan_cache *cache);

bool td_plan_cache_optimizes(const td_plan_cache *cache);

/* A new reference to the plan for `key`, a seeded hash of all that `build` depends on. If there is
 * none, `build` emits a graph and sets its outputs, and that is compiled and cached. */
TD_MUST_USE td_status td_plan_cache_get(td_job *job, td_plan_cache *cache, uint64_t key,
                                        void (*build)(td_builder *, void *context), void *context,
                                        td_plan **plan);

/* Whether the job would find the plan for `key` on the CPU. Asking does not count as a use. */
bool td_plan_cache_holds(const td_job *job, const td_plan_cache *cache, uint64_t key);

/* A plan that is being compiled for a cache, and where it shares what it derives. */
typedef struct {
    td_plan *plan;
    td_derived_table *derived;
} td_plan_sharing;
