/* The models of --model: ONNX files that the operator names, loaded before the server listens. */
#pragma once

#include "server/server.h"

/* Fills `server->preloaded`. Links are followed, since a model cache is made of them. */
TD_MUST_USE td_status td_preload_models(td_server *server, td_error *error);
void td_preloaded_clear(td_server *server);
