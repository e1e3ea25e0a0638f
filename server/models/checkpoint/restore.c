/* A session takes any name, with the dtype and shape that the file gives it. A model takes the
 * names that it has, in their present shape, and converts floats to their present dtype. Names with
 * '@' are training state, such as "w@exp_avg", which only a trainer takes.
 *
 * Two of a trainer's variables may be written although the file lacks them: the master copy of a
 * half parameter follows its weights, and a place in the data is cleared if the state has none. */
#include "server/models/checkpoint/restore.h"

#include "compute/autograd/leaf.h"
#include "compute/train/optimizer_state.h"
#include "server/models/checkpoint/aliases.h"
#include "server/models/checkpoint/float_conversion.h"
#include "server/models/checkpoint/frozen.h"
#include "server/models/checkpoint/repair.h"
#include "server/models/checkpoint/snapshot.h"
#include "server/models/group/equalize.h"
#include "server/models/name_rules.h"

#include <string.h>

#define MOST_NAMES_SHOWN 5

static bool is_training_state(const char *name) {
    return strchr(name, '@') != NULL;
}

static td_trainer *trainer_of(const td_restore *restore) {
    return restore->into.named ? restore->into.named->trainer : NULL;
}

/* Adds a write for which the checkpoint has no tensor, and gives the place for its value. */
static td_tensor **add_write(td_restore *restore, td_variable *target) {
    restore->targets[restore->write_count] = target;
    return &restore->values[restore->write_count++];
}

/* The checkpoint's tensors. */

static td_status check_fits(const td_variable_desc *tensor, const td_tensor *current,
                            td_error *error) {
    const td_literal *value = &tensor->value;
    bool are_floats =
        td_dtype_in(value->dtype, TD_FLOATS) && td_dtype_in(current->dtype, TD_FLOATS);
    if ((value->dtype != current->dtype && !are_floats) || current->kind != TD_DENSE)
        return TD_FAIL(error, TD_INVALID_TYPE, "'%s' is %s in the checkpoint, and %s %s here",
                       tensor->name, td_dtype_name(value->dtype), td_kind_name(current->kind),
                       td_dtype_name(current->dtype));
    if (!td_shape_equal(&value->shape, &current->shape))
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "'%s' has shape %s in the checkpoint, and %s here", tensor->name,
                       td_shape_text(&value->shape).text, td_shape_text(&current->shape).text);
    return TD_OK;
}

/* The tensor gets the format and placement of `replaced`, unless that is NULL. */
static td_status read_tensor(td_job *job, const td_literal *literal, const td_tensor *replaced,
                             td_tensor **tensor) {
    td_tensor *plain = NULL;
    TD_TRY(td_tensor_from_literal(job, literal, &plain));
    td_status status =
        replaced
            ? td_tensor_convert(job, plain, replaced->format, replaced->placement, tensor)
            : td_tensor_convert(job, plain, TD_PLAIN, td_resting_placement(job, plain), tensor);
    td_tensor_release(plain);
    return status;
}

/* As read_tensor, and the tensor gets the dtype of `replaced` too. */
static td_status read_converted(td_job *job, const td_variable_desc *stored,
                                const td_tensor *replaced, td_tensor **tensor) {
    td_literal value = stored->value;
    void *block = NULL;
    td_status status = TD_OK;
    if (value.dtype != replaced->dtype)
        status = td_convert_floats(job, stored, replaced->dtype, &value, &block);
    if (status == TD_OK)
        status = read_tensor(job, &value, replaced, tensor);
    td_free(block);
    return status;
}

static td_status prepare_tensor(td_restore *restore, size_t index) {
    td_job *job = restore->job;
    td_scope *scope = restore->into.scope;
    const td_variable_desc *tensor = &restore->contents.tensors[index];
    if (strcmp(tensor->name, TD_STEP_VARIABLE) == 0 && tensor->value.bytes == sizeof restore->step)
        memcpy(&restore->step, tensor->value.data, sizeof restore->step);
    if (is_training_state(tensor->name) && !trainer_of(restore))
        return TD_OK;
    if (!restore->into.named) {
        TD_TRY(td_check_new_name(tensor->name, &job->error));
        TD_TRY(td_scope_declare(scope, tensor->name, &restore->targets[index], &job->error));
        return read_tensor(job, &tensor->value, NULL, &restore->values[index]);
    }
    td_variable *target = td_scope_find_local(scope, tensor->name);
    if (!target || strcmp(tensor->name, TD_RATE_VARIABLE) == 0) {
        restore->unexpected.names[restore->unexpected.count++] = tensor->name;
        return TD_OK;
    }
    restore->targets[index] = target;
    TD_TRY(check_fits(tensor, target->value, &job->error));
    return read_converted(job, tensor, target->value, &restore->values[index]);
}

