/* What --quantize loses. */
#pragma once

#include "client/cli/cli.h"

/* Runs the model `source` with these arguments, and prints to stderr how far each output in
 * `result`, from another model's run with the same, is from its own. */
TD_MUST_USE td_status td_report_errors(td_cli *cli, const char *source, tensord_value feeds,
                                       tensord_value fetch, const tensord_value *result);
