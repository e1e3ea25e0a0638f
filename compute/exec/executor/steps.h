/* The state of one run of a schedule, and the running of one step, which is the same on the host
 * and on a GPU. For the executor's own files; see execute.h. */
#pragma once

#include "compute/plan/plan.h"

/* When one step of a plan ran, in nanoseconds of CLOCK_MONOTONIC. */
typedef struct {
    const char *op, *node, *fusion; /* the last two may be NULL */
    uint64_t start, end;
} td_step_time;

/* Steps, in the order in which they started. So those of a branch follow their If. */
typedef struct {
    td_arena *arena; /* for `steps` */
    td_step_time *steps;
    size_t count;
    size_t reserved, capacity; /* for the steps of all the runs that have begun */
} td_profile;

typedef struct {
    const char *variant; /* the kernel to use; NULL for the default */
    td_tensor *random;   /* an int64[2] state, which must differ from run to run; or NULL */
    bool as_written;     /* never rewrite what the op expands to */
    bool in_cached_plan; /* the node is a step of one, so an If's branch is worth a plan too */
    td_profile *profile; /* for the steps of that plan; or NULL */
} td_eager_options;

/* Runs a dynamic step, and is always td_node_run (eager.h). This is the engine's one recursion.
 * The step's op can be expanded only now that its operands are known. So td_node_run may build and
 * compile a small graph, or find the plan of a branch or a loop's body, and come back here to run
 * that. It ends because graphs nest to a bounded depth, and an expansion is given its operands'
 * sizes. */
typedef td_status td_node_runner(td_job *job, const td_node *node, td_tensor *const *operands,
                                 const td_eager_options *options, td_tensor **outputs);

typedef struct td_execution td_execution;

/* All that differs between a run on the host and one on a GPU. */
typedef struct {
    td_placement placement; /* of the arena, and of the tensors that the run allocates */
    /* Takes references to the inputs, and allocates what outlives the run. */
    td_status (*begin)(td_execution *run, td_tensor *const *inputs);
    td_status (*compute)(td_execution *run); /* the steps before the commit */
    td_status (*run_kernel)(const td_kernel *kernel, td_call *call);

    /* The host, where a kernel is done when it returns, leaves the rest NULL. */
    td_status (*check)(td_job *job); /* reports the faults that queued kernels have found */
    td_status (*deliver)(td_execution *run, td_tensor **results, td_tensor **updated);
    td_status (*explain_failed_commit)(td_job *job);
    void (*end)(td_execution *run);
} td_executor;

/* It owns the arena and every tensor that the run holds. */
struct td_execution {
    td_job *job;
    const td_schedule *schedule;
    const td_executor *executor;
    td_node_runner *run_node;
    td_profile *profile; /* or NULL */

    td_tensor **tensors;  /* by value id: a reference, while the value has a tensor of its own */
    td_tensor **operands; /* of the current step */
    td_tensor *headers;   /* describe its operands that have no tensor, such as the arena's */
    char *arena;
    td_tensor *workspace; /* a reference, for the steps that size theirs as they run; or NULL */

    /* On a GPU. */
    td_tensor *device_arena;      /* a reference to what `arena` points into */
    struct td_recorder *recorder; /* or NULL, if this run does not replay recordings */
};

/* Allocates, in `tensors` by value id, the values that outlive a run of the schedule. */
TD_MUST_USE td_status td_allocate_results(td_job *job, const td_schedule *schedule,
                                          td_tensor **tensors);

/* Runs, or on a GPU queues, one step, and releases the tensors that it was the last to read. */
TD_MUST_USE td_status td_step_run(td_execution *run, size_t index);

/* Allocates all that a step with a kernel will need, so that running it allocates nothing. */
TD_MUST_USE td_status td_step_reserve(td_execution *run, size_t index);

/* A borrowed tensor for an output or an update's value, once that is computed. */
TD_MUST_USE td_status td_execution_tensor(td_execution *run, const td_value *value,
                                          td_tensor **tensor);
