#include "compute/generate/decoder/signature.h"

#include "compute/exec/models/feeds.h"

#include <string.h>

static bool has_output(const td_graph_desc *desc, const char *name) {
    for (size_t i = 0; i < desc->output_count; i++)
        if (strcmp(desc->outputs[i].name, name) == 0)
            return true;
    return false;
}

static td_status refuse(td_error *error, const char *lack, const char *name) {
    return TD_FAIL(error, TD_INVALID_ARGUMENT, "the graph is not a decoder: it has no %s '%s'",
                   lack, name);
}

static td_status read_input(td_model *model, td_arena *arena, td_decoder_input *input,
                            td_error *error) {
    const td_port *port = input->port;
    input->role = td_role_of_input(port->name);
    if (input->role != TD_PAST && input->role != TD_ENCODER_PAST)
        return TD_OK;
    input->present = td_present_of(port->name, arena, error);
    if (!input->present)
        return TD_RESOURCE_EXHAUSTED;
    if (!td_map_get(&td_model_graph(model)->names, input->present)) {
        if (input->role == TD_PAST)
            return refuse(error, "output", input->present);
        input->role = TD_FED; /* The decoder never computes its encoder's keys and values. */
    } else if (!port->has_shape || port->dtype == TD_NO_DTYPE) {
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "input '%s' must declare its dtype and shape",
                       port->name);
    }
    return TD_OK;
}

static const td_port *port_for(const td_signature *signature, td_input_role role) {
    for (size_t i = 0; i < signature->input_count; i++)
        if (signature->inputs[i].role == role)
            return signature->inputs[i].port;
    return NULL;
}

td_status td_signature_read(td_model *model, td_arena *arena, td_signature *signature,
                            td_error *error) {
    const td_graph_desc *desc = td_model_graph(model)->desc;
    *signature = (td_signature){
        .model = model,
        .inputs = td_arena_alloc(arena, desc->input_count, sizeof(td_decoder_input), error),
        .input_count = desc->input_count};
    if (!signature->inputs)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < desc->input_count; i++) {
        signature->inputs[i].port = &desc->inputs[i];
        TD_TRY(read_input(model, arena, &signature->inputs[i], error));
    }
    const td_port *ids = port_for(signature, TD_TOKEN_IDS);
    if (!ids)
        return refuse(error, "input", "input_ids");
    if (!has_output(desc, TD_LOGITS))
        return refuse(error, "output", TD_LOGITS);
    if (!port_for(signature, TD_PAST))
        return refuse(error, "cache, such as an input", TD_PAST_PREFIX "0.key");
    if (desc->update_count > 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a decoder must not update its variables");

    /* The branch for a past is often traced for one token alone, whatever its shapes declare. */
    signature->has_first_run = port_for(signature, TD_USES_CACHE) != NULL;
    const bool takes_one = ids->has_shape && ids->shape.rank == 2 && ids->shape.sizes[1] == 1;
    signature->longest_run = takes_one || signature->has_first_run ? 1 : INT64_MAX;
    return TD_OK;
}

/* A batch of encodings would broadcast against the one sequence, and give many rows of logits. */
static td_status check_one_sequence(const td_decoder_input *input, const td_tensor *tensor,
                                    td_error *error) {
    const char *name = input->port->name;
    const bool is_encoders = input->present || strncmp(name, "encoder_", strlen("encoder_")) == 0;
    if (is_encoders && tensor->shape.rank > 1 && tensor->shape.sizes[0] != 1)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "input '%s' has the shape %s, but a generation takes a batch of one", name,
                       td_shape_text(&tensor->shape).text);
    return TD_OK;
}

td_status td_signature_match_feeds(const td_signature *signature, const td_feed *feeds,
                                   size_t count, td_tensor **by_input, td_error *error) {
    const td_loaded_graph *graph = td_model_graph(signature->model);
    for (size_t i = 0; i < count; i++) {
        const td_value *value = td_map_get(&graph->names, feeds[i].name);
        if (!value || value->id >= signature->input_count)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "the graph has no input '%s'",
                           feeds[i].name);
        const td_decoder_input *input = &signature->inputs[value->id];
        if (input->role != TD_FED)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "input '%s' cannot be fed, since generation gives it its values",
                           feeds[i].name);
        td_tensor *tensor = feeds[i].variable ? feeds[i].variable->value : feeds[i].value;
        if (tensor->kind != TD_DENSE)
            return TD_FAIL(error, TD_INVALID_TYPE, "input '%s' must be dense", feeds[i].name);
        TD_TRY(td_check_feed(input->port, tensor, error));
        TD_TRY(check_one_sequence(input, tensor, error));
        by_input[value->id] = tensor;
    }
    for (size_t i = 0; i < signature->input_count; i++)
        if (signature->inputs[i].role == TD_FED && !by_input[i])
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "feeds must give the decoder's input '%s'",
                           signature->inputs[i].port->name);
    return TD_OK;
}

td_value *td_decoder_variable(td_builder *builder, const td_signature *signature,
                              const char *name) {
    const td_variable *variable = td_scope_find(td_model_variables(signature->model), name);
    if (!variable)
        td_build_fail(builder, TD_NOT_FOUND, "the graph's variable '%s' was dropped", name);
    return td_constant(builder, variable->value);
}

/* One sequence's list of so many items, in the rank that the port declares. */
static td_shape list_shape(const td_port *port, int64_t length) {
    return port->has_shape && port->shape.rank == 1 ? TD_SHAPE(length) : TD_SHAPE(1, length);
}

static td_shape input_shape(const td_decoder_input *input, td_token_span tokens) {
    if (input->role == TD_TOKEN_IDS || input->role == TD_POSITIONS)
        return list_shape(input->port, tokens.count);
    if (input->role == TD_ATTENTION_MASK)
        return list_shape(input->port, tokens.first + tokens.count);
    return input->window_shape.rank > 0 ? input->window_shape : td_starting_shape(input->port, 1);
}

static int64_t input_element(td_input_role role, td_token_span tokens, int64_t index) {
    switch (role) {
    case TD_TOKEN_IDS:
        return tokens.ids[index];
    case TD_POSITIONS:
        return tokens.first + index;
    case TD_USES_CACHE:
        return tokens.first > 0;
    default:
        return role == TD_ATTENTION_MASK || role == TD_LOGITS_TO_KEEP;
    }
}

td_status td_make_decoder_input(td_job *job, const td_decoder_input *input, td_token_span tokens,
                                td_tensor **tensor) {
    td_dtype dtype = TD_NO_DTYPE;
    TD_TRY(td_made_up_dtype(input->port, &dtype, &job->error));
    const td_shape shape = input_shape(input, tokens);
    TD_TRY(td_tensor_create(job, dtype, &shape, tensor));
    char *to = (*tensor)->data;
    if (input->window_shape.rank > 0 && input->role == TD_PAST) {
        memset(to, 0, td_tensor_bytes(*tensor));
        return TD_OK;
    }
    for (int64_t i = 0; i < td_shape_count(&shape); i++, to += td_dtype_size(dtype)) {
        const int64_t element = input_element(input->role, tokens, i);
        td_convert(to, dtype, &element, TD_INT64, 1);
    }
    return TD_OK;
}
