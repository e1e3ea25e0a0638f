/* The file of one published version, in its name's folder (model_folder.h). Any job; it parks while
 * it waits for the disk.
 *
 * The file is sealed safetensors. Its tensor "model" holds the bytes of stored_description.h, and
 * each dense variable X is the tensor "variable.X". Other variables stay in the description. */
#pragma once

#include "server/models/catalog/model_folder.h"
#include "server/models/catalog/stored_description.h"
#include "server/models/named_model.h"

/* Adds the model to the folder as its next version, which is then the `last` of its list. */
TD_MUST_USE td_status td_model_file_save(td_job *job, td_model_folder *folder,
                                         const td_named_model *named);

/* A file that is missing or damaged is TD_DATA_LOSS. `counts` is for the model's batcher. */
TD_MUST_USE td_status td_model_file_load(td_job *job, td_model_folder *folder, int64_t version,
                                         td_batch_counts *counts, td_named_model **named);

/* What is known of a version without loading it. */
typedef struct {
    int64_t version;
    td_stored_description stored;
} td_model_outline;

/* Reads no weights, and so does not find damage to them. On success the caller clears `stored`; a
 * failure leaves the outline zeroed. */
TD_MUST_USE td_status td_model_file_outline(td_job *job, td_model_folder *folder, int64_t version,
                                            td_model_outline *outline);
