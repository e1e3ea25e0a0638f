/* Checkpoints: the variables of a scope as a sealed safetensors file, which is
 * DATA/OWNER/checkpoints/NAME.safetensors or one that a client sends.
 *
 * A save gathers the variables (snapshot.h), and replaces the file in one rename. A load has three
 * stages, and only the last changes anything:
 *
 *   1. The file is read and verified, here.
 *   2. Its tensors are matched with the variables, and converted for them (restore.h). For a model,
 *      they first get the importer's repairs (repair.h) and their variables' names (aliases.h).
 *      The weights that the file leaves out are compared with its digests of them (frozen.h).
 *   3. All the variables are written, which cannot fail.
 *
 * The functions here park the job while they wait for the disk, or hash a file. */
#pragma once

#include "protocol/base/map.h"
#include "protocol/safetensors/safetensors.h"
#include "server/models/data_folder.h"

TD_MUST_USE td_status td_checkpoint_check_name(const char *name, td_error *error);

/* One operation on a checkpoint. The job shares it with a blocking thread. */
typedef struct {
    td_job *job;
    td_arena *arena;
    td_data_folder *data;
    const char *name; /* which has passed td_checkpoint_check_name */

    td_safetensors contents; /* to write, or that were read */
    td_chunk bytes;          /* of the file; after a write, only their number is set */
    void *block;             /* after a read, whatever its status, for td_free; it holds `bytes` */
    bool is_durable;         /* after a write or removal: whether it will outlast a power cut */
} td_checkpoint_file;

TD_MUST_USE td_status td_checkpoint_write(td_checkpoint_file *file);
TD_MUST_USE td_status td_checkpoint_read(td_checkpoint_file *file);
TD_MUST_USE td_status td_checkpoint_remove(td_checkpoint_file *file);

/* Fills `contents` from the `bytes` that a client sent; it needs no folder or name. If `shards` is
 * not NULL, those are the index of a sharded model, and it maps file names to td_chunk. */
TD_MUST_USE td_status td_checkpoint_parse(td_checkpoint_file *file, const td_map *shards);

/* The names, in the arena, in the order of their files' names. */
TD_MUST_USE td_status td_checkpoint_list(td_job *job, td_data_folder *data, td_arena *arena,
                                         td_strings *names);
