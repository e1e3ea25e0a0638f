/* grad.backward, grad.accumulate, grad.zero, grad.hook and grad.unhook. How they work is in
 * compute/autograd/tape.h and leaf.h. */
#include "compute/autograd/graph_hook.h"
#include "compute/autograd/tape.h"
#include "server/methods/support/session_models.h"
#include "server/rpc/method.h"

#include <inttypes.h>
#include <string.h>

static td_status find_leaf(td_request *request, const char *name, td_leaf **leaf) {
    td_variable *variable = NULL;
    TD_TRY(td_request_variable(request, name, &variable));
    *leaf = td_leaf_of(variable);
    if (!*leaf)
        return TD_FAIL(request->error, TD_FAILED_PRECONDITION,
                       "'%s' is not trainable; put it with requires_grad: true", name);
    return TD_OK;
}

/* An argument that is a value, or the name of a variable. The caller owns the reference. */
static td_status read_value(td_request *request, const td_object *object, td_tensor **value) {
    if (!td_object_has_bytes(object))
        return td_request_tensor(request, object, value);
    td_variable *variable = NULL;
    TD_TRY(td_object_check(object, TD_FIELD_STRING, "a variable's name", request->error));
    TD_TRY(td_request_variable(request, object->bytes, &variable));
    *value = td_tensor_retain(variable->value);
    return TD_OK;
}

static td_status grad_backward(td_request *request) {
    const td_object *arguments = request->arguments, *given = td_object_get(arguments, "seed");
    td_variable *loss = NULL;
    td_tensor *seed = NULL;
    TD_TRY(td_request_variable(request, td_get_string(arguments, "loss", ""), &loss));
    TD_TRY(request->reply.status);
    if (given)
        TD_TRY(read_value(request, given, &seed));
    td_status status =
        td_backward(&request->job, loss, seed, td_get_boolean(arguments, "retain_graph", false));
    td_tensor_release(seed);
    return status;
}

static td_status reply_gradient(void *context, td_tensor *const *gradients) {
    td_request *request = context;
    td_key(&request->reply, "value");
    TD_TRY(td_reply_tensor(request, gradients[0]));
    return request->reply.status;
}

static td_status grad_accumulate(td_request *request) {
    td_leaf *leaf = NULL;
    td_tensor *gradient = NULL;
    TD_TRY(find_leaf(request, td_get_string(request->arguments, "name", ""), &leaf));
    TD_TRY(read_value(request, td_object_get(request->arguments, "value"), &gradient));
    td_delivery delivery = {.leaves = &leaf,
                            .gradients = &gradient,
                            .count = 1,
                            .taken = reply_gradient,
                            .context = request};
    td_status status = td_leaves_accumulate(&request->job, &delivery);
    td_tensor_release(gradient);
    return status;
}

typedef struct {
    td_variable **items;
    size_t count;
} variable_list;

static td_status list_scope(td_request *request, const td_scope *scope, variable_list *list) {
    return td_scope_list(scope, request->arena, &list->items, &list->count, request->error);
}

/* All the lists are made first, so that a failure zeroes nothing. */
static td_status zero_all(td_request *request) {
    const td_session *session = request->session;
    variable_list *lists =
        td_arena_alloc(request->arena, 1 + session->graphs.count, sizeof *lists, request->error);
    if (!lists)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(list_scope(request, session->variables, &lists[0]));
    size_t count = 1;
    const td_named_model *named = NULL;
    for (size_t at = 0; (named = td_map_next(&session->graphs, &at));)
        TD_TRY(list_scope(request, td_model_variables(named->model), &lists[count++]));
    for (const variable_list *list = lists; list < lists + count; list++)
        for (size_t i = 0; i < list->count; i++)
            td_total_zero(list->items[i]);
    return TD_OK;
}

static td_status grad_zero(td_request *request) {
    const td_object *names = td_object_get(request->arguments, "names");
    TD_TRY(request->reply.status);
    if (!names)
        return zero_all(request);
    td_leaf **leaves =
        td_arena_alloc(request->arena, names->count, sizeof(td_leaf *), request->error);
    if (!leaves)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < names->count; i++)
        TD_TRY(find_leaf(request, names->items[i].bytes, &leaves[i]));
    for (size_t i = 0; i < names->count; i++)
        td_leaf_zero(leaves[i]);
    return TD_OK;
}

static td_status read_hook(td_request *request, td_hook *hook) {
    const char *when = td_get_string(request->arguments, "when", "");
    bool incoming = strcmp(when, "incoming") == 0;
    if (!incoming && strcmp(when, "reduced") != 0)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "'when' is 'incoming' or 'reduced', not '%s'", when);
    *hook = (td_hook){.id = request->session->hooks_added + 1,
                      .when = incoming ? TD_INCOMING : TD_REDUCED,
                      .clear = td_get_boolean(request->arguments, "clear", false)};
    if (incoming && hook->clear)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "only a reduced hook can clear");
    return TD_OK;
}

static td_status grad_hook(td_request *request) {
    td_hook hook;
    td_leaf *leaf = NULL;
    td_named_model *named = NULL;
    TD_TRY(read_hook(request, &hook));
    TD_TRY(find_leaf(request, td_get_string(request->arguments, "name", ""), &leaf));
    TD_TRY(td_request_model(request, &named));
    if (named->trainer)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "a trainer cannot be a hook");
    td_write_integer(td_key(&request->reply, "hook"), hook.id);
    TD_TRY(request->reply.status);
    td_tensor *random = NULL;
    TD_TRY(td_request_random(request, &random));
    td_status status = td_leaf_add_graph_hook(&request->job, leaf, hook, named->model, random);
    td_tensor_release(random);
    if (status == TD_OK)
        request->session->hooks_added++;
    return status;
}

static td_status grad_unhook(td_request *request) {
    int64_t id = td_get_integer(request->arguments, "hook", 0);
    variable_list list;
    TD_TRY(list_scope(request, request->session->variables, &list));
    TD_TRY(request->reply.status);
    for (size_t i = 0; i < list.count; i++) {
        td_leaf *leaf = td_leaf_of(list.items[i]);
        if (leaf && td_leaf_remove_hook(leaf, id))
            return TD_OK;
    }
    return TD_FAIL(request->error, TD_NOT_FOUND, "there is no hook %" PRId64, id);
}

static const td_method methods[] = {
    {"grad.backward", grad_backward, TD_ON_POOL,
     .arguments = {{"loss", TD_FIELD_STRING, .required = true},
                   {"seed", TD_FIELD_ANY},
                   {"retain_graph", TD_FIELD_BOOLEAN}}},
    {"grad.accumulate", grad_accumulate, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"value", TD_FIELD_ANY, .required = true}}},
    {"grad.zero", grad_zero, TD_ON_POOL, .arguments = {{"names", TD_FIELD_STRINGS}}},
    {"grad.hook", grad_hook, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"graph", TD_FIELD_STRING, .required = true},
                   {"when", TD_FIELD_STRING, .required = true},
                   {"clear", TD_FIELD_BOOLEAN}}},
    {"grad.unhook", grad_unhook, TD_ON_POOL,
     .arguments = {{"hook", TD_FIELD_INTEGER, .required = true}}},
};
TD_REGISTER_METHODS(methods);