/* The variables that the checkpoint lacks. */

/* A frozen weight that differs counts as missing, since the load cannot give it its value. */
static td_status compare_frozen(td_restore *restore, td_map *covered) {
    const td_safetensors *contents = &restore->contents;
    for (size_t i = 0; i < contents->metadata_count; i++) {
        const char *name = td_frozen_name(&contents->metadata[i]);
        if (!name)
            continue;
        const td_variable *variable = td_scope_find_local(restore->into.scope, name);
        if (!variable) {
            restore->unexpected.names[restore->unexpected.count++] = name;
            continue;
        }
        bool matches = false;
        TD_TRY(td_frozen_matches(restore->job, &contents->metadata[i], variable->value,
                                 restore->arena, &matches));
        if (!matches)
            restore->missing.names[restore->missing.count++] = name;
        TD_TRY(td_map_put(covered, name, covered, &restore->job->error));
    }
    restore->differing_count = restore->missing.count;
    return TD_OK;
}

/* Fills a set with the names that are not missing: the checkpoint's, and the model's constants. */
static td_status list_covered(const td_restore *restore, td_map *covered, bool *has_state) {
    td_error *error = &restore->job->error;
    const td_graph_desc *desc = td_model_graph(restore->into.named->model)->desc;
    for (size_t i = 0; i < desc->mark_count; i++)
        if (desc->marks[i].kind == TD_MARK_CONSTANT)
            TD_TRY(td_map_put(covered, desc->marks[i].name, covered, error));
    for (size_t i = 0; i < restore->contents.tensor_count; i++) {
        const char *name = restore->contents.tensors[i].name;
        *has_state |= is_training_state(name);
        TD_TRY(td_map_put(covered, name, covered, error));
    }
    return TD_OK;
}

/* A file of weights alone is complete, also for a trainer. */
static td_status find_missing(td_restore *restore, td_map *covered) {
    td_job *job = restore->job;
    bool has_state = false;
    td_variable **variables = NULL;
    size_t count = 0;
    TD_TRY(list_covered(restore, covered, &has_state));
    TD_TRY(td_checkpoint_variables(restore->into.scope, restore->arena, &variables, &count,
                                   &job->error));
    restore->missing.names = td_arena_alloc(
        restore->arena, restore->contents.metadata_count + count, sizeof(char *), &job->error);
    if (!restore->missing.names)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(compare_frozen(restore, covered));
    for (size_t i = 0; i < count; i++) {
        const char *name = variables[i]->name;
        if (td_map_get(covered, name) || td_is_master_name(name) ||
            (!has_state && is_training_state(name)))
            continue;
        if (strcmp(name, TD_PLACE_VARIABLE) == 0)
            TD_TRY(td_tensor_from_data(job, TD_INT64, &TD_SHAPE(TD_PLACE_SIZE),
                                       (int64_t[TD_PLACE_SIZE]){0},
                                       add_write(restore, variables[i])));
        else
            restore->missing.names[restore->missing.count++] = name;
    }
    return TD_OK;
}

static void describe_names(const td_name_list *list, const char *what, td_error *error) {
    for (size_t i = 0; i < TD_MIN(list->count, MOST_NAMES_SHOWN); i++)
        td_error_append(error, "%s'%s'", i == 0 ? what : ", ", list->names[i]);
    if (list->count > MOST_NAMES_SHOWN)
        td_error_append(error, " and %zu more", list->count - MOST_NAMES_SHOWN);
}

