/* Turns a request's arguments into the tensors, variables and files that they stand for. Plain
 * values are read with td_get_string and the other getters of protocol/msgpack/object.h, which also
 * has the TD_FIELD_* types. For handlers, on their own thread. */
#pragma once

#include "protocol/base/file.h"
#include "server/rpc/request.h"

/* Decodes a value among the arguments. The caller owns the reference. Large data is taken from the
 * message rather than copied, so ask once for each object. */
TD_MUST_USE td_status td_request_tensor(td_request *request, const td_object *object,
                                        td_tensor **tensor);

/* Finds one of the session's variables, to read it. It may defer the request. */
TD_MUST_USE td_status td_request_variable(td_request *request, const char *name,
                                          td_variable **variable);

/* Call it before declaring a variable in the session. If the session has so many that adding this
 * one would be slow, it calls td_request_leave_loop. */
TD_MUST_USE td_status td_request_will_declare(td_request *request, const char *name);

/* An int64[2] state for one run's random numbers. The caller owns the reference. */
TD_MUST_USE td_status td_request_random(td_request *request, td_tensor **state);

/* The bytes of an argument that is either bytes, or `{upload: name}` of a finished upload. Declare
 * it as TD_FIELD_ANY. They are valid until the handler returns or consumes them. */
TD_MUST_USE td_status td_request_file(td_request *request, const td_object *object,
                                      const char *what, td_chunk *file);

/* Frees the upload that such an argument names, if it names one: call it on success. */
void td_request_consume_file(td_request *request, const td_object *object);
