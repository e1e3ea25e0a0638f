#include "server/rpc/reply.h"

#include "compute/autograd/tape.h"
#include "protocol/msgpack/encode.h"

static td_status check_reply(const td_writer *reply) {
    TD_TRY(reply->status);
    if (reply->objects > TD_MAX_OBJECTS)
        return TD_FAIL(reply->error, TD_RESOURCE_EXHAUSTED,
                       "the reply would pass the limit message_objects (%zu)", TD_MAX_OBJECTS);
    return TD_OK;
}

td_status td_reply_tensor(td_request *request, td_tensor *tensor) {
    td_literal literal;
    td_tensor *held = NULL;
    TD_TRY(td_tensor_to_literal(&request->job, tensor, request->arena, &literal, &held));
    TD_TRY(td_request_hold_tensor(request, held));
    td_encode_literal(&request->reply, &literal);
    return check_reply(&request->reply);
}

void td_reply_type_entries(td_request *request, const td_tensor *tensor) {
    td_writer *reply = &request->reply;
    if (tensor->dtype != TD_NO_DTYPE)
        td_write_string(td_key(reply, "dtype"), td_dtype_name(tensor->dtype));
    if (tensor->kind != TD_DENSE)
        td_write_string(td_key(reply, "kind"), td_kind_name(tensor->kind));
    if (tensor->kind == TD_ARRAY)
        td_write_unsigned(td_key(reply, "length"), tensor->item_count);
    else
        td_write_integers(td_key(reply, "shape"), tensor->shape.sizes, (size_t)tensor->shape.rank);
    if (tensor->kind == TD_ROW_SPARSE)
        td_write_integer(td_key(reply, "height"), tensor->height);
    if (tensor->kind == TD_RAGGED)
        td_write_integer(td_key(reply, "lod_level"), tensor->levels);
}

td_status td_reply_variables(td_request *request, const td_scope *scope) {
    td_writer *reply = &request->reply;
    td_variable **variables = NULL;
    size_t count = 0;
    TD_TRY(td_scope_list(scope, request->arena, &variables, &count, request->error));
    td_nest list = td_write_list(td_key(reply, "variables"));
    for (size_t i = 0; i < count; i++) {
        TD_TRY(td_variable_refresh(&request->job, variables[i]));
        td_nest map = td_write_map(reply);
        td_write_string(td_key(reply, "name"), variables[i]->name);
        td_reply_type_entries(request, variables[i]->value);
        if (td_variable_requires_gradient(variables[i]))
            td_write_boolean(td_key(reply, "requires_grad"), true);
        td_write_end(reply, map);
    }
    td_write_end(reply, list);
    return check_reply(reply);
}
