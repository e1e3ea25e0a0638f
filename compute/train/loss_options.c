#include "compute/train/loss_options.h"

#include "compute/exec/models/decoder_inputs.h"
#include "compute/train/decoder_feeds.h"

#include <float.h>
#include <string.h>

bool td_loss_is(const td_loss *loss, const char *kind) {
    return loss->kind && strcmp(loss->kind, kind) == 0;
}

static const td_port *find_output(const td_model *model, const char *name) {
    const td_port *outputs = td_model_outputs(model);
    for (size_t i = 0; i < td_model_graph(model)->ir.output_count; i++)
        if (strcmp(outputs[i].name, name) == 0)
            return &outputs[i];
    return NULL;
}

static td_status check_numbers(const td_loss *loss, td_error *error) {
    if (!(loss->label_smoothing >= 0 && loss->label_smoothing <= 1))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "'label_smoothing' must be from 0 to 1, not %g",
                       loss->label_smoothing);
    for (size_t i = 0; i < loss->weights.count; i++)
        if (!(loss->weights.items[i] >= 0 && loss->weights.items[i] <= FLT_MAX))
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "the weight of a class must be from 0 to %g, not %g", FLT_MAX,
                           loss->weights.items[i]);
    return TD_OK;
}

td_status td_complete_loss(const td_model *model, td_loss *loss, td_error *error) {
    const td_loaded_graph *graph = td_model_graph(model);
    bool is_next_token = td_loss_is(loss, "next_token");
    TD_TRY(check_numbers(loss, error));
    /* The tokens as they are would make targets of the padding too. */
    const td_port *tokens = is_next_token ? td_decoder_tokens(graph->desc) : NULL;
    if (!loss->target || (tokens && strcmp(loss->target, tokens->name) == 0))
        loss->target = is_next_token ? "labels" : "target";
    if (!loss->output && graph->ir.output_count == 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "loss: the graph has no outputs, so name one");
    if (!loss->output && is_next_token && find_output(model, TD_LOGITS))
        loss->output = TD_LOGITS;
    if (!loss->output)
        loss->output = td_model_outputs(model)[0].name;
    if (!td_map_get(&graph->names, loss->output))
        return TD_FAIL(error, TD_NOT_FOUND, "loss: the graph has no value '%s'", loss->output);
    return TD_OK;
}

static td_status remove_class_axis(const td_loss *loss, td_port *port, td_error *error) {
    int axis = 0;
    if (td_axis_resolve(loss->axis, port->shape.rank, &axis, error) != TD_OK) {
        td_error_prepend(error, "loss: the classes of '%s': ", loss->output);
        return TD_INVALID_ARGUMENT;
    }
    port->shape.rank--;
    for (; axis < port->shape.rank; axis++) {
        port->shape.sizes[axis] = port->shape.sizes[axis + 1];
        port->symbols[axis] = port->symbols[axis + 1];
    }
    port->symbols[axis] = NULL;
    return TD_OK;
}

td_status td_describe_target(const td_model *model, const td_loss *loss, td_port *port,
                             td_error *error) {
    bool is_next_token = td_loss_is(loss, "next_token");
    const td_port *tokens = is_next_token ? td_decoder_tokens(td_model_graph(model)->desc) : NULL;
    const td_port *like = tokens ? tokens : find_output(model, loss->output);
    *port = like ? *like : (td_port){0};
    port->name = loss->target;
    port->lod_level = 0;
    if (!is_next_token && (!td_loss_is(loss, "cross_entropy") || loss->soft_targets))
        return TD_OK;
    port->dtype = TD_INT64;
    return port->has_shape && !tokens ? remove_class_axis(loss, port, error) : TD_OK;
}
