/* Gradients of the ops that make their own outputs, such as Loop. Their rules cannot emit ops,
 * since what they must compute is known only from the operands' elements. So they are called on
 * tensors, by td_replay_backward. Rules are collected at link time, and run on the job's thread. */
#pragma once

#include "compute/graph/loaded_graph.h"

/* What ran: either a node or a loaded graph. It borrows everything. */
typedef struct {
    const td_node *node;
    const td_loaded_graph *graph;
    const td_value **results; /* the graph's values that were fetched */
    size_t result_count;      /* of those, or of the node's outputs */

    td_tensor **operands; /* the node's, or the graph's inputs and variables; NULL where absent */
    bool *wanted;         /* whether each needs its gradient */
    const bool *sparse;   /* whether that is to stay sparse (sparse_gradient.h); NULL for none */
    size_t operand_count;

    td_tensor *random;   /* the state that it ran with, or NULL */
    const char *variant; /* of kernels, or NULL for the default */
    bool optimize;
} td_computation;

static inline bool td_stays_sparse(const td_computation *computation, size_t operand) {
    return computation->sparse && computation->sparse[operand];
}

/* Whether the operand is wanted, and is a float or a sequence of floats. */
static inline bool td_takes_gradient(const td_computation *computation, size_t operand) {
    return computation->wanted[operand] &&
           td_dtype_in(computation->operands[operand]->dtype, TD_FLOATS);
}

typedef struct {
    const char *op;
    /* `seeds` has the gradient of each output, or NULL. `gradients` is all NULL, and gets a
     * reference for each operand that takes a gradient and that one reaches. The caller releases
     * them, also on failure. */
    td_status (*backward)(td_job *job, const td_computation *computation, td_tensor *const *seeds,
                          td_tensor **gradients);
} td_backward_rule;

#define TD_REGISTER_BACKWARD_RULES(array) TD_REGISTER(td_backward_tables, array)

/* NULL if the op has none. Any thread. */
const td_backward_rule *td_backward_rule_of(const td_op *op);

/* The elements of a dense or row-sparse tensor as a dense one on the host, of that dtype, and in a
 * shape with as many elements. */
TD_MUST_USE td_status td_dense_on_host(td_job *job, td_tensor *tensor, td_dtype dtype,
                                       td_shape shape, td_tensor **dense);
