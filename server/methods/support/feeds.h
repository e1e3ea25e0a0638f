/* The argument `feeds`, whose values are tensors or the names of the session's variables. For
 * handlers that are not on the loop thread. */
#pragma once

#include "compute/exec/models/model.h"
#include "server/rpc/request.h"

/* The list is in the request's arena, and the request holds the tensors. */
TD_MUST_USE td_status td_request_feeds(td_request *request, const td_feed **feeds, size_t *count);
