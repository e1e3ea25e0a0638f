/* Published models on the disk: DATA/TENANT/models/NAME/VERSION.safetensors.
 *
 * A file is sealed safetensors. Its tensor "model" is MessagePack: {format: 1, graph, optimize,
 * batch?}, with the graph as graph.load takes it. Each dense variable X is the tensor "variable.X".
 * An empty file VERSION.retired withdraws the versions up to that one, whose numbers stay used.
 *
 * Only one job at a time may work on a tenant's models. */
#pragma once

#include "server/batcher.h"
#include "server/model.h"

/* Both park the job while they wait for the disk. */
TD_MUST_USE td_status td_model_file_save(td_job *job, td_tenant *tenant, const td_model *model);
TD_MUST_USE td_status td_model_file_load(td_job *job, td_tenant *tenant, const char *name,
                                         int64_t version, td_model **model);

/* What graph.list says of a version that is only on the disk. */
typedef struct {
    int64_t version;
    td_graph_desc desc; /* without its weights */
    td_batching batching;
    td_message message; /* holds the rest; for td_message_clear, whatever the status */
} td_model_outline;

/* Reads no weights, and so does not find damage to them. It parks too. */
TD_MUST_USE td_status td_model_file_outline(td_job *job, td_tenant *tenant, const char *name,
                                            int64_t version, td_model_outline *outline);

/* Makes a version that is only in memory so far. It shares the weights in `options`. */
TD_MUST_USE td_status td_published_model_build(td_job *job, td_tenant *tenant, const char *name,
                                               const td_graph_desc *desc,
                                               const td_program_options *options,
                                               td_batching batching, td_model **model);

/* The rest block on the disk. */

/* The names that have a folder, in the arena. */
TD_MUST_USE td_status td_model_files_names(const td_tenant *tenant, td_arena *arena,
                                           td_strings *names, td_error *error);

/* A name's versions that are not retired, ascending, and the highest number that it has used. */
TD_MUST_USE td_status td_model_files_versions(const td_tenant *tenant, const char *name,
                                              td_arena *arena, td_ints *versions, int64_t *last,
                                              td_error *error);

/* Withdraws all versions up to `last` at once. */
TD_MUST_USE td_status td_model_files_retire(const td_tenant *tenant, const char *name, int64_t last,
                                            td_error *error);

/* Removes the files of versions below `first_kept`, and logs a failure. */
void td_model_files_prune(const td_tenant *tenant, const char *name, int64_t first_kept);

/* A version's number from the digits that `text` begins with; 0 if there is none. */
int64_t td_parse_version(const char *text, const char **rest);
