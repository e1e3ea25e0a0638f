/* Files that a client sends in pieces, since one message holds 4 GiB at most and cannot be
 * cancelled halfway. They belong to a session's contents. */
#pragma once

#include "server/rpc/request.h"

/* The bytes of an argument that is either bytes, or `{upload: name}` of a finished upload. Declare
 * it as TD_FIELD_ANY. They are valid until the handler returns or consumes them. */
TD_MUST_USE td_status td_request_file(td_request *request, const td_object *object,
                                      const char *what, td_chunk *file);

/* Frees the upload that such an argument names, if it names one: call it on success. */
void td_request_consume_file(td_request *request, const td_object *object);

/* Frees all of a session's. */
void td_uploads_clear(td_session *session);
