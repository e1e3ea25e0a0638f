/* Runs one op, or whatever a rule emits, at once. */
#pragma once

#include "compute/core/scope.h"
#include "compute/graph/builder/builder.h"

/* Checks a client's node against its op's schema, and runs nothing. The result is a loaded node,
 * whose operands are values that have only a name; names need not be distinct. Where `desc` lists
 * no outputs, the node gets a nameless one for each required slot; a variadic slot gets as many as
 * a subgraph returns or `num_outputs` says, else one. It copies what it needs of `desc`. */
typedef struct td_operation td_operation;
TD_MUST_USE td_status td_operation_create(td_job *job, const td_node_desc *desc,
                                          td_operation **operation);
td_operation *td_operation_retain(td_operation *operation);
void td_operation_release(td_operation *operation);
const td_node *td_operation_node(const td_operation *operation);

typedef struct {
    const char *variant; /* the kernel to use; NULL for the default */
    td_tensor *random;   /* an int64[2] state, which must differ from run to run; or NULL */
    bool as_written;     /* never rewrite what the op expands to */
} td_eager_options;

/* Runs a node on `operands`: its inputs, NULL where absent, and then its captures. `outputs` gets a
 * reference for each output that the node has, and all NULL on failure. No scope is touched. */
TD_MUST_USE td_status td_node_run(td_job *job, const td_node *node, td_tensor *const *operands,
                                  const td_eager_options *options, td_tensor **outputs);

/* Resolves the operation's names in `scope`, runs it, and writes its outputs there, all or none. */
TD_MUST_USE td_status td_operation_run(td_job *job, const td_operation *operation, td_scope *scope,
                                       const td_eager_options *options);

/* Whether running the node takes a few microseconds at most, and cannot wait for anything. */
bool td_node_is_trivial(const td_node *node, td_tensor *const *operands);

/* Runs an op by name, internal ones too, for its first output. */
TD_MUST_USE td_status td_op_run(td_job *job, const char *op, const td_attr *attrs,
                                td_tensor *const *inputs, size_t input_count, td_tensor **output);

/* Computes `values`, of a builder that has no parameters, into new references; a NULL value gives
 * NULL. With `optimize` the passes run first. Call it outside td_build, once for a builder. */
TD_MUST_USE td_status td_evaluate(td_builder *builder, td_value *const *values, size_t count,
                                  bool optimize, td_tensor **results);
