/* A tenant's published models, and behind them those of --model, each of which is version 1 of its
 * name. Any thread or job.
 *
 * With a data folder every version is on the disk, and is read when it is first wanted. Publishing
 * drops the version before from memory, once the runs that hold it are over. */
#pragma once

#include "server/model_file.h"

typedef struct td_catalog td_catalog;

/* Finds what is on the disk, without loading it. It borrows the map of preloaded models. */
TD_MUST_USE td_status td_catalog_create(td_tenant *tenant, const td_map *preloaded,
                                        td_catalog **catalog, td_error *error);
void td_catalog_destroy(td_catalog *catalog);

/* `name` is the newest version, and `name@N` that one. The caller owns the reference. */
TD_MUST_USE td_status td_catalog_find(td_job *job, td_catalog *catalog, const char *name,
                                      td_model **model);

/* The same, but one that is only on the disk stays there: then `*model` is NULL, and the outline,
 * which must be zeroed, is filled instead. */
TD_MUST_USE td_status td_catalog_browse(td_job *job, td_catalog *catalog, const char *name,
                                        td_model **model, td_model_outline *outline);

/* At once: whether it exists, and its batch size, or 0 if it has none or is not loaded. */
bool td_catalog_peek(td_catalog *catalog, const char *name, int64_t *batch_size);

/* The names that can be run, in no order, copied into the arena. */
TD_MUST_USE td_status td_catalog_names(td_catalog *catalog, td_arena *arena, const char ***names,
                                       size_t *count, td_error *error);

/* Makes the next version of `name`, durably. It shares the weights in `options`, which from then on
 * the tenant pays for rather than the session. */
TD_MUST_USE td_status td_catalog_publish(td_job *job, td_catalog *catalog, const char *name,
                                         const td_graph_desc *desc,
                                         const td_program_options *options, td_batching batching,
                                         int64_t *version);

/* Withdraws all its versions. Their numbers are not used again. */
TD_MUST_USE td_status td_catalog_unpublish(td_job *job, td_catalog *catalog, const char *name);
