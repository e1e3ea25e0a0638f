/* The argument `scope`: it names a model whose variables are meant, in place of the session's. For
 * handlers, on their own thread. */
#pragma once

#include "server/models/variables/named_scope.h"
#include "server/rpc/request.h"

/* It refuses a published model if the request `writes`. On the loop thread, it defers a request
 * that names a model. */
TD_MUST_USE td_status td_request_scope(td_request *request, bool writes, td_named_scope *found);
