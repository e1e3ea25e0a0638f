/* A plan: a graph compiled for one set of input shapes into a flat list of steps, with a place in
 * one arena for each temporary. It never changes, so any number of jobs may run it at once. */
#pragma once

#include "compute/core/kernel.h"
#include "compute/graph/builder/builder.h"

typedef struct {
    const td_node *node;
    const td_kernel *kernel; /* NULL for a step that sizes and allocates its outputs as it runs */
    const void *state;       /* what the kernel prepared, in the plan's own memory */
    size_t workspace;        /* its offset in the arena */
    bool is_open;            /* an input is TD_ANY_SIZE, so its workspace is not in the arena */
} td_step;

static inline bool td_step_is_on_device(const td_step *step) {
    return step->kernel && step->kernel->backend != TD_CPU;
}

/* Where a value is while the plan runs. */
typedef struct {
    enum {
        TD_GIVEN,     /* an input or a constant */
        TD_IN_ARENA,  /* at `offset` */
        TD_ALLOCATED, /* in a tensor of its own, as it outlives the run or leaves the plan */
        TD_VIEWED,    /* in the memory of `base` */
        TD_PRODUCED,  /* by a step without a kernel */
        TD_COMMITTED, /* over `base`, the variable that it updates */
    } home;
    const td_value *value, *base;
    size_t offset;
    size_t last_step; /* that reads it or a view of it; SIZE_MAX if it is needed to the end */
} td_place;

typedef struct {
    const td_graph *graph;
    td_step *steps; /* those before `first_commit` compute, and the rest write variables */
    size_t step_count, first_commit;
    td_place *places; /* by value id */
    size_t arena_bytes;
    size_t most_operands; /* inputs and outputs, of any step */
    td_target target;
    bool optimized;
    /* On a GPU: the stream that all its constants belong to, or NULL if they are of several. */
    const struct td_stream *stream;
    struct td_captures *captures; /* or NULL; see capture.h */
} td_schedule;

typedef struct td_plan {
    atomic_long references;
    td_builder built; /* owns the graph, its constants and the schedule's lists */
    td_schedule schedule;
    struct td_derived_use *derived; /* see derived.h */
} td_plan;

/* An empty plan, to be built and compiled. */
TD_MUST_USE td_status td_plan_create(td_job *job, td_plan **plan);
td_plan *td_plan_retain(td_plan *plan);
void td_plan_release(td_plan *plan);

/* Of the plans of all models. */
typedef struct {
    uint64_t hits, misses, evictions;
    size_t plans, bytes;
} td_plan_statistics;
td_plan_statistics td_plan_cache_statistics(void);

/* Drops the least recently used of the cached plans that are charged to `account` or below it, in
 * a time that does not depend on their number. False if there is none. It is a td_reclaimer. */
bool td_plan_cache_evict(td_account *account);

/* Drops all of those. */
void td_plan_cache_reclaim(td_account *account);
