/* A run's step times, in the Trace Event Format that Perfetto opens. For handlers. */
#pragma once

#include "compute/exec/models/model.h"
#include "protocol/msgpack/writer.h"

/* Writes the entry `profile` of an open map. The run has committed by then, so this cannot fail the
 * reply: without the memory for it, the entry is left out. */
void td_reply_profile(td_writer *reply, const td_profile *profile);
