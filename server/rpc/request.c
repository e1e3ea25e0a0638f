#include "server/rpc/request.h"

#include "compute/autograd/tape.h"
#include "protocol/msgpack/decode.h"
#include "protocol/msgpack/encode.h"
#include "server/net/connection.h"
#include "server/rpc/envelope.h"
#include "server/rpc/method.h"

#include <string.h>

typedef struct td_holding {
    struct td_holding *next;
    void *object;
    void (*release)(void *object);
} td_holding;

/* The server keeps the last request freed, which spares most of them an allocation. */
static td_request *take_uncharged(td_server *server, td_error *error) {
    td_request *spare = server->spare_request;
    if (!spare)
        return td_alloc(NULL, sizeof *spare, error);
    server->spare_request = NULL;
    ASAN_UNPOISON_MEMORY_REGION(spare, sizeof *spare);
    return spare;
}

/* One that its account refuses is still read, to be refused in its turn. */
static td_request *take_memory(td_connection *connection, td_account *account, td_error *error) {
    td_request *charged = NULL;
    if (connection->queue.length >= TD_FREE_REQUESTS)
        charged = td_alloc(account, sizeof *charged, error);
    return charged ? charged : take_uncharged(connection->server, error);
}

static void give_memory_back(td_server *server, td_request *request) {
    if (server->spare_request || td_block_account(request)) {
        td_free(request);
        return;
    }
    ASAN_POISON_MEMORY_REGION(request, sizeof *request);
    server->spare_request = request;
}

td_request *td_request_create(td_connection *connection, td_account *account, td_error *error) {
    td_request *request = take_memory(connection, account, error);
    if (!request)
        return NULL;
    memset(request, 0, offsetof(td_request, job));
    td_job_init(&request->job, connection->server->pool, NULL);
    request->connection = connection;
    request->account = td_account_retain(account);
    request->error = &request->job.error;
    request->arena = &request->message.arena;
    *request->arena =
        (td_arena){.account = account, .next = request->room, .room = sizeof request->room};
    return request;
}

static void release_holdings(td_request *request) {
    for (td_holding *holding = request->holdings; holding; holding = holding->next)
        holding->release(holding->object);
    request->holdings = NULL;
}

void td_request_destroy(td_request *request) {
    if (!request)
        return;
    release_holdings(request);
    td_message_clear(&request->message);
    td_account_release(request->account);
    give_memory_back(request->connection->server, request);
}

void td_request_bind(td_request *request, td_session *session) {
    request->session = td_session_retain(session);
    request->job.account = request->arena->account = session->account;
}

static td_status check_reply(const td_writer *reply) {
    TD_TRY(reply->status);
    if (reply->objects > TD_MAX_OBJECTS)
        return TD_FAIL(reply->error, TD_RESOURCE_EXHAUSTED,
                       "the reply would pass the limit message_objects (%zu)", TD_MAX_OBJECTS);
    return TD_OK;
}

/* A stream serves one job at a time, so a request that overlaps others has its own. */
TD_OUT_OF_LINE static td_status handle_on_device(td_request *request) {
    td_session *session = request->session;
    td_job *job = &request->job;
    if (request->on_loop)
        return td_request_defer(request);
    if (request->overlaps || !(job->stream = session->stream))
        TD_TRY(td_stream_open(job, session->device, session->tf32));
    if (!request->overlaps)
        session->stream = job->stream;
    td_status status = job->stream->module->check_health(request->error);
    if (status == TD_OK)
        status = request->method->handle(request);
    if (request->overlaps)
        td_stream_close(job->stream);
    job->stream = NULL;
    return status;
}

static bool needs_device(const td_request *request) {
    td_place_to_run where = request->method->where;
    return request->session && request->session->device != TD_NO_DEVICE && where != TD_ON_LOOP &&
           where != TD_AT_ONCE;
}

td_status td_request_invoke(td_request *request) {
    const td_method *method = request->method;
    td_writer *reply = &request->reply;
    TD_TRY(td_object_check_fields(request->arguments, method->arguments, method->name,
                                  request->error));
    *reply = (td_writer){.arena = request->arena, .error = request->error};
    td_nest response = td_write_response(reply, request->caller), result = td_write_map(reply);
    TD_TRY(reply->status);

    if (method->where != TD_AT_ONCE && request->session && !request->overlaps)
        request->job.group = request->session->group;
    td_status status = needs_device(request) ? handle_on_device(request) : method->handle(request);
    if (status == TD_OK) {
        td_write_end(reply, result);
        td_write_end(reply, response);
        status = reply->status;
    }
    /* Unless the reply points into them, they are best freed here, off the loop thread. */
    if (status != TD_OK || td_writer_piece_count(reply) == 1)
        release_holdings(request);
    return status;
}

td_status td_request_defer(td_request *request) {
    request->deferred = true;
    return TD_UNAVAILABLE;
}

td_status td_request_leave_loop(td_request *request) {
    if (request->on_loop)
        return td_request_defer(request);
    td_job_move_to_worker(&request->job);
    return TD_OK;
}

td_status td_request_will_declare(td_request *request, const char *name) {
    const td_scope *scope = request->session->variables;
    if (td_scope_is_slow_to_grow(scope, 1) && !td_scope_find_local(scope, name))
        return td_request_leave_loop(request);
    return TD_OK;
}

td_status td_request_hold(td_request *request, void *object, void (*release)(void *)) {
    td_holding *holding = td_arena_alloc(request->arena, 1, sizeof *holding, request->error);
    if (!holding) {
        release(object);
        return TD_RESOURCE_EXHAUSTED;
    }
    *holding = (td_holding){request->holdings, object, release};
    request->holdings = holding;
    return TD_OK;
}

static void release_tensor(void *tensor) {
    td_tensor_release(tensor);
}

td_status td_request_hold_tensor(td_request *request, td_tensor *tensor) {
    return td_request_hold(request, tensor, release_tensor);
}

td_status td_request_tensor(td_request *request, const td_object *object, td_tensor **tensor) {
    td_job *job = &request->job;
    td_literal literal;
    TD_TRY(td_decode_literal(object, request->arena, &literal, request->error));
    const td_object *data = td_object_get(object, "data");
    void *block = data && literal.kind == TD_DENSE ? td_object_block(data) : NULL;
    if (!block)
        return td_tensor_from_literal(job, &literal, tensor);
    TD_TRY(td_recharge(block, job->account, request->error));
    TD_TRY(
        td_tensor_adopt(job, literal.dtype, &literal.shape, block, (void *)literal.data, tensor));
    td_message_disown(block);
    return TD_OK;
}

td_status td_request_variable(td_request *request, const char *name, td_variable **variable) {
    if (!(*variable = td_scope_find(request->session->variables, name)))
        return TD_FAIL(request->error, TD_NOT_FOUND, "there is no variable \"%.200s\"", name);
    if (!td_variable_is_stale(*variable))
        return TD_OK;
    return request->on_loop ? td_request_defer(request)
                            : td_variable_refresh(&request->job, *variable);
}

td_status td_request_random(td_request *request, td_tensor **state) {
    const int64_t words[] = {request->session->seed, request->session->draws++};
    return td_tensor_from_data(&request->job, TD_INT64, &TD_SHAPE(2), words, state);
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
