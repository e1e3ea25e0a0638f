/* By default a trainer trains the variables that the graph marks as parameters. One without a mark
 * is judged by its type and its uses. Where the marks say that this would not be the training that
 * the model's author meant, and the loss would show it, the default is refused. */
#include "compute/train/parameters.h"

#include "compute/train/influence.h"
#include "protocol/base/glob.h"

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

/* How readily a variable is trained. Each includes those before it. */
typedef enum { ONLY_BY_NAME, BY_GLOB, BY_DEFAULT } eligibility;

/* Its lists by value id are in `scratch`. */
typedef struct {
    td_job *job;
    const td_model *model;
    td_arena scratch;
    bool *is_updated, *is_named, *is_chosen;
    eligibility *eligibilities; /* NULL until they are needed */
    const char **names;         /* of those chosen */
    size_t count, glob_count;
} parameter_choice;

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

static td_status judge_variable(const parameter_choice *choice, const td_value *variable,
                                const td_mark *mark, eligibility *verdict) {
    const td_tensor *value = value_of(choice->model, variable);
    bool is_parameter = mark && mark->kind == TD_MARK_PARAMETER;
    bool is_fixed = !is_dense_float(value) || choice->is_updated[variable->id] ||
                    (mark && (mark->kind == TD_MARK_CONSTANT || (!is_parameter && mark->value)));
    if (!is_parameter)
        TD_TRY(find_fixed_use(choice->job, variable, &is_fixed));
    if (is_fixed)
        *verdict = ONLY_BY_NAME;
    else
        *verdict = is_parameter || (!mark && value->shape.rank > 0) ? BY_DEFAULT : BY_GLOB;
    return TD_OK;
}

static td_status judge_variables(parameter_choice *choice) {
    if (choice->eligibilities)
        return TD_OK;
    const td_loaded_graph *graph = td_model_graph(choice->model);
    td_error *error = &choice->job->error;
    const td_mark **marks =
        td_arena_alloc(&choice->scratch, graph->ir.value_count, sizeof(void *), error);
    choice->eligibilities =
        td_arena_alloc(&choice->scratch, graph->ir.value_count, sizeof(eligibility), error);
    if (!marks || !choice->eligibilities)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < graph->desc->mark_count; i++) {
        const td_mark *mark = &graph->desc->marks[i];
        const td_value *variable = find_variable(choice->model, mark->name);
        if (variable && td_mark_says_role(mark->kind))
            marks[variable->id] = mark;
    }
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_value *variable = graph->variables[i];
        if (find_variable(choice->model, variable->name))
            TD_TRY(judge_variable(choice, variable, marks[variable->id],
                                  &choice->eligibilities[variable->id]));
    }
    return TD_OK;
}

static void choose(parameter_choice *choice, const td_value *variable) {
    if (!choice->is_chosen[variable->id])
        choice->names[choice->count++] = variable->name;
    choice->is_chosen[variable->id] = true;
}

/* Chooses the variables of that eligibility which the glob matches, and says whether there were
 * any. */
static td_status choose_matches(parameter_choice *choice, const char *glob, eligibility wanted,
                                bool *found) {
    const td_loaded_graph *graph = td_model_graph(choice->model);
    TD_TRY(judge_variables(choice));
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_value *variable = graph->variables[i];
        if (choice->eligibilities[variable->id] == wanted &&
            td_glob_matches(glob, variable->name)) {
            choose(choice, variable);
            *found = true;
        }
        TD_TRY(td_job_poll(choice->job));
    }
    return TD_OK;
}

/* "encoder.*" must not take that module's buffers or frozen weights. But where all are frozen, as
 * under adapters, "*norm.weight" can only mean those. */
static td_status choose_by_glob(parameter_choice *choice, const char *glob) {
    td_error *error = &choice->job->error;
    if (++choice->glob_count > TD_MOST_GLOBS)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "params: there are more than %d globs",
                       TD_MOST_GLOBS);
    bool found = false;
    TD_TRY(choose_matches(choice, glob, BY_DEFAULT, &found));
    if (!found)
        TD_TRY(choose_matches(choice, glob, BY_GLOB, &found));
    if (!found)
        return TD_FAIL(error, TD_NOT_FOUND,
                       "params: the graph has no variable '%.200s', and no float weight matches it",
                       glob);
    return TD_OK;
}

static td_status choose_once(parameter_choice *choice, const td_value *variable) {
    td_error *error = &choice->job->error;
    if (choice->is_named[variable->id] || choice->is_updated[variable->id])
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "params: '%s' is %s", variable->name,
                       choice->is_named[variable->id] ? "repeated" : "updated by the graph itself");
    choice->is_named[variable->id] = true;
    choose(choice, variable);
    return TD_OK;
}

