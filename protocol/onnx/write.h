/* Writes a description as an ONNX model, without touching its weights. The result is a layout: it
 * has the bytes around the weights, and says where in a file each weight belongs. Any thread. */
#pragma once

#include "protocol/base/arena.h"
#include "protocol/graph_desc.h"

typedef struct {
    size_t offset, bytes;
    const void *data; /* NULL for the elements of a variable */
    size_t variable;  /* then its index in the description */
} td_onnx_piece;

/* The pieces ascend, none is empty, and any gaps between them are zeros. */
typedef struct {
    td_onnx_piece *pieces;
    size_t piece_count, bytes;
} td_onnx_layout;

typedef struct {
    int opset;
    const char *location; /* what the model calls the file of its external data */
    bool is_external;     /* it has such a file even if it would fit into one */
} td_onnx_write_options;

/* The graph must be valid ONNX of that opset as it stands: sorted, with operands in schema order,
 * unique names, and no functions or updates. Only the outermost graph has variables, and their
 * `data` is not read. The layouts are in the arena, and `external` has no bytes unless it is used.
 */
TD_MUST_USE td_status td_onnx_write(const td_graph_desc *graph,
                                    const td_onnx_write_options *options, td_arena *arena,
                                    td_onnx_layout *model, td_onnx_layout *external,
                                    td_error *error);
