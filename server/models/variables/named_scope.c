#include "server/models/variables/named_scope.h"

#include "compute/autograd/leaf.h"
#include "compute/train/optimizer_state.h"
#include "server/models/group/equalize.h"

bool td_named_scope_declares(const td_named_scope *in, const char *name) {
    if (!in->named)
        return false;
    const td_loaded_graph *graph = td_model_graph(in->named->model);
    const td_value *value = td_map_get(&graph->names, name);
    return value && !value->producer && value->id >= graph->ir.input_count;
}

static td_status check_replaces(const td_named_model *named, const char *name, const td_tensor *old,
                                const td_tensor *value, td_error *error) {
    if (named->trainer && !td_shape_equal(&old->shape, &value->shape))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the trainer's \"%.200s\" has shape %s, not %s",
                       name, td_shape_text(&old->shape).text, td_shape_text(&value->shape).text);
    if (old->dtype != value->dtype || old->kind != value->kind)
        return TD_FAIL(error, TD_INVALID_TYPE, "the graph's \"%.200s\" is %s %s, not %s %s", name,
                       td_kind_name(old->kind), td_dtype_name(old->dtype),
                       td_kind_name(value->kind), td_dtype_name(value->dtype));
    return TD_OK;
}

static td_status write_variable(td_job *job, td_scope *scope, const char *name, td_tensor *value,
                                bool is_trainable) {
    if (is_trainable)
        TD_TRY(td_scope_put_trainable(job, scope, name, value));
    else
        TD_TRY(td_scope_put(scope, name, value, &job->error));
    td_variable *variable = td_scope_find_local(scope, name);
    variable->is_overwritten = true;
    td_variable_written(variable);
    td_replica_note_write(job->group, variable);
    return TD_OK;
}

/* The master copy is made first, since nothing may fail after the write. */
static td_status write_with_master(td_job *job, const td_named_scope *in, const char *name,
                                   td_tensor *value, bool is_trainable, td_arena *arena) {
    td_variable *master = NULL;
    td_tensor *copy = NULL;
    if (in->named && in->named->trainer)
        TD_TRY(td_trainer_find_master(in->named->trainer, name, arena, &master, &job->error));
    if (master)
        TD_TRY(td_master_copy(job, value, NULL, &copy));
    td_status status = write_variable(job, in->scope, name, value, is_trainable);
    if (status == TD_OK && master) {
        td_variable_set(master, copy);
        td_replica_note_write(job->group, master);
    }
    td_tensor_release(copy);
    return status;
}

td_status td_named_scope_put(td_job *job, const td_named_scope *in, const char *name,
                             td_tensor *value, bool is_trainable, td_arena *arena) {
    bool reshapes = false;
    if (td_named_scope_declares(in, name)) {
        const td_tensor *old = td_scope_find_local(in->scope, name)->value;
        TD_TRY(check_replaces(in->named, name, old, value, &job->error));
        reshapes = !td_shape_equal(&old->shape, &value->shape);
    }
    td_tensor *on_device = NULL;
    if (td_resting_placement(job, value) == TD_ON_DEVICE)
        TD_TRY(td_tensor_convert(job, value, TD_PLAIN, TD_ON_DEVICE, &on_device));
    td_status status =
        write_with_master(job, in, name, on_device ? on_device : value, is_trainable, arena);
    td_tensor_release(on_device);
    TD_TRY(status);
    if (in->named)
        td_named_model_written(in->named);
    if (reshapes)
        td_model_forget_shapes(in->named->model);
    return TD_OK;
}
