#include "server/models/named_model.h"

#include "compute/train/trainer.h"
#include "protocol/msgpack/encode.h"
#include "server/models/batcher.h"
#include "server/models/catalog.h"

#include <string.h>

td_status td_named_model_create(td_job *job, const char *name, td_model *model,
                                td_named_model **named) {
    size_t name_size = strlen(name) + 1;
    td_named_model *made = td_alloc(job->account, sizeof *made + name_size, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_named_model){.references = 1,
                             .name = memcpy(made + 1, name, name_size),
                             .model = td_model_retain(model)};
    *named = made;
    return TD_OK;
}

td_status td_named_model_build(td_job *job, const char *name, const td_graph_desc *desc,
                               const td_model_options *options, td_named_model **named) {
    td_model *model = NULL;
    TD_TRY(td_model_create(job, desc, options, &model));
    td_status status = td_named_model_create(job, name, model, named);
    td_model_release(model);
    return status;
}

void td_named_model_written(td_named_model *named) {
    td_model_forget_plans(named->model);
    named->replica.is_equal = named->replica.is_proved = false;
}

bool td_named_model_is_shared(const td_named_model *named, const td_request *request) {
    return request->overlaps || td_map_get(&request->session->graphs, named->name) != named;
}

td_named_model *td_named_model_retain(td_named_model *named) {
    if (named)
        named->references++;
    return named;
}

void td_named_model_release(td_named_model *named) {
    if (!named || --named->references > 0)
        return;
    td_batcher_destroy(named->batcher);
    td_trainer_destroy(named->trainer);
    td_model_release(named->model);
    td_free(named);
}

static void release_held(void *named) {
    td_named_model_release(named);
}

td_status td_named_model_find(td_request *request, const char *name, td_named_model **named) {
    td_session *session = request->session;
    *named = request->overlaps ? NULL : td_named_model_retain(td_map_get(&session->graphs, name));
    if (!*named)
        TD_TRY(td_catalog_find(&request->job, session->tenant->catalog, name, named));
    return td_request_hold(request, *named, release_held);
}

td_status td_named_model_install(td_request *request, td_named_model *named) {
    td_session *session = request->session;
    int64_t batch_size = 0;
    if (td_catalog_peek(session->tenant->catalog, named->name, &batch_size))
        td_write_boolean(td_key(&request->reply, "hides_published"), true);
    TD_TRY(request->reply.status);
    td_named_model *replaced = td_map_get(&session->graphs, named->name);
    if (!replaced)
        TD_TRY(td_map_reserve_shared(&session->graphs, 1, &session->graphs_lock, request->error));
    pthread_mutex_lock(&session->graphs_lock);
    td_status status = td_map_put(&session->graphs, named->name, named, request->error);
    pthread_mutex_unlock(&session->graphs_lock);
    if (status == TD_OK) {
        td_named_model_retain(named);
        td_named_model_release(replaced);
    }
    return status;
}

bool td_named_model_uninstall(td_session *session, const char *name) {
    pthread_mutex_lock(&session->graphs_lock);
    td_named_model *named = td_map_remove(&session->graphs, name);
    if (session->graphs.count == 0)
        td_map_clear(&session->graphs);
    pthread_mutex_unlock(&session->graphs_lock);
    bool existed = named != NULL;
    td_named_model_release(named);
    return existed;
}

td_status td_named_model_definition(td_request *request, const td_named_model *named,
                                    td_graph_desc *desc, td_model_options *options) {
    if (named->trainer)
        return td_trainer_inference_form(named->trainer, request->arena, desc, options,
                                         request->error);
    td_binding *bindings = NULL;
    size_t count = 0;
    TD_TRY(td_model_bindings(named->model, request->arena, &bindings, &count, request->error));
    *desc = *td_model_graph(named->model)->desc;
    *options = (td_model_options){.optimize = td_model_is_optimized(named->model),
                                  .variables = bindings,
                                  .variable_count = count};
    return TD_OK;
}

void td_reply_model_entries(td_request *request, const td_named_model *named) {
    td_writer *reply = &request->reply;
    const td_graph_desc *desc = td_model_graph(named->model)->desc;
    td_encode_ports(td_key(reply, "inputs"), desc->inputs, desc->input_count);
    const td_port *outputs =
        named->trainer ? td_trainer_loss(named->trainer) : td_model_outputs(named->model);
    td_encode_ports(td_key(reply, "outputs"), outputs, desc->output_count);
    if (named->trainer)
        td_write_integer(td_key(reply, "step"), td_trainer_step(named->trainer));
    if (named->version > 0)
        td_write_integer(td_key(reply, "version"), named->version);
    if (named->batcher)
        td_write_batching(td_key(reply, "batch"), td_batcher_settings(named->batcher));
}
