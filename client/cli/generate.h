/* Streams a generation, for the commands generate and bench. Any thread, with a client of its own.
 */
#pragma once

#include "client/cli/cli.h"

/* Takes the result of one generate.read, and says whether to go on. */
typedef bool td_token_receiver(const tensord_value *reading, void *context);

/* Calls generate.start with `arguments`, and reads to the end. If `receive` declines, or after
 * Ctrl-C, it stops the generation, which is no failure. */
TD_MUST_USE td_status td_stream_generation(tensord_client *client, tensord_value arguments,
                                           td_token_receiver *receive, void *context,
                                           td_error *error);
