/* By default a trainer trains the variables that the graph marks as parameters. One without a mark
 * is judged by its type and its uses. Where the marks say that this would not be the training that
 * the model's author meant, and the loss would show it, the default is refused. */
#include "compute/train/parameters.h"

#include "compute/train/influence.h"

#include <string.h>

enum { FIRST_STATISTIC = 3 }; /* among BatchNormalization's inputs */

static td_status find_fixed_use(td_job *job, const td_value *value, bool *found);

/* Follows an operand into the node's function or subgraphs. */
static td_status find_nested_use(td_job *job, td_use use, bool *found) {
    const td_node *node = use.node;
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++) {
        const td_loaded_graph *graph = td_graph_of(attr);
        if (!graph)
            continue;
        size_t first_capture = node->input_count + graph->first_capture;
        if (td_node_is(node, "Call") && use.position < graph->ir.input_count)
            TD_TRY(find_fixed_use(job, graph->ir.inputs[use.position], found));
        else if (use.position >= first_capture &&
                 use.position < first_capture + graph->capture_count)
            TD_TRY(find_fixed_use(job, graph->captures[use.position - first_capture], found));
    }
    return td_job_poll(job);
}

/* Whether anything reads the value as a running statistic or a size. */
static td_status find_fixed_use(td_job *job, const td_value *value, bool *found) {
    for (size_t i = 0; i < value->use_count && !*found; i++) {
        td_use use = value->uses[i];
        if (use.position < use.node->input_count)
            *found =
                (td_node_is(use.node, "BatchNormalization") && use.position >= FIRST_STATISTIC) ||
                (td_input_slot(use.node, use.position)->flags & TD_SIZING);
        TD_TRY(find_nested_use(job, use, found));
    }
    return TD_OK;
}

typedef enum { AVAILABLE, UPDATED, CHOSEN } variable_status;

static bool is_dense_float(const td_tensor *value) {
    return value->kind == TD_DENSE && td_dtype_in(value->dtype, TD_FLOATS);
}

static const td_tensor *value_of(const td_model *model, const td_value *variable) {
    return td_scope_find(td_model_variables(model), variable->name)->value;
}

/* NULL unless the graph has a variable of that name. */
static const td_value *find_variable(const td_model *model, const char *name) {
    return td_scope_find_local(td_model_variables(model), name)
               ? td_map_get(&td_model_graph(model)->names, name)
               : NULL;
}

/* Whether the mark is a reason to refuse the default: it is on a variable that may or may not be a
 * parameter and would get a gradient, or it says that the export lost something that the loss
 * needs. */
static bool spoils_training(const td_model *model, const td_mark *mark,
                            const td_influence *influences) {
    const td_value *variable = find_variable(model, mark->name);
    if (mark->kind == TD_MARK_UNKNOWN)
        return variable && is_dense_float(value_of(model, variable)) &&
               influences[variable->id] == TD_GETS_GRADIENT;
    if (mark->kind != TD_MARK_LOST)
        return false;
    const td_value *affected =
        mark->value ? td_map_get(&td_model_graph(model)->names, mark->value) : NULL;
    /* A value that should have been computed from a variable goes stale as that is trained, so it
     * is enough that it changes the loss. */
    return !affected || influences[affected->id] >= (variable ? TD_CHANGES_LOSS : TD_GETS_GRADIENT);
}

static const char *cause_of(const td_mark *mark) {
    if (mark->kind == TD_MARK_UNKNOWN)
        return "the model does not say whether this is a parameter or a buffer; name the "
               "variables to train in 'params'";
    return mark->cause ? mark->cause : "the graph lacks it";
}

/* Names the marks that spoil training for the same cause as the first. */
static td_status refuse_spoiled(const td_model *model, const td_mark *first,
                                const td_influence *influences, td_map *named, td_error *error) {
    enum { MOST_SHOWN = 8 };
    const td_graph_desc *desc = td_model_graph(model)->desc;
    td_error_set(error, "cannot train as the model's author would: ");
    for (const td_mark *mark = first; mark < desc->marks + desc->mark_count; mark++) {
        if (!spoils_training(model, mark, influences) ||
            strcmp(cause_of(mark), cause_of(first)) != 0 || td_map_get(named, mark->name))
            continue;
        if (named->count < MOST_SHOWN)
            td_error_append(error, "%s'%.150s'", mark == first ? "" : ", ", mark->name);
        TD_TRY(td_map_put(named, mark->name, (void *)mark, error));
    }
    if (named->count > MOST_SHOWN)
        td_error_append(error, " and %zu more", named->count - MOST_SHOWN);
    td_error_append(error, ": %s", cause_of(first));
    return TD_INVALID_ARGUMENT;
}

