/* What only the engine can show: hooks as callbacks, and running out of memory at every turn. */
#include "compute/autograd/tape.h"
#include "tests/unit/engine/support.h"

TestSuite(accumulator, .init = open_job);

static td_tensor *dense(float value) {
    td_tensor *tensor = NULL;
    ASSERT_OK(td_tensor_from_data(&job, TD_FLOAT32, &TD_SHAPE(1, 1), &value, &tensor));
    return tensor;
}

static td_leaf *put_leaf(const char *name, td_tensor *value) {
    ASSERT_OK(td_scope_put_trainable(&job, scope, name, value));
    td_tensor_release(value);
    return td_leaf_of(td_scope_find(scope, name));
}

static double value_of(const char *name) {
    td_variable *variable = td_scope_find(scope, name);
    cr_assert_not_null(variable, "%s", name);
    ASSERT_OK(td_variable_refresh(&job, variable));
    return td_tensor_double(variable->value, 0);
}

static void give(td_leaf *leaf, td_tensor *gradient) {
    ASSERT_OK(td_leaves_accumulate(&job, &(td_delivery){&leaf, &gradient, 1}));
    td_tensor_release(gradient);
}

typedef struct {
    const char *name;
    float value;
} assignment;

static td_status assign(td_journal *journal, td_scope *within, void *context,
                        td_tensor **gradient) {
    (void)gradient;
    const assignment *wanted = context;
    td_variable *variable = td_scope_find(within, wanted->name);
    td_tensor *value = NULL;
    TD_TRY(td_journal_note(journal, variable));
    TD_TRY(td_tensor_from_data(&job, TD_FLOAT32, &TD_SHAPE(1, 1), &wanted->value, &value));
    td_variable_set(variable, value);
    td_tensor_release(value);
    return TD_OK;
}

static void add_assigning_hook(td_leaf *leaf, assignment *wanted) {
    ASSERT_OK(td_leaf_add_hook(&job, leaf,
                               &(td_hook){.when = TD_REDUCED, .call = assign, .context = wanted}));
}

Test(accumulator, reduced_hooks_can_be_fired_alone) {
    td_leaf *x = put_leaf("x", dense(0));
    put_leaf("other", dense(0));
    give(x, dense(30));
    add_assigning_hook(x, &(assignment){"x", 36});
    give(x, dense(10));
    cr_assert_eq(value_of("x@GRAD"), 40);
    cr_assert_eq(value_of("x"), 36);

    add_assigning_hook(x, &(assignment){"other", 100});
    ASSERT_OK(td_leaf_fire(&job, x));
    cr_assert_eq(value_of("x@GRAD"), 40);
    cr_assert_eq(value_of("other"), 100);
    close_job();
}

static long allocations_of_sparse_additions(td_leaf *leaf, int64_t first_id, int64_t count) {
    enum { PLENTY = 1 << 30 };
    td_memory_fail_after(PLENTY);
    for (int64_t id = first_id; id < first_id + count; id++) {
        td_tensor *parts[2] = {NULL, dense(1)}, *gradient = NULL;
        ASSERT_OK(td_tensor_from_data(&job, TD_INT64, &TD_SHAPE(1), &id, &parts[0]));
        ASSERT_OK(td_tensor_row_sparse(&job, parts[0], parts[1], leaf->shape.sizes[0], &gradient));
        td_tensors_release(parts, 2);
        give(leaf, gradient);
    }
    return PLENTY - td_memory_fail_after(-1);
}

/* Merging is what allocates; were each addition merged into the total, it would show here. */
Test(accumulator, a_small_sparse_addition_is_not_merged_into_a_large_total) {
    td_tensor *table = NULL;
    ASSERT_OK(td_tensor_create(&job, TD_FLOAT32, &TD_SHAPE(1000000, 1), &table));
    td_leaf *x = put_leaf("x", table);
    allocations_of_sparse_additions(x, 0, 1);
    long unmerged = allocations_of_sparse_additions(x, 1, 1);
    allocations_of_sparse_additions(x, 2, 9998);
    cr_assert_eq(value_of("x@GRAD"), 1);
    cr_assert_eq(allocations_of_sparse_additions(x, 10000, 1000), 1000 * unmerged);
    cr_assert_eq(value_of("x@GRAD"), 1);
    cr_assert_eq(td_scope_find(scope, "x@GRAD")->value->shape.sizes[0], 11000);
    close_job();
}

static void record_product(const char *a, const char *b, const char *product) {
    td_node_desc desc = {"Mul", .inputs = NAMES(a, b)};
    td_variable *sources[] = {td_scope_find(scope, a), td_scope_find(scope, b)}, *target = NULL;
    td_tensor *operands[] = {sources[0]->value, sources[1]->value}, *result = NULL;
    td_operation *operation = NULL;
    td_record *record = NULL;
    ASSERT_OK(td_operation_create(&job, &desc, &operation));
    ASSERT_OK(
        td_record_operation(&job, operation, sources, operands, &(td_eager_options){0}, &record));
    ASSERT_OK(
        td_node_run(&job, td_operation_node(operation), operands, &(td_eager_options){0}, &result));
    ASSERT_OK(td_scope_declare(scope, product, &target, &job.error));
    td_record_store(record, 0, result, target);
    td_tensor_release(result);
    td_record_release(record);
    td_operation_release(operation);
}

Test(accumulator, a_result_is_slow_to_untrack_only_if_a_long_tape_goes_with_it) {
    put_leaf("x", dense(1));
    record_product("x", "x", "y");
    record_product("y", "y", "y");
    const td_variable *y = td_scope_find(scope, "y");
    cr_assert(td_variable_is_quick_to_untrack(td_scope_find(scope, "x")));
    cr_assert(td_variable_is_quick_to_untrack(y));
    for (int i = 0; i < 100; i++)
        record_product("y", "y", "y");
    cr_assert_not(td_variable_is_quick_to_untrack(y));
    record_product("y", "x", "z");
    cr_assert(td_variable_is_quick_to_untrack(y));
    cr_assert(td_variable_is_quick_to_untrack(td_scope_find(scope, "z")));
    close_job();
}

Test(accumulator, a_backward_pass_that_runs_out_of_memory_anywhere_changes_nothing) {
    td_leaf *x = put_leaf("x", dense(3)), *y = put_leaf("y", dense(5));
    give(x, dense(1));
    add_assigning_hook(x, &(assignment){"x", 36});
    add_assigning_hook(y, &(assignment){"y", 100});
    record_product("x", "y", "xy");
    record_product("xy", "x", "loss");
    long refusals = 0;
    for (td_status status = TD_OK;; refusals++) {
        td_memory_fail_after(refusals);
        status = td_backward(&job, td_scope_find(scope, "loss"), NULL, false);
        td_memory_fail_after(-1);
        if (status == TD_OK)
            break;
        cr_assert_eq(status, TD_RESOURCE_EXHAUSTED, "%s", job.error.message);
        cr_assert(value_of("x") == 3 && value_of("y") == 5 && value_of("x@GRAD") == 1);
        cr_assert_null(td_scope_find(scope, "y@GRAD"));
    }
    cr_assert_gt(refusals, 10);
    cr_assert(value_of("x@GRAD") == 31 && value_of("y@GRAD") == 9);
    cr_assert(value_of("x") == 36 && value_of("y") == 100);
    close_job();
}
