/* Decides which graph.run requests may overlap: those that ask for it with `ordered: false`, run a
 * published model, and use nothing of the session. Loop thread only. */
#pragma once

#include "server/rpc/request.h"

/* The method's `overlap`; see rpc/method.h. The arguments have not been checked yet. */
size_t td_graph_run_overlap(td_request *request);