static td_status check_marks(td_job *job, const td_model *model, const char *loss_name,
                             td_arena *scratch) {
    const td_loaded_graph *graph = td_model_graph(model);
    const td_value *loss = td_map_get(&graph->names, loss_name);
    if (!loss) /* td_describe_trainer refuses it. */
        return TD_OK;
    td_influence *influences = NULL;
    TD_TRY(td_trace_influences(graph, loss, scratch, &influences, &job->error));

    /* What is lost comes first, since naming the parameters would not bring it back. */
    const td_mark *worst = NULL;
    for (size_t i = 0; i < graph->desc->mark_count; i++) {
        const td_mark *mark = &graph->desc->marks[i];
        if ((!worst || (mark->kind == TD_MARK_LOST && worst->kind != TD_MARK_LOST)) &&
            spoils_training(model, mark, influences))
            worst = mark;
    }
    if (!worst)
        return TD_OK;
    td_map named = {.account = job->account};
    td_status status = refuse_spoiled(model, worst, influences, &named, &job->error);
    td_map_clear(&named);
    return status;
}

static td_status choose_by_default(td_job *job, const td_model *model,
                                   const variable_status *statuses, td_arena *scratch,
                                   const char **names, size_t *count) {
    const td_loaded_graph *graph = td_model_graph(model);
    const td_mark **marks =
        td_arena_alloc(scratch, graph->ir.value_count, sizeof(void *), &job->error);
    if (!marks)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < graph->desc->mark_count; i++) {
        const td_mark *mark = &graph->desc->marks[i];
        const td_value *variable = find_variable(model, mark->name);
        if (variable && mark->kind <= TD_MARK_UNKNOWN)
            marks[variable->id] = mark;
    }
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_value *variable = graph->variables[i];
        const td_tensor *value = value_of(model, variable);
        const td_mark *mark = marks[variable->id];
        bool fixed = !is_dense_float(value) || statuses[variable->id] != AVAILABLE ||
                     (mark ? mark->kind != TD_MARK_PARAMETER : value->shape.rank == 0);
        if (!mark)
            TD_TRY(find_fixed_use(job, variable, &fixed));
        if (!fixed)
            names[(*count)++] = variable->name;
    }
    return TD_OK;
}

static td_status choose_by_name(const td_model *model, const char *name, variable_status *statuses,
                                td_error *error) {
    const td_variable *variable = td_scope_find_local(td_model_variables(model), name);
    const td_value *value = td_map_get(&td_model_graph(model)->names, name);
    if (!variable || !value)
        return TD_FAIL(error, TD_NOT_FOUND, "params: the graph has no variable '%s'", name);
    if (!is_dense_float(variable->value))
        return TD_FAIL(error, TD_INVALID_TYPE, "params: '%s' is %s %s, not a dense float", name,
                       td_kind_name(variable->value->kind), td_dtype_name(variable->value->dtype));
    if (statuses[value->id] != AVAILABLE)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "params: '%s' is %s", name,
                       statuses[value->id] == CHOSEN ? "repeated" : "updated by the graph itself");
    statuses[value->id] = CHOSEN;
    return TD_OK;
}

td_status td_choose_parameters(td_job *job, const td_model *model, td_strings wanted,
                               const char *loss, td_arena *arena, td_strings *parameters) {
    const td_loaded_graph *graph = td_model_graph(model);
    td_error *error = &job->error;
    size_t count = 0;
    variable_status *statuses =
        td_arena_alloc(arena, graph->ir.value_count, sizeof *statuses, error);
    const char **names = td_arena_alloc(arena, graph->variable_count, sizeof *names, error);
    if (!statuses || !names)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < graph->ir.update_count; i++)
        statuses[graph->ir.updates[i].target->id] = UPDATED;
    if (!wanted.items) {
        td_arena scratch = {.account = job->account};
        td_status status = check_marks(job, model, loss, &scratch);
        if (status == TD_OK)
            status = choose_by_default(job, model, statuses, &scratch, names, &count);
        td_arena_clear(&scratch);
        TD_TRY(status);
    }
    for (size_t i = 0; wanted.items && i < wanted.count; i++) {
        TD_TRY(choose_by_name(model, wanted.items[i], statuses, error));
        names[count++] = wanted.items[i];
    }
    if (count == 0)
        return TD_FAIL(
            error, TD_INVALID_ARGUMENT, "there is no parameter to train%s",
            wanted.items ? "" : "; a buffer, or a variable of rank 0, must be named in 'params'");
    for (size_t i = 0; i < count; i++) {
        names[i] = td_arena_string(arena, names[i], strlen(names[i]), error);
        if (!names[i])
            return TD_RESOURCE_EXHAUSTED;
    }
    *parameters = (td_strings){names, count};
    return TD_OK;
}
