/* var.put, var.get, var.list and var.drop. */
#include "compute/autograd/leaf.h"
#include "compute/exec/eager.h"
#include "compute/train/optimizer_state.h"
#include "server/methods/support/named_scope.h"
#include "server/models/group/equalize.h"
#include "server/models/names.h"
#include "server/rpc/method.h"

#include <stdlib.h>

/* A value up to this size is quick to copy or free. */
#define SMALL_VALUE ((size_t)64 << 10)

static bool is_declared(const td_named_scope *in, const char *name) {
    const td_loaded_graph *graph = in->named ? td_model_graph(in->named->model) : NULL;
    const td_value *value = graph ? td_map_get(&graph->names, name) : NULL;
    return value && !value->producer && value->id >= graph->ir.input_count;
}

static bool is_slow_to_free(const td_variable *variable) {
    return variable && (variable->tracking || variable->value->kind == TD_ARRAY ||
                        td_tensor_bytes(variable->value) > SMALL_VALUE);
}

static td_status check_fits_graph(const td_named_scope *in, const char *name,
                                  const td_tensor *value, td_error *error) {
    const td_tensor *old = is_declared(in, name) ? td_scope_find(in->scope, name)->value : value;
    if (in->named && in->named->trainer && !td_shape_equal(&old->shape, &value->shape))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the trainer's \"%.200s\" has shape %s, not %s",
                       name, td_shape_text(&old->shape).text, td_shape_text(&value->shape).text);
    if (old->dtype == value->dtype && old->kind == value->kind)
        return TD_OK;
    return TD_FAIL(error, TD_INVALID_TYPE, "the graph's \"%.200s\" is %s %s, not %s %s", name,
                   td_kind_name(old->kind), td_dtype_name(old->dtype), td_kind_name(value->kind),
                   td_dtype_name(value->dtype));
}

/* The master copy of a trainer's half parameter, and the value that a write gives it. */
typedef struct {
    td_variable *variable; /* NULL if there is none */
    td_tensor *value;      /* held by the request */
} master_write;

static td_status prepare_master(td_request *request, const td_named_scope *in, const char *name,
                                td_tensor *weights, master_write *master) {
    if (!in->named || !in->named->trainer)
        return TD_OK;
    TD_TRY(td_trainer_find_master(in->named->trainer, name, request->arena, &master->variable,
                                  request->error));
    if (!master->variable)
        return TD_OK;
    TD_TRY(td_master_copy(&request->job, weights, NULL, &master->value));
    return td_request_hold_tensor(request, master->value);
}

static td_status var_put(td_request *request) {
    const char *name = td_get_string(request->arguments, "name", NULL);
    td_named_scope in;
    td_tensor *value = NULL;
    TD_TRY(td_check_new_name(name, request->error));
    TD_TRY(td_request_scope(request, true, &in));
    if (request->on_loop && is_slow_to_free(td_scope_find_local(in.scope, name)))
        return td_request_defer(request);
    TD_TRY(td_request_will_declare(request, name));
    TD_TRY(td_request_tensor(request, td_object_get(request->arguments, "value"), &value));
    TD_TRY(td_request_hold_tensor(request, value));
    TD_TRY(check_fits_graph(&in, name, value, request->error));
    if (td_resting_placement(&request->job, value) == TD_ON_DEVICE) {
        TD_TRY(td_tensor_convert(&request->job, value, TD_PLAIN, TD_ON_DEVICE, &value));
        TD_TRY(td_request_hold_tensor(request, value));
    }
    master_write master = {0};
    TD_TRY(prepare_master(request, &in, name, value, &master));
    bool reshapes = is_declared(&in, name) &&
                    !td_shape_equal(&td_scope_find(in.scope, name)->value->shape, &value->shape);
    TD_TRY(td_get_boolean(request->arguments, "requires_grad", false)
               ? td_scope_put_trainable(&request->job, in.scope, name, value)
               : td_scope_put(in.scope, name, value, request->error));
    td_variable *variable = td_scope_find_local(in.scope, name);
    td_variable_written(variable);
    td_replica_note_write(request->session->group, variable);
    if (master.variable) {
        td_variable_set(master.variable, master.value);
        td_replica_note_write(request->session->group, master.variable);
    }
    if (in.named)
        td_named_model_written(in.named);
    if (in.named && reshapes)
        td_model_forget_shapes(in.named->model);
    return TD_OK;
}

