/* The generators of a named model: one for each tenant and device that has generated with it, made
 * on first use. Any job.
 *
 * Generations run in the background, while a session may write its own model's variables or train
 * them. So the generator of such a model has a snapshot, which shares the tensors. A generation
 * ends with the weights that it began with, and a cached prefix never outlives them. */
#pragma once

#include "server/models/named_model.h"

/* A new reference to the one for the tenant and the job's device. See td_generator_create for the
 * feeds. */
TD_MUST_USE td_status td_named_model_generator(td_job *job, td_named_model *named,
                                               td_tenant_generation *tenant, const td_feed *feeds,
                                               size_t feed_count, td_generator **generator);
