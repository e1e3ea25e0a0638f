#include "server/model.h"

#include "compute/train/trainer.h"
#include "protocol/msgpack/encode.h"
#include "server/batcher.h"
#include "server/catalog.h"

#include <string.h>

td_status td_model_create(td_job *job, const char *name, td_program *program, td_model **model) {
    size_t name_size = strlen(name) + 1;
    td_model *made = td_alloc(job->account, sizeof *made + name_size, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_model){.references = 1,
                       .name = memcpy(made + 1, name, name_size),
                       .program = td_program_retain(program)};
    *model = made;
    return TD_OK;
}

td_status td_model_build(td_job *job, const char *name, const td_graph_desc *desc,
                         const td_program_options *options, td_model **model) {
    td_program *program = NULL;
    TD_TRY(td_program_create(job, desc, options, &program));
    td_status status = td_model_create(job, name, program, model);
    td_program_release(program);
    return status;
}

void td_model_written(td_model *model) {
    td_program_forget_plans(model->program);
    model->replica.is_equal = model->replica.is_proved = false;
}

bool td_model_is_shared(const td_model *model, const td_request *request) {
    return request->overlaps || td_map_get(&request->session->graphs, model->name) != model;
}

td_model *td_model_retain(td_model *model) {
    if (model)
        model->references++;
    return model;
}

void td_model_release(td_model *model) {
    if (!model || --model->references > 0)
        return;
    td_batcher_destroy(model->batcher);
    td_trainer_destroy(model->trainer);
    td_program_release(model->program);
    td_free(model);
}

static void release_held(void *model) {
    td_model_release(model);
}

td_status td_model_find(td_request *request, const char *name, td_model **model) {
    td_session *session = request->session;
    *model = request->overlaps ? NULL : td_model_retain(td_map_get(&session->graphs, name));
    if (!*model)
        TD_TRY(td_catalog_find(&request->job, session->tenant->catalog, name, model));
    return td_request_hold(request, *model, release_held);
}

td_status td_model_install(td_request *request, td_model *model) {
    td_session *session = request->session;
    int64_t batch_size = 0;
    if (td_catalog_peek(session->tenant->catalog, model->name, &batch_size))
        td_write_boolean(td_key(&request->reply, "hides_published"), true);
    TD_TRY(request->reply.status);
    td_model *replaced = td_map_get(&session->graphs, model->name);
    if (!replaced)
        TD_TRY(td_map_reserve_shared(&session->graphs, 1, &session->graphs_lock, request->error));
    pthread_mutex_lock(&session->graphs_lock);
    td_status status = td_map_put(&session->graphs, model->name, model, request->error);
    pthread_mutex_unlock(&session->graphs_lock);
    if (status == TD_OK) {
        td_model_retain(model);
        td_model_release(replaced);
    }
    return status;
}

bool td_model_uninstall(td_session *session, const char *name) {
    pthread_mutex_lock(&session->graphs_lock);
    td_model *model = td_map_remove(&session->graphs, name);
    if (session->graphs.count == 0)
        td_map_clear(&session->graphs);
    pthread_mutex_unlock(&session->graphs_lock);
    bool existed = model != NULL;
    td_model_release(model);
    return existed;
}

td_status td_model_definition(td_request *request, const td_model *model, td_graph_desc *desc,
                              td_program_options *options) {
    if (model->trainer)
        return td_trainer_inference_form(model->trainer, request->arena, desc, options,
                                         request->error);
    td_binding *bindings = NULL;
    size_t count = 0;
    TD_TRY(td_program_bindings(model->program, request->arena, &bindings, &count, request->error));
    *desc = *td_program_graph(model->program)->desc;
    *options = (td_program_options){.optimize = td_program_is_optimized(model->program),
                                    .variables = bindings,
                                    .variable_count = count};
    return TD_OK;
}

void td_reply_model_entries(td_request *request, const td_model *model) {
    td_writer *reply = &request->reply;
    const td_graph_desc *desc = td_program_graph(model->program)->desc;
    td_encode_ports(td_key(reply, "inputs"), desc->inputs, desc->input_count);
    const td_port *outputs =
        model->trainer ? td_trainer_loss(model->trainer) : td_program_outputs(model->program);
    td_encode_ports(td_key(reply, "outputs"), outputs, desc->output_count);
    if (model->trainer)
        td_write_integer(td_key(reply, "step"), td_trainer_step(model->trainer));
    if (model->version > 0)
        td_write_integer(td_key(reply, "version"), model->version);
    if (model->batcher)
        td_write_batching(td_key(reply, "batch"), td_batcher_settings(model->batcher));
}
