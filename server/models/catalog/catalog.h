/* A tenant's published models, and beside them those of --model, each of which is version 1 of its
 * name. Any thread or job.
 *
 * With a data folder every version is on the disk, and is read when it is first wanted. Publishing
 * drops the version before from memory, once the runs that hold it are over. What another server
 * does to the folder shows here within a second. */
#pragma once

#include "server/models/catalog/model_file.h"

typedef struct td_catalog td_catalog;

/* Finds what is on the disk, without loading it. It borrows the map of preloaded models. */
TD_MUST_USE td_status td_catalog_create(td_data_folder *data, td_account *account,
                                        const td_map *preloaded, td_catalog **catalog,
                                        td_error *error);
void td_catalog_destroy(td_catalog *catalog);

const td_batch_counts *td_catalog_batch_counts(const td_catalog *catalog);

/* `name` is the newest version, and `name@N` that one. The caller owns the reference. A name that
 * means both a published version and a --model is TD_FAILED_PRECONDITION. */
TD_MUST_USE td_status td_catalog_find(td_job *job, td_catalog *catalog, const char *name,
                                      td_named_model **named);

/* The same, but one that is only on the disk stays there: then `*model` is NULL, and the outline,
 * which must be zeroed, is filled instead. */
TD_MUST_USE td_status td_catalog_browse(td_job *job, td_catalog *catalog, const char *name,
                                        td_named_model **named, td_named_model_outline *outline);

/* At once: whether it is known to exist, and its batch size, or 0 if it has none or is not loaded.
 */
bool td_catalog_peek(td_catalog *catalog, const char *name, int64_t *batch_size);

/* The names that may have versions, in no order, in the arena. */
TD_MUST_USE td_status td_catalog_names(td_job *job, td_catalog *catalog, td_arena *arena,
                                       const char ***names, size_t *count);

/* What came of a change. */
typedef struct {
    int64_t version;            /* that was published */
    bool is_durable;            /* whether the change will outlast the server, and a power cut */
    td_batch_obstacle obstacle; /* to joining the new version's runs */
} td_catalog_receipt;

/* Makes the next version of `name`. It shares the weights in `options`, which from then on the
 * tenant pays for rather than the session. */
TD_MUST_USE td_status td_catalog_publish(td_job *job, td_catalog *catalog, const char *name,
                                         const td_graph_desc *desc, const td_model_options *options,
                                         td_batching batching, td_catalog_receipt *receipt);

/* Withdraws `name@N`, or all versions of `name`. Their numbers are not used again. */
TD_MUST_USE td_status td_catalog_unpublish(td_job *job, td_catalog *catalog, const char *name,
                                           td_catalog_receipt *receipt);
