/* Calls a request's handler, on whichever thread the scheduler has chosen. */
#pragma once

#include "server/rpc/request.h"

/* Checks the arguments against the method's row, gives the job the session's group and GPU stream,
 * and calls the handler. On success `request->reply` is the whole response. */
TD_MUST_USE td_status td_request_invoke(td_request *request);
