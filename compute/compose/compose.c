/* The client's graph is first loaded as it is, with an empty graph for each model. That checks it
 * as any other graph is checked, and so the flat description, which is made of it and of models
 * that were loaded before, can be trusted. */
#include "compute/compose/flatten.h"
#include "compute/compose/model_call.h"
#include "compute/graph/loader/load.h"
#include "compute/train/training_mode.h"

#include <string.h>

static td_status list_names(td_composition *composition, const td_binding *variables, size_t count,
                            td_strings *names) {
    const char **items =
        td_arena_alloc(&composition->arena, count, sizeof *items, composition->error);
    if (!items)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        items[i] = variables[i].name;
    *names = (td_strings){items, count};
    return TD_OK;
}

static td_status share_variables(td_composition *composition, td_callee *callee) {
    const td_model_function *given = callee->given;
    callee->variables = td_arena_alloc(&composition->arena, given->variable_count,
                                       sizeof *callee->variables, composition->error);
    if (!callee->variables)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < given->variable_count; i++) {
        td_binding shared = given->variables[i];
        TD_TRY(td_qualify(composition, callee, &shared.name));
        TD_TRY(td_list_append(composition, &composition->variables, &shared, sizeof shared));
        callee->variables[i].name = shared.name;
    }
    return TD_OK;
}

static td_status load_callee(td_composition *composition, td_callee *callee) {
    const td_model_function *given = callee->given;
    if (callee->name[0] == '\0' || strchr(callee->name, '@'))
        return TD_FAIL(composition->error, TD_INVALID_ARGUMENT,
                       "its name begins those of its variables, so it cannot be empty or have '@'");
    td_graph_desc desc = given->desc;
    if (!given->trainable)
        TD_TRY(td_desc_for_inference(&desc, &composition->arena, composition->error));
    td_load_options options = {.trusted = true};
    TD_TRY(list_names(composition, given->variables, given->variable_count, &options.variables));
    TD_TRY(td_graph_load(composition->job, &desc, &options, &callee->loaded));
    TD_TRY(share_variables(composition, callee));
    return td_map_put(&composition->callees_by_name, callee->name, callee, composition->error);
}

static td_status load_callees(td_composition *composition, const td_graph_desc *desc,
                              const td_model_function *models, size_t count) {
    composition->callees =
        td_arena_alloc(&composition->arena, count, sizeof(td_callee), composition->error);
    if (!composition->callees)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        td_callee *callee = &composition->callees[composition->callee_count++];
        *callee =
            (td_callee){.name = desc->functions[models[i].function].name, .given = &models[i]};
        td_status status = load_callee(composition, callee);
        if (status != TD_OK) {
            td_error_prepend(composition->error, "function '%.200s': ", callee->name);
            return status;
        }
    }
    return TD_OK;
}

/* The client's nodes may read the models' variables, and its own names must differ from those. */
static td_status load_client(td_composition *composition, const td_graph_desc *desc) {
    td_load_options options = {0};
    TD_TRY(list_names(composition, composition->variables.items, composition->variables.count,
                      &options.variables));
    TD_TRY(td_graph_load(composition->job, desc, &options, &composition->client));
    const td_function_desc *functions = composition->client.graph.desc->functions;
    for (size_t i = 0; i < composition->callee_count; i++) {
        td_callee *callee = &composition->callees[i];
        callee->placeholder = functions[callee->given->function].graph;
    }
    return TD_OK;
}

/* The client's marks come last, and so override those of the models. */
static td_status gather(td_composition *composition, const td_graph_desc *desc,
                        td_graph_desc *flat) {
    td_growing_list *updates = &composition->updates, *marks = &composition->marks;
    for (size_t i = 0; i < composition->callee_count; i++)
        TD_TRY(td_finish_model(composition, &composition->callees[i]));
    for (size_t i = 0; i < desc->update_count; i++)
        TD_TRY(td_list_append(composition, updates, &desc->updates[i], sizeof(td_update_desc)));
    for (size_t i = 0; i < desc->mark_count; i++)
        TD_TRY(td_list_append(composition, marks, &desc->marks[i], sizeof(td_mark)));
    *flat = *desc;
    flat->nodes = composition->nodes.items;
    flat->node_count = composition->nodes.count;
    flat->updates = updates->items;
    flat->update_count = updates->count;
    flat->marks = marks->items;
    flat->mark_count = marks->count;
    flat->function_count = 0;
    return TD_OK;
}

td_status td_compose(td_job *job, const td_graph_desc *desc, const td_model_function *models,
                     size_t model_count, td_composition **composition, td_graph_desc *flat,
                     td_model_options *options) {
    td_composition *made = td_alloc(job->account, sizeof *made, &job->error);
    *composition = made;
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    const td_map empty = {.account = job->account};
    *made = (td_composition){.job = job,
                             .error = &job->error,
                             .arena = {.account = job->account},
                             .callees_by_name = empty,
                             .call_counts = empty,
                             .name_counts = empty};
    TD_TRY(load_callees(made, desc, models, model_count));
    TD_TRY(load_client(made, desc));
    TD_TRY(td_flatten(made));
    TD_TRY(gather(made, desc, flat));
    options->trusted = true;
    options->variables = made->variables.items;
    options->variable_count = made->variables.count;
    return TD_OK;
}

void td_composition_destroy(td_composition *composition) {
    if (!composition)
        return;
    for (size_t i = 0; i < composition->callee_count; i++)
        td_loaded_root_clear(&composition->callees[i].loaded);
    td_loaded_root_clear(&composition->client);
    td_map_clear(&composition->callees_by_name);
    td_map_clear(&composition->call_counts);
    td_map_clear(&composition->name_counts);
    td_arena_clear(&composition->arena);
    td_free(composition);
}
