/* A part of a published version: one of the tensors that its file lists, while a job publishes or
 * loads the version. version_parts.h says which there are. */
#pragma once

#include "compute/core/tensor.h"
#include "server/models/catalog/stored_description.h"

/* Tells one state of a file from another, without reading it. Zeroed, it matches no file. */
typedef struct {
    int64_t inode, bytes, changed_ns;
} td_file_stamp;

typedef struct {
    const td_stored_tensor *stored;
    td_tensor *value;    /* owned; in any format */
    td_tensor *plain;    /* owned; the value as a file holds it, or NULL if none is to be written */
    td_file_stamp stamp; /* of a shared part's file, when that was last found to be sound */
} td_part;
