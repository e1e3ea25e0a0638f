/* An export: a model as an ONNX file, and maybe a file of external data, that can be read piece by
 * piece. It holds references to the model's weights, and copies none until it is read. A tensor
 * that has several holders never changes, so later training does not reach it.
 *
 * Its maker's account pays for it. One job at a time. */
#pragma once

#include "compute/exec/models/model.h"

typedef struct td_export td_export;

typedef struct {
    const char *file_name; /* of the model; that of its external data has ".data" added */
    bool merges;           /* adapters are folded into float weights */
    bool is_external;      /* it has external data even if it would fit into one file */
} td_export_options;

/* The description is trusted, and has no variables of its own. Refuses, as TD_UNSUPPORTED, what
 * ONNX cannot express. */
TD_MUST_USE td_status td_export_create(td_job *job, const td_graph_desc *desc,
                                       const td_binding *variables, size_t variable_count,
                                       const td_export_options *options, td_export **export);

/* Accepts NULL. Any thread. */
void td_export_destroy(td_export *export);

int td_export_opset(const td_export *export);

/* The files are numbered from 0, which is the model. */
#define TD_EXPORT_FILES 2

/* NULL for a file that it does not have, or no longer has. */
const char *td_export_file_name(const td_export *export, int file);
size_t td_export_file_bytes(const td_export *export, int file);

/* The range lies within the file. */
TD_MUST_USE td_status td_export_read(td_job *job, td_export *export, int file, size_t offset,
                                     size_t bytes, void *to);

/* Lets go of the weights in that file. */
void td_export_drop_file(td_export *export, int file);
