#include "compute/train/optimizer_state.h"

#include "compute/exec/expression.h"
#include "compute/ops/optimizers/optimizer.h"
#include "compute/ops/optimizers/update_bound.h"

static td_status find_slot(const td_trainer *trainer, const char *parameter, const char *slot,
                           td_arena *arena, td_variable **variable, td_error *error) {
    const char *name = td_arena_printf(arena, error, "%s@%s", parameter, slot);
    if (!name)
        return TD_RESOURCE_EXHAUSTED;
    *variable = td_scope_find_local(td_model_variables(td_trainer_model(trainer)), name);
    return TD_OK;
}

td_status td_trainer_find_master(const td_trainer *trainer, const char *name, td_arena *arena,
                                 td_variable **master, td_error *error) {
    return find_slot(trainer, name, TD_MASTER_SLOT, arena, master, error);
}

typedef struct {
    td_tensor *tensor;
    double low, high;
} range_test;

static td_value *emit_is_in_range(td_builder *builder, const void *context) {
    const range_test *test = context;
    td_value *x = td_constant(builder, test->tensor);
    td_value *above = TD_OP(builder, "GreaterOrEqual", TD_OP(builder, "ReduceMin", x),
                            td_scalar(builder, x->dtype, test->low));
    td_value *below = TD_OP(builder, "LessOrEqual", TD_OP(builder, "ReduceMax", x),
                            td_scalar(builder, x->dtype, test->high));
    return td_cast(builder, TD_OP(builder, "And", above, below), TD_INT64);
}

static td_status check_range(td_job *job, const td_variable *state, double low, double high) {
    td_tensor *answers[2] = {NULL}; /* where it was computed, and on the host */
    td_status status = td_expression_run(job, emit_is_in_range,
                                         &(range_test){state->value, low, high}, true, &answers[0]);
    if (status == TD_OK)
        status = td_tensor_to_host(job, answers[0], &answers[1]);
    if (status == TD_OK && !td_tensor_int(answers[1], 0))
        status =
            TD_FAIL(&job->error, TD_FAILED_PRECONDITION,
                    "the loaded '%s' is not finite or is out of range, so no step can follow "
                    "from it; load an earlier checkpoint, or give the weights to a new trainer",
                    state->name);
    td_tensors_release(answers, TD_COUNT_OF(answers));
    return status;
}

static td_status check_moments(td_job *job, const td_trainer *trainer, const char *parameter,
                               td_update_settings settings, td_arena *arena) {
    for (int state = TD_FIRST_MOMENT; state < settings.states; state++) {
        td_variable *moment = NULL;
        TD_TRY(find_slot(trainer, parameter, td_adam_slot(state), arena, &moment, &job->error));
        settings.is_double = moment->value->dtype == TD_FLOAT64;
        double limit = td_first_moment_limit(&settings);
        TD_TRY(state == TD_FIRST_MOMENT ? check_range(job, moment, -limit, limit)
                                        : check_range(job, moment, 0, td_largest_state(&settings)));
    }
    return TD_OK;
}

/* Those of the trainer's TrainingStep node. */
static const td_attr *step_attrs(const td_trainer *trainer) {
    const td_loaded_graph *graph = td_model_graph(td_trainer_model(trainer));
    const td_value *next_step = td_map_get(&graph->names, TD_NEXT_STEP);
    return next_step->producer->attrs;
}

td_status td_trainer_check_state(td_job *job, const td_trainer *trainer) {
    const td_attr *attrs = step_attrs(trainer);
    if (td_attr_is(attrs, "kind", "sgd"))
        return TD_OK;
    td_update_settings settings = {.states = td_update_states(attrs),
                                   .beta2 = td_attr_float(attrs, "beta2")};
    td_strings parameters = td_trainer_parameters(trainer);
    td_arena arena = {.account = job->account};
    td_status status = TD_OK;
    for (size_t i = 0; i < parameters.count && status == TD_OK; i++)
        status = check_moments(job, trainer, parameters.items[i], settings, &arena);
    td_arena_clear(&arena);
    return status;
}