static td_status check_complete(td_restore *restore) {
    td_map covered = {.account = restore->job->account};
    td_status status = find_missing(restore, &covered);
    td_map_clear(&covered);
    TD_TRY(status);
    const td_name_list *unexpected = &restore->unexpected;
    if (!restore->is_strict)
        return TD_OK;
    if (restore->missing.count + unexpected->count == 0)
        return td_frozen_check_scales(restore->job, restore->into.named->model, &restore->contents,
                                      restore->arena);

    td_error *error = &restore->job->error;
    const td_named_model *named = restore->into.named;
    td_name_list differing = {restore->missing.names, restore->differing_count};
    td_name_list lacking = {differing.names + differing.count,
                            restore->missing.count - differing.count};
    td_error_set(error, "the checkpoint does not match '%s'", named->name);
    describe_names(&differing,
                   "; it was trained on other frozen weights, which it does not hold: ", error);
    describe_names(&lacking, "; it lacks ", error);
    describe_names(unexpected, "; the graph has no ", error);
    if (unexpected->count > 0 && td_checkpoint_is_tied_head(named->model, unexpected->names[0]))
        td_error_append(error, "; that is a head which the graph ties to its table, unless the "
                               "ONNX file is loaded with repair: false");
    td_error_append(error, "; strict: false loads the rest");
    return TD_INVALID_ARGUMENT;
}

/* Master copies. `prepared` maps each loaded variable's name to its entry in `values`. */

static td_status prepare_master(td_restore *restore, size_t index, const td_map *prepared) {
    td_variable *master = NULL;
    TD_TRY(td_trainer_find_master(trainer_of(restore), restore->targets[index]->name,
                                  restore->arena, &master, &restore->job->error));
    if (!master)
        return TD_OK;
    td_tensor **value = td_map_get(prepared, master->name);
    if (!value)
        value = add_write(restore, master);
    td_tensor *saved = *value;
    *value = NULL;
    td_status status = td_master_copy(restore->job, restore->values[index], saved, value);
    td_tensor_release(saved);
    return status;
}

static td_status prepare_masters(td_restore *restore, td_map *prepared) {
    size_t count = restore->contents.tensor_count;
    for (size_t i = 0; i < count; i++)
        if (restore->targets[i])
            TD_TRY(td_map_put(prepared, restore->targets[i]->name, &restore->values[i],
                              &restore->job->error));
    for (size_t i = 0; i < count; i++)
        if (restore->targets[i] && td_dtype_in(restore->values[i]->dtype, TD_HALVES))
            TD_TRY(prepare_master(restore, i, prepared));
    return TD_OK;
}

/* Preparing and finishing. */

static td_status make_lists(td_restore *restore) {
    td_error *error = &restore->job->error;
    size_t count = restore->contents.tensor_count;
    size_t room = (2 * count) + 1; /* a master copy for each tensor, and the place */
    restore->values = td_arena_alloc(restore->arena, room, sizeof(td_tensor *), error);
    restore->targets = td_arena_alloc(restore->arena, room, sizeof(td_variable *), error);
    restore->unexpected.names = td_arena_alloc(
        restore->arena, count + restore->contents.metadata_count, sizeof(char *), error);
    if (!restore->values || !restore->targets || !restore->unexpected.names)
        return TD_RESOURCE_EXHAUSTED;
    restore->write_count = count;
    return TD_OK;
}

td_status td_restore_prepare(td_restore *restore) {
    const td_named_model *named = restore->into.named;
    td_error *error = &restore->job->error;
    if (named) {
        TD_TRY(td_checkpoint_repair(named->model, restore->arena, &restore->contents, error));
        TD_TRY(
            td_checkpoint_resolve_aliases(named->model, restore->arena, &restore->contents, error));
    }
    TD_TRY(make_lists(restore));
    for (size_t i = 0; i < restore->contents.tensor_count; i++)
        TD_TRY(prepare_tensor(restore, i));
    if (named)
        TD_TRY(check_complete(restore));
    if (!trainer_of(restore))
        return TD_OK;
    td_map prepared = {.account = restore->job->account};
    td_status status = prepare_masters(restore, &prepared);
    td_map_clear(&prepared);
    return status;
}

td_status td_restore_finish(td_restore *restore, td_status status) {
    td_named_model *named = restore->into.named;
    for (size_t i = 0; i < restore->write_count; i++) {
        td_variable *target = restore->targets[i];
        if (target && status == TD_OK) {
            td_variable_set(target, restore->values[i]);
            target->is_overwritten = true;
            td_variable_written(target);
            td_replica_note_write(restore->job->group, target);
        } else if (target && !named) {
            td_scope_abandon(restore->into.scope, restore->contents.tensors[i].name);
        }
    }
    td_tensors_release(restore->values, restore->write_count);
    if (status == TD_OK && named) {
        td_named_model_written(named);
        named->has_unchecked_state = named->trainer != NULL;
    }
    return status;
}
