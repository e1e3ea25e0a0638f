/* Writes tensors and variables into a request's reply. Plain values are written with
 * protocol/msgpack/writer.h. For handlers, on their own thread. */
#pragma once

#include "server/rpc/request.h"

/* Writes a value, whose elements are held until they are sent. */
TD_MUST_USE td_status td_reply_tensor(td_request *request, td_tensor *tensor);

/* Writes `dtype`, `shape` and what else a value's kind has, as entries of an open map. */
void td_reply_type_entries(td_request *request, const td_tensor *tensor);

/* Writes the entry `variables`: the name and type of each in the scope. */
TD_MUST_USE td_status td_reply_variables(td_request *request, const td_scope *scope);
