/* The tape: records of the ops and graph runs that led from trainable variables to others.
 *
 * The tape is a graph rather than a list. A variable refers to the record that made its value, and
 * that to the records and leaves behind its operands, so a record lives as long as a backward pass
 * could reach it. It holds its operands' tensors, whatever happens to their variables. One job at a
 * time for all that a session can reach. */
#pragma once

#include "compute/autograd/leaf.h"
#include "compute/exec/models/model.h"
#include "compute/exec/operation.h"

typedef struct td_record td_record;

/* Whether a gradient can flow into the variable. It accepts NULL. */
bool td_variable_requires_gradient(const td_variable *variable);

/* Both record what is about to run, or give NULL if no gradient could flow through it. */

/* `operands` and `options` are td_node_run's; `sources` has the variable that each operand is the
 * value of, or NULL. */
TD_MUST_USE td_status td_record_operation(td_job *job, td_operation *operation,
                                          td_variable *const *sources, td_tensor *const *operands,
                                          const td_eager_options *options, td_record **record);

/* The record's results are the run's fetches. */
TD_MUST_USE td_status td_record_run(td_job *job, td_model *model, const td_run *run,
                                    td_record **record);

/* Refuses to store a recorded result in a trainable variable. Any argument may be NULL. */
TD_MUST_USE td_status td_record_check_store(const td_record *record, const td_tensor *result,
                                            const td_variable *variable, td_error *error);

/* Stores the result at `position` in a variable. With a NULL record, this is an unrecorded write.
 */
void td_record_store(td_record *record, size_t position, td_tensor *result, td_variable *variable);

/* Whether it takes only a moment to overwrite or drop the variable, as far as the tape goes. A
 * recorded result may be all that holds a tape of any length. */
bool td_variable_is_quick_to_untrack(const td_variable *variable);

/* Whether a variable that stores the result would hold the record. Both may be NULL. */
bool td_record_tracks(const td_record *record, const td_tensor *result);

/* Accepts NULL. */
void td_record_release(td_record *record);

/* Gives each trainable variable behind `loss` its gradient, all or none. Without a `seed`, the loss
 * must have one element. Unless `retain` is set, the records that it went through are then emptied,
 * and another pass through them fails. */
TD_MUST_USE td_status td_backward(td_job *job, const td_variable *loss, td_tensor *seed,
                                  bool retain);