static td_status choose_by_name(parameter_choice *choice, const td_value *variable) {
    const td_tensor *value = value_of(choice->model, variable);
    if (!is_dense_float(value))
        return TD_FAIL(&choice->job->error, TD_INVALID_TYPE,
                       "params: '%s' is %s %s, not a dense float", variable->name,
                       td_kind_name(value->kind), td_dtype_name(value->dtype));
    return choose_once(choice, variable);
}

const td_port *td_input_named(const td_model *model, const char *name) {
    const td_loaded_graph *graph = td_model_graph(model);
    const td_value *value = td_map_get(&graph->names, name);
    return value && value->id < graph->ir.input_count ? &graph->desc->inputs[value->id] : NULL;
}

static bool has_fixed_shape(const td_port *port) {
    bool is_fixed = port->has_shape && !port->loose && !port->is_array && port->lod_level == 0;
    for (int axis = 0; axis < port->shape.rank; axis++)
        is_fixed &= port->shape.sizes[axis] != TD_FREE_SIZE;
    return is_fixed;
}

/* Its state is made from its declaration. A half would need a master copy, which would go stale
 * whenever the client wrote the variable that feeds it. */
static td_status choose_input(parameter_choice *choice, const td_port *port) {
    td_error *error = &choice->job->error;
    const td_value *input = td_map_get(&td_model_graph(choice->model)->names, port->name);
    if (!has_fixed_shape(port) || (port->dtype != TD_FLOAT32 && port->dtype != TD_FLOAT64))
        return TD_FAIL(error, TD_INVALID_TYPE,
                       "params: the input '%s' must be dense, of a fixed shape, and float32 or "
                       "float64",
                       port->name);
    TD_TRY(td_shape_check(&port->shape, error));
    return choose_once(choice, input);
}

static td_status choose_by_default(parameter_choice *choice, const char *loss) {
    bool found = false;
    TD_TRY(check_marks(choice->job, choice->model, loss, &choice->scratch));
    return choose_matches(choice, "*", BY_DEFAULT, &found);
}

static td_status choose_all(parameter_choice *choice, td_strings wanted, const char *loss) {
    const td_loaded_graph *graph = td_model_graph(choice->model);
    size_t values = graph->ir.value_count;
    choice->is_updated =
        td_arena_alloc(&choice->scratch, 3 * values, sizeof(bool), &choice->job->error);
    if (!choice->is_updated)
        return TD_RESOURCE_EXHAUSTED;
    choice->is_named = choice->is_updated + values;
    choice->is_chosen = choice->is_named + values;
    for (size_t i = 0; i < graph->ir.update_count; i++)
        choice->is_updated[graph->ir.updates[i].target->id] = true;
    if (!wanted.items)
        return choose_by_default(choice, loss);
    for (size_t i = 0; i < wanted.count; i++) {
        const td_value *variable = find_variable(choice->model, wanted.items[i]);
        const td_port *input = td_input_named(choice->model, wanted.items[i]);
        if (variable)
            TD_TRY(choose_by_name(choice, variable));
        else if (input)
            TD_TRY(choose_input(choice, input));
        else
            TD_TRY(choose_by_glob(choice, wanted.items[i]));
    }
    return TD_OK;
}

td_status td_choose_parameters(td_job *job, const td_model *model, td_strings wanted,
                               const char *loss, td_arena *arena, td_strings *parameters) {
    td_error *error = &job->error;
    const td_loaded_graph *graph = td_model_graph(model);
    const char **names =
        td_arena_alloc(arena, graph->variable_count + graph->ir.input_count, sizeof *names, error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    parameter_choice made = {
        .job = job, .model = model, .scratch = {.account = job->account}, .names = names};
    td_status status = choose_all(&made, wanted, loss);
    td_arena_clear(&made.scratch);
    TD_TRY(status);
    if (made.count == 0)
        return TD_FAIL(
            error, TD_INVALID_ARGUMENT, "there is no parameter to train%s",
            wanted.items ? "" : "; a buffer, or a variable of rank 0, must be named in 'params'");
    for (size_t i = 0; i < made.count; i++) {
        names[i] = td_arena_string(arena, names[i], strlen(names[i]), error);
        if (!names[i])
            return TD_RESOURCE_EXHAUSTED;
    }
    *parameters = (td_strings){names, made.count};
    return TD_OK;
}
