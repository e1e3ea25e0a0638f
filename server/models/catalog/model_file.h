/* The file of one published version, in its name's folder (model_folder.h).
 *
 * It is sealed safetensors. Its tensor "model" is MessagePack: {format: 2, opset, graph, optimize,
 * batch?}, with the graph as graph.load takes it, and its ops meaning what they do in that ONNX
 * opset. Format 1 has no `opset`, and means 29. Each dense variable X is the tensor "variable.X".
 *
 * The functions that take a folder park the job while they wait for the disk. */
#pragma once

#include "protocol/msgpack/scanner.h"
#include "server/models/batching/batcher.h"
#include "server/models/catalog/model_folder.h"
#include "server/models/named_model.h"

/* Adds the model to the folder as its next version, which is then the `last` of its list. */
TD_MUST_USE td_status td_model_file_save(td_job *job, td_model_folder *folder,
                                         const td_named_model *named);
TD_MUST_USE td_status td_model_file_load(td_job *job, td_model_folder *folder, int64_t version,
                                         td_batch_counts *counts, td_named_model **named);

/* What graph.list says of a version that is only on the disk. */
typedef struct {
    int64_t version;
    td_graph_desc desc; /* without its weights */
    td_batching batching;
    td_message message; /* holds the rest; for td_message_clear, whatever the status */
} td_named_model_outline;

/* Reads no weights, and so does not find damage to them. */
TD_MUST_USE td_status td_model_file_outline(td_job *job, td_model_folder *folder, int64_t version,
                                            td_named_model_outline *outline);

/* Makes a version that is only in memory so far. It shares the weights in `options`. */
TD_MUST_USE td_status td_published_model_build(td_job *job, td_batch_counts *counts,
                                               const char *name, const td_graph_desc *desc,
                                               const td_model_options *options,
                                               td_batching batching, td_named_model **named);
