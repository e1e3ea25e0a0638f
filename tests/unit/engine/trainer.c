/* Trainers that run out of memory at every turn. close_job finds what they leak. */
#include "compute/train/trainer.h"
#include "tests/unit/engine/support.h"

TestSuite(trainer, .init = open_job);

/* y = table[ids] + bias, which has a sparse and a dense parameter. */
static td_model *make_source(void) {
    const td_node_desc nodes[] = {
        {"Gather", .inputs = NAMES("table", "ids"), .outputs = NAMES("rows")},
        {"Add", .inputs = NAMES("rows", "bias"), .outputs = NAMES("y")},
    };
    const td_binding weights[] = {{"table", put_zeros("table", TD_FLOAT32, TD_SHAPE(5, 3))},
                                  {"bias", put_zeros("bias", TD_FLOAT32, TD_SHAPE(3))}};
    td_graph_desc desc = {.inputs =
                              &(td_port){"ids", TD_INT64, .has_shape = true, .shape = TD_SHAPE(2)},
                          .input_count = 1,
                          .outputs = &(td_port){"y"},
                          .output_count = 1,
                          .nodes = nodes,
                          .node_count = TD_COUNT_OF(nodes)};
    td_model_options options = {.optimize = true, .variables = weights, .variable_count = 2};
    td_model *source = NULL;
    ASSERT_OK(td_model_create(&job, &desc, &options, &source));
    return source;
}

static const td_trainer_options lazy_adam = {
    .loss = {"cross_entropy", "y", "target", .axis = 1, .ignore_index = -100},
    .optimizer = {"adam", .learning_rate = 0.5, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8,
                  .lazy = true},
    .accumulate = 1};

static double first_of(const td_trainer *trainer, const char *name) {
    const td_scope *variables = td_model_variables(td_trainer_model(trainer));
    return td_tensor_double(td_scope_find(variables, name)->value, 0);
}

/* Ends an attempt that td_memory_fail_after began, and says whether it was refused. */
static bool was_refused(td_status status) {
    td_memory_fail_after(-1);
    cr_assert(status == TD_OK || status == TD_RESOURCE_EXHAUSTED, "%s", job.error.message);
    return status != TD_OK;
}

Test(trainer, running_out_of_memory_anywhere_leaks_nothing_and_takes_no_step) {
    td_model *source = make_source();
    td_trainer *trainer = NULL;
    long allowed = 0;
    do
        td_memory_fail_after(allowed++);
    while (was_refused(td_trainer_create(&job, source, &lazy_adam, &trainer)));
    cr_assert_gt(allowed, 10);

    put_zeros("ids", TD_INT64, TD_SHAPE(2));
    put_zeros("target", TD_INT64, TD_SHAPE(2));
    td_tensor *loss = NULL;
    td_run run = {
        .session = scope, .fetches = (const char *[]){"loss"}, .fetch_count = 1, .results = &loss};
    allowed = 0;
    do {
        cr_assert(td_trainer_step(trainer) == 0 && first_of(trainer, "table") == 0 &&
                  first_of(trainer, "bias@exp_avg") == 0);
        td_memory_fail_after(allowed++);
    } while (was_refused(td_trainer_run(&job, trainer, &run, &(double){1})));
    cr_assert_gt(allowed, 10);
    cr_assert_float_eq(td_tensor_double(loss, 0), 1.098612, 1e-5); /* log(3) */
    cr_assert_float_eq(first_of(trainer, "table"), 1, 1e-5);
    td_tensor_release(loss);

    allowed = 0;
    do
        td_memory_fail_after(allowed++);
    while (was_refused(td_trainer_evaluate(&job, trainer, &run)));
    cr_assert_float_eq(td_tensor_double(loss, 0), 0.035976, 1e-5); /* log(1 + 2 / e^4) */
    td_tensor_release(loss);
    td_trainer_destroy(trainer);
    td_model_release(source);
    close_job();
}
