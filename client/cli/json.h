/* Between JSON and the client's trees. */
#pragma once

#include "client/cli/cli.h"

/* Reads a JSON object, which messages call `what`. Within it, {"$file": PATH} stands for a file's
 * bytes and {"$npy": PATH} for its tensor. The tree lasts as long as `cli`. */
TD_MUST_USE td_status td_json_parse(td_cli *cli, const char *text, const char *what,
                                    tensord_value *value);

/* Writes to a file, or to standard output if `path` is NULL. A tensor is {dtype, shape, data}, with
 * a flat list. What JSON lacks is a string: "NaN", "Infinity", "-Infinity", the digits of an
 * integer past 63 bits, and bytes in Base64. */
TD_MUST_USE td_status td_json_write(td_cli *cli, const tensord_value *value, const char *path);
