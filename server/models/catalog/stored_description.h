/* What the file of a published version says. Any thread.
 *
 * It is stored as the MessagePack map {format: 3, opset, graph, tensors, optimize, batch?}. `graph`
 * has only the inputs and outputs, so that the version can be listed. `tensors` lists its parts
 * (version_parts.h), each as {name, value} or as {name, dtype, shape, sha256}. The ops mean what
 * they do in that ONNX opset.
 *
 * Format 2 has the whole graph, and no `tensors`. Format 1 has no `opset` either, and means 29. */
#pragma once

#include "compute/core/digest_memo.h"
#include "protocol/base/file.h"
#include "protocol/msgpack/scanner.h"
#include "protocol/msgpack/writer.h"
#include "server/models/batching/batcher.h"

typedef struct {
    const char *name;
    td_literal value; /* dense; without elements if it is shared */
    bool is_shared;   /* the elements are in the weight folder, under `digest` */
    td_digest digest;
} td_stored_tensor;

/* `td_stored_description stored = {.memory.arena.account = account};` is an empty one. */
typedef struct {
    td_graph_desc graph;
    const td_stored_tensor *tensors; /* NULL before format 3 */
    size_t tensor_count;
    bool optimize;
    td_batching batching;
    td_message memory; /* holds what was decoded or encoded */
} td_stored_description;

/* The bytes are in its memory. It refuses what could not be decoded again, such as a list past a
 * message's limits. */
TD_MUST_USE td_status td_stored_description_encode(td_stored_description *stored, td_chunk *bytes,
                                                   td_error *error);

/* A format or opset that this server does not know is TD_UNSUPPORTED. */
TD_MUST_USE td_status td_stored_description_decode(td_stored_description *stored, td_chunk bytes,
                                                   td_error *error);
void td_stored_description_clear(td_stored_description *stored);

/* The map {size, delay_ms}, which is the same here as on the wire. NULL is no batching. */
TD_MUST_USE td_status td_decode_batching(const td_object *object, td_batching *batching,
                                         td_error *error);
void td_encode_batching(td_writer *writer, td_batching batching);
