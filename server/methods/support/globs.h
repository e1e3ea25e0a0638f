/* Reads an argument that is a list of shell globs. */
#pragma once

#include "server/rpc/request.h"

/* The list is in the request's arena, and has no `items` if the argument is absent. */
TD_MUST_USE td_status td_request_globs(td_request *request, const char *argument,
                                       td_strings *globs);