static int compare_ids(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

/* A place of `id` in the sorted list, the same each time; or the list's length. */
static int64_t place_of(int64_t id, td_ints sorted) {
    const int64_t *found = bsearch(&id, sorted.items, sorted.count, sizeof id, compare_ids);
    return found ? found - sorted.items : (int64_t)sorted.count;
}

/* Renumbers `ids` and a row-sparse value's rows to a height of `count` + 1, so that gathering them
 * takes no memory for the other rows. */
static td_status shorten(td_request *request, const td_tensor *value, int64_t *ids, size_t count,
                         td_tensor **shorter) {
    td_job *job = &request->job;
    for (size_t i = 0; i < count; i++)
        ids[i] += ids[i] < 0 && ids[i] >= -value->height ? value->height : 0;
    TD_TRY(td_rows_check((td_ints){ids, count}, value->height, request->error));
    int64_t *sorted = td_arena_copy(request->arena, ids, count, sizeof *ids, request->error);
    if (!sorted)
        return TD_RESOURCE_EXHAUSTED;
    qsort(sorted, count, sizeof *sorted, compare_ids);
    for (size_t i = 0; i < count; i++)
        ids[i] = place_of(ids[i], (td_ints){sorted, count});
    td_tensor *rows = NULL;
    TD_TRY(td_tensor_create(job, TD_INT64, &value->rows->shape, &rows));
    TD_TRY(td_request_hold_tensor(request, rows));
    for (int64_t i = 0; i < td_tensor_count(rows); i++)
        ((int64_t *)rows->data)[i] =
            place_of(td_tensor_int(value->rows, i), (td_ints){sorted, count});
    return td_tensor_row_sparse(job, rows, value, (int64_t)count + 1, shorter);
}

static td_status take_rows(td_request *request, const td_object *list, td_tensor **value) {
    td_job *job = &request->job;
    td_tensor *operands[2] = {NULL}, *rows = NULL;
    int64_t *ids = td_object_integers(list, request->arena, request->error);
    if (!ids)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = (*value)->kind == TD_ROW_SPARSE
                           ? shorten(request, *value, ids, list->count, &operands[0])
                           : td_tensor_unpack(job, *value, &operands[0]);
    if (status == TD_OK)
        status = td_tensor_from_data(job, TD_INT64, &TD_SHAPE(list->count), ids, &operands[1]);
    if (status == TD_OK)
        status = td_op_run(job, "Gather", NULL, operands, TD_COUNT_OF(operands), &rows);
    td_tensors_release(operands, TD_COUNT_OF(operands));
    TD_TRY(status);
    return td_request_hold_tensor(request, *value = rows);
}

static td_status var_get(td_request *request) {
    const char *name = td_get_string(request->arguments, "name", NULL);
    const td_object *rows = td_object_get(request->arguments, "rows");
    td_named_scope in;
    TD_TRY(td_request_scope(request, false, &in));
    td_variable *variable = td_scope_find(in.scope, name);
    TD_TRY(variable && in.named ? td_variable_refresh(&request->job, variable)
                                : td_request_variable(request, name, &variable));
    td_tensor *value = variable->value;
    if (request->on_loop && (rows || value->kind != TD_DENSE || !td_host_can_read(value)))
        return td_request_defer(request);
    if (rows)
        TD_TRY(take_rows(request, rows, &value));
    td_key(&request->reply, "value");
    return td_reply_tensor(request, value);
}

static td_status var_list(td_request *request) {
    td_named_scope in;
    TD_TRY(td_request_scope(request, false, &in));
    return td_reply_variables(request, in.scope);
}

static td_status var_drop(td_request *request) {
    const td_object *names = td_object_get(request->arguments, "names");
    td_named_scope in;
    TD_TRY(td_request_scope(request, true, &in));
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->items[i].bytes;
        if (request->on_loop && is_slow_to_free(td_scope_find_local(in.scope, name)))
            return td_request_defer(request);
        if (is_declared(&in, name))
            return TD_FAIL(request->error, TD_FAILED_PRECONDITION,
                           "the graph needs \"%.200s\"; graph.drop frees both", name);
    }
    for (size_t i = 0; i < names->count; i++) {
        td_variable_untrack(td_scope_find_local(in.scope, names->items[i].bytes));
        td_scope_drop(in.scope, names->items[i].bytes);
    }
    return TD_OK;
}

static const td_method methods[] = {
    {"var.put", var_put, TD_LOOP_FIRST,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"value", TD_FIELD_MAP, .required = true},
                   {"requires_grad", TD_FIELD_BOOLEAN},
                   {"scope", TD_FIELD_STRING}}},
    {"var.get", var_get, TD_LOOP_FIRST,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"scope", TD_FIELD_STRING},
                   {"rows", TD_FIELD_INTEGERS}}},
    {"var.list", var_list, TD_ON_POOL, .arguments = {{"scope", TD_FIELD_STRING}}},
    {"var.drop", var_drop, TD_LOOP_FIRST,
     .arguments = {{"names", TD_FIELD_STRINGS, .required = true}, {"scope", TD_FIELD_STRING}}},
};
TD_REGISTER_METHODS(methods);
