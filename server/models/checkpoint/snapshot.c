#include "server/models/checkpoint/snapshot.h"

#include "compute/autograd/grad_variable.h"
#include "compute/train/trainer.h"
#include "server/models/checkpoint/frozen.h"

#include <string.h>

/* Gradients are not state, and a resumed trainer keeps the learning rate that it was made with. A
 * place in the data is saved once a step has set it. */
static bool is_saved(const td_variable *variable) {
    if (strcmp(variable->name, TD_PLACE_VARIABLE) == 0)
        return td_tensor_int(variable->value, TD_PLACE_ROW_COUNT) != 0;
    return !td_variable_is_total(variable) && strcmp(variable->name, TD_RATE_VARIABLE) != 0;
}

td_status td_checkpoint_variables(const td_scope *scope, td_arena *arena, td_variable ***variables,
                                  size_t *count, td_error *error) {
    td_variable **list = NULL;
    size_t all = 0, saved = 0;
    TD_TRY(td_scope_list(scope, arena, &list, &all, error));
    for (size_t i = 0; i < all; i++)
        if (is_saved(list[i]))
            list[saved++] = list[i];
    *variables = list;
    *count = saved;
    return TD_OK;
}

td_status td_checkpoint_save(td_checkpoint_file *file, const td_named_scope *from) {
    td_error *error = &file->job->error;
    td_variable **variables = NULL;
    size_t count = 0;
    TD_TRY(td_checkpoint_variables(from->scope, file->arena, &variables, &count, error));
    TD_TRY(td_frozen_leave_out(file->job, from->named, file->arena, variables, &count,
                               &file->contents));
    td_variable_desc *tensors = td_arena_alloc(file->arena, count, sizeof *tensors, error);
    td_tensor **held = td_arena_alloc(file->arena, count, sizeof(td_tensor *), error);
    if (!tensors || !held)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = TD_OK;
    for (size_t i = 0; i < count && status == TD_OK; i++) {
        tensors[i].name = variables[i]->name;
        status = td_tensor_to_literal(file->job, variables[i]->value, file->arena,
                                      &tensors[i].value, &held[i]);
    }
    file->contents.tensors = tensors;
    file->contents.tensor_count = count;
    if (status == TD_OK)
        status = td_checkpoint_write(file);
    td_tensors_release(held, count);
    return status;
}
