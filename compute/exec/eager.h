/* Runs one op, or whatever a rule emits, at once and with no cached plan. Called on the job. */
#pragma once

#include "compute/exec/executor/execute.h"

/* Runs a node on `operands`: its inputs, NULL where absent, and then its captures. `outputs` gets a
 * reference for each output that the node has, and all NULL on failure. No scope is touched. */
TD_MUST_USE td_status td_node_run(td_job *job, const td_node *node, td_tensor *const *operands,
                                  const td_eager_options *options, td_tensor **outputs);

/* Whether running the node takes a few microseconds at most, and cannot wait for anything. */
bool td_node_is_trivial(const td_node *node, td_tensor *const *operands);

/* Runs an op by name, internal ones too, for its first output. */
TD_MUST_USE td_status td_op_run(td_job *job, const char *op, const td_attr *attrs,
                                td_tensor *const *inputs, size_t input_count, td_tensor **output);

/* Computes `values`, of a builder that has no parameters, into new references; a NULL value gives
 * NULL. With `optimize` the passes run first. Call it outside td_build, once for a builder. */
TD_MUST_USE td_status td_evaluate(td_builder *builder, td_value *const *values, size_t count,
                                  bool optimize, td_tensor **results);
