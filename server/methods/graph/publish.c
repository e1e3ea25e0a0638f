/* graph.publish and graph.unpublish. Their replies are written after the change, which is safe
 * because so short a reply fits into what the writer already has. */
#include "server/methods/support/session_models.h"
#include "server/models/catalog/catalog.h"
#include "server/rpc/method.h"

static td_status graph_publish(td_request *request) {
    const char *name = td_get_string(request->arguments, "name", NULL);
    td_batching batching;
    td_named_model *source = NULL;
    td_catalog_receipt receipt;
    TD_TRY(
        td_decode_batching(td_object_get(request->arguments, "batch"), &batching, request->error));
    TD_TRY(td_request_model(request, &source));
    TD_TRY(td_catalog_publish(&request->job, request->session->tenant->catalog, name, source,
                              batching, request->arena, &receipt));
    /* If the session has another model of that name, a run of the name has become ambiguous. */
    td_named_model *own = td_map_get(&request->session->graphs, name);
    if (own)
        own->hidden_version = own == source ? 0 : receipt.version;

    td_write_integer(td_key(&request->reply, "version"), receipt.version);
    td_reply_batch_obstacle(request, receipt.obstacle);
    if (!receipt.is_durable)
        td_write_boolean(td_key(&request->reply, "durable"), false);
    return TD_OK;
}

static td_status graph_unpublish(td_request *request) {
    td_catalog_receipt receipt;
    TD_TRY(request->reply.status);
    TD_TRY(td_catalog_unpublish(&request->job, request->session->tenant->catalog,
                                td_get_string(request->arguments, "name", NULL), &receipt));
    if (!receipt.is_durable)
        td_write_boolean(td_key(&request->reply, "durable"), false);
    return TD_OK;
}

static const td_method methods[] = {
    {"graph.publish", graph_publish, TD_ON_POOL,
     .arguments = {{"graph", TD_FIELD_STRING, .required = true},
                   {"name", TD_FIELD_STRING, .required = true},
                   {"batch", TD_FIELD_MAP}}},
    {"graph.unpublish", graph_unpublish, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true}}},
};
TD_REGISTER_METHODS(methods);
