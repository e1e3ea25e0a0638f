/* For methods that make a model by editing a copy of another's graph. */
#pragma once

#include "compute/draft/draft.h"
#include "server/rpc/request.h"

/* Edits the draft, finishes it into `*desc`, and writes the method's reply. */
typedef td_status (*td_draft_editor)(td_request *request, td_draft *draft, const void *options,
                                     const td_graph_desc **desc);

/* Edits a draft of the argument `graph`, and commits the result to the session as `name`. */
TD_MUST_USE td_status td_request_derive_model(td_request *request, td_draft_editor edit,
                                              const void *options);
