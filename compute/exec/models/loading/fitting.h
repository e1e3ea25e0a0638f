/* Looks for sizes that a graph takes, when it refuses the made-up ones. A file may leave free what
 * only one value suits, such as the width of a decoder's cache, or the length of its mask. Without
 * a probe that succeeds, its weights could not be packed in place, and would be held twice. */
#pragma once

#include "compute/exec/models/loading/probe.h"

/* `probe` has failed. If such sizes are found, it runs again with them, and keeps them in `arena`.
 * Finding none is no error. */
TD_MUST_USE td_status td_probe_refit(td_job *job, td_probe *probe, td_arena *arena);
