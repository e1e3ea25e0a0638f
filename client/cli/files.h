/* The user's files. What is read lasts as long as the td_cli, and every message names the path. */
#pragma once

#include "client/cli/cli.h"
#include "protocol/base/file.h"

/* The status and message for `errno`. */
TD_MUST_USE td_status td_file_failure(td_cli *cli, const char *path);

/* A file is mapped; a pipe, or "-" for standard input, is read to its end. Links are followed. */
TD_MUST_USE td_status td_read_bytes(td_cli *cli, const char *path, td_chunk *content);

/* The same as a string, less a byte order mark. */
TD_MUST_USE td_status td_read_text(td_cli *cli, const char *path, const char **text);

/* Reads an .npy file. Unless `dtype` is 0, the elements are converted to it: integers if they fit,
 * and otherwise only where NumPy calls the cast same_kind. */
TD_MUST_USE td_status td_read_npy(td_cli *cli, const char *path, tensord_dtype dtype,
                                  tensord_tensor *tensor);

/* Fails as td_write_chunks would fail to open `path`, but leaves it as it is. */
TD_MUST_USE td_status td_check_writable(td_cli *cli, const char *path);

TD_MUST_USE td_status td_write_chunks(td_cli *cli, const char *path, const td_chunk *chunks,
                                      size_t count);

/* NumPy lacks bfloat16 and 4-bit integers, which are written as float32 and as bytes. */
TD_MUST_USE td_status td_write_npy(td_cli *cli, const char *path, const tensord_tensor *tensor);

/* As `mkdir -p` does. */
TD_MUST_USE td_status td_make_folders(td_cli *cli, const char *path);
