/* For graph.load of a graph in the protocol's own form, whose functions may be models. */
#pragma once

#include "server/models/named_model.h"
#include "server/rpc/request.h"

/* Decodes the graph into the arena, and makes a model of it. */
TD_MUST_USE td_status td_request_build_graph(td_request *request, const td_object *graph,
                                             const char *name, td_model_options options,
                                             td_arena *arena, td_named_model **named);
