/* Runs a node's subgraph on tensors, through a plan that is cached for their types. */
#pragma once

#include "compute/core/call.h"
#include "compute/exec/executor/steps.h"

/* For the `run` of the op that holds `graph`. `inputs` has one for each of the graph's, and
 * `outputs` gets a reference to each of its outputs, on the host, or all NULL. Runs with different
 * `iteration`s draw different random numbers. */
TD_MUST_USE td_status td_subgraph_run(const td_call *call, const td_loaded_graph *graph,
                                      int64_t iteration, td_tensor *const *inputs,
                                      td_tensor **outputs);

/* More to compute in a subgraph's plan, such as its gradients. */
typedef struct {
    td_tensor *const *arguments; /* besides the graph's; NULL where absent */
    size_t argument_count;

    /* Emits the rest, and sets the plan's outputs. `values` are the graph's inputs, its captures
     * and then `arguments`. `results` are its outputs. */
    void (*emit)(td_builder *builder, void *context, td_value *const *values,
                 td_value *const *results);
    void *context;
    size_t output_count;

    /* All that decides what is emitted, besides the types of the values. */
    const void *key;
    size_t key_bytes;
} td_subgraph_extension;

/* The same as td_subgraph_run, but `outputs` gets the extension's. */
TD_MUST_USE td_status td_subgraph_run_extended(const td_call *call, const td_loaded_graph *graph,
                                               int64_t iteration, td_tensor *const *inputs,
                                               const td_subgraph_extension *extension,
                                               td_tensor **outputs);

/* Whether the node is an If that td_branch_run takes. Any other If inlines its branch into a graph
 * that is run once. The arguments of both are those of td_node_run. */
bool td_branch_is_planned(const td_job *job, const td_node *node, td_tensor *const *operands,
                          const td_eager_options *options);

/* Runs the branch that the condition picks. The constants of the If's own plan, such as weights,
 * are constants of the branch's too, and are read where they lie. */
TD_MUST_USE td_status td_branch_run(td_job *job, const td_node *node, td_tensor *const *operands,
                                    const td_eager_options *options, td_tensor **outputs);
