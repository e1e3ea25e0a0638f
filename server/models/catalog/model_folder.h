/* The folder of a published name, DATA/TENANT/models/NAME, which is the record of its versions.
 *
 *   N.safetensors   version N (see model_file.h)
 *   N.retired       empty: the versions up to N are withdrawn, even if their files are still there
 *   N.used          empty: the number N is taken, although its version was withdrawn
 *
 * Several servers may share the folder. Whoever changes it holds an flock on models/.lock from
 * reading the versions until the change is made, so no number is given out twice. Each change takes
 * effect in one rename or unlink, so readers need no lock.
 *
 * A function that takes a job parks it, for the disk and until the lock is free or the job is
 * stopped. The others block, so a job calls them through td_job_block. Any thread. */
#pragma once

#include "compute/runtime/job.h"
#include "protocol/attr.h"
#include "server/models/catalog/version_list.h"
#include "server/models/data_folder.h"

typedef struct {
    td_data_folder *data;
    const char *name;
    td_arena *arena;
    td_error *error;

    /* The functions below bring it up to date, with a list in the arena. Its `last` never goes
     * down, so a number that the caller remembers stays used even if an operator has deleted its
     * file. */
    td_version_list versions;
    bool is_durable; /* set by a change: whether it will outlast a power cut */
} td_model_folder;

/* The names that have a folder, in the arena. */
TD_MUST_USE td_status td_model_folder_names(const td_data_folder *data, td_arena *arena,
                                            td_strings *names, td_error *error);

/* Only reads the versions. A name without a folder has none. */
TD_MUST_USE td_status td_model_folder_read(td_model_folder *folder);

/* Reads the versions, and removes what a killed server left behind. */
TD_MUST_USE td_status td_model_folder_recover(td_model_folder *folder);

/* Writes a file as the next version, and then removes those that --keep-versions does not keep. */
TD_MUST_USE td_status td_model_folder_add(td_job *job, td_model_folder *folder,
                                          const td_chunk *chunks, size_t count);

/* Withdraws one version, or all of them if `number` is 0. */
TD_MUST_USE td_status td_model_folder_withdraw(td_job *job, td_model_folder *folder,
                                               int64_t number);

typedef struct {
    char text[48];
} td_version_file;

/* Opens the folder, for the caller to close, and names the file that holds a version in it. */
TD_MUST_USE td_status td_model_folder_locate(const td_model_folder *folder, int64_t number,
                                             int *descriptor, td_version_file *file);
