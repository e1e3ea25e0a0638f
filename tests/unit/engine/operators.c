/* What takes an op or a kernel that only tests have. tests/e2e/graphs/test_operators.py has the
 * rest. */
#include "compute/core/schema.h"
#include "compute/exec/models/model.h"
#include "compute/graph/builder/driver.h"
#include "compute/ops/common/kernel_query.h"
#include "tests/unit/engine/support.h"

#include <criterion/redirect.h>
#include <signal.h>
#include <stdio.h>

TestSuite(operators, .init = open_job, .fini = close_job);

static struct {
    int runs, special_runs;
    double scale;
    bool found_input, found_output;
    char names[64];
    size_t xs, k, ys, items;
    const char *op;
    td_kind kind; /* of the first result */
} seen;

static size_t operands_in(const td_slot *slots, size_t count, const char *name) {
    int slot = td_slot_find(slots, name);
    cr_assert_geq(slot, 0);
    return td_slot_span(slots, count, slot).count;
}

static td_status run_on_scope(td_call *call) {
    seen.runs++;
    seen.scale = td_attr_float(call->attrs, "scale");
    seen.found_input = td_scope_find(scope, td_input_name(call, 0)) != NULL;
    seen.found_output = td_scope_find(scope, td_output_name(call, 0)) != NULL;
    return td_tensor_from_data(call->job, TD_FLOAT64, &(td_shape){0}, &seen.scale, call->outputs);
}

static td_status run_to_array(td_call *call) {
    td_tensor *items[] = {call->inputs[0], call->inputs[0]};
    TD_TRY(td_tensor_array(call->job, TD_FLOAT32, items, 2, call->outputs));
    seen.items = td_output(call, 0)->item_count;
    seen.ys = operands_in(call->op->outputs, call->output_count, "Y");
    seen.op = call->op->name;
    seen.scale = td_attr_float(call->attrs, "scale");
    return TD_OK;
}

static td_status scalar_outputs(td_call *call) {
    for (size_t i = 0; i < call->output_count; i++)
        td_set_output(call, i, TD_FLOAT32, &(td_shape){0});
    return TD_OK;
}

static td_status one_level_fewer(td_call *call) {
    int levels = 0;
    TD_TRY(td_get_levels(call, 0, &levels));
    TD_TRY(td_set_levels(call, 0, levels - 1));
    return td_shape_like_input(call);
}

static td_status set_levels(td_call *call) {
    TD_TRY(td_set_levels(call, 0, 1));
    return td_shape_like_input(call);
}

static td_status copy(td_call *call) {
    seen.runs++;
    memcpy(td_output(call, 0)->data, td_input(call, 0)->data, td_tensor_bytes(td_output(call, 0)));
    return TD_OK;
}

static td_status special_copy(td_call *call) {
    seen.special_runs++;
    seen.runs--;
    return copy(call);
}

static bool is_vector(td_call *call) {
    return td_output(call, 0)->shape.rank == 1;
}

static td_status only_ask_for_names(td_call *call) {
    snprintf(seen.names, sizeof seen.names, "%s %s", td_input_name(call, 0),
             td_output_name(call, 0));
    return TD_OK;
}

static td_status note_slots(td_call *call) {
    seen.xs = operands_in(call->op->inputs, call->input_count, "xs");
    seen.k = operands_in(call->op->inputs, call->input_count, "k");
    seen.ys = operands_in(call->op->outputs, call->output_count, "ys");
    char *end = seen.names;
    for (size_t i = 0; i < call->input_count; i++)
        end += sprintf(end, "%s:%d ", td_input_name(call, i), td_input(call, i)->shape.rank);
    for (size_t i = 0; i < call->output_count; i++)
        end += sprintf(end, "%s ", td_output_name(call, i));
    return TD_OK;
}

#define SCALE                                                                                      \
    {                                                                                              \
        { TD_FLOAT("scale", 1), .range = TD_POSITIVE }                                             \
    }

static const td_op ops[] = {
    {"TestNoKernel", {{"X", .flags = TD_OPTIONAL}}, {{"Y"}}, SCALE, .run = run_on_scope},
    {"TestToArray", {{"X"}}, {{"Y"}}, SCALE, .run = run_to_array},
    {"TestCopy", {{"X"}}, {{"Y"}}, .shape = td_shape_like_input},
    {"TestPicky", {{"X"}}, {{"Y"}}, .shape = td_shape_like_input},
    {"TestLazy", {{"X"}}, {{"Y"}}, .shape = td_shape_like_input},
    {"TestShapeOnly", {{"X", .flags = TD_SHAPE_ONLY}}, {{"Y"}}, .shape = td_shape_like_input},
    {"TestGetsLevels", {{"X"}}, {{"Y"}}, .shape = one_level_fewer},
    {"TestSetsLevels", {{"X"}}, {{"Y"}}, .shape = set_levels},
    {"TestVariadic",
     {{"xs", .flags = TD_VARIADIC | TD_OPTIONAL}, {"k"}},
     {{"ys", .flags = TD_VARIADIC}},
     .shape = scalar_outputs},
};
TD_REGISTER_OPS(ops);

static const td_kernel kernels[] = {
    {"TestCopy", TD_ONLY(TD_FLOAT32), special_copy, "special"},
    {"TestCopy", TD_ONLY(TD_FLOAT32), copy},
    {"TestPicky", TD_FLOATS, copy, TD_REFERENCE},
    {"TestPicky", TD_ONLY(TD_FLOAT32), copy, .supports = is_vector},
    {"TestPicky", TD_ONLY(TD_FLOAT16), copy, .traits = TD_SKIPS_NAN, .backend = TD_CUDA},
    {"TestLazy", TD_ONLY(TD_FLOAT32), only_ask_for_names},
    {"TestShapeOnly", TD_ONLY(TD_FLOAT32), only_ask_for_names},
    {"TestVariadic", TD_FLOATS, note_slots},
};
TD_REGISTER_KERNELS(kernels);

#define MOST_OPERANDS 4

/* Calls td_node_run as op.run does, on the variables that the node names, and drops the results. */
static td_status run(const td_operation *operation, const char *variant) {
    const td_node *node = td_operation_node(operation);
    td_tensor *operands[MOST_OPERANDS] = {0}, *results[MOST_OPERANDS];
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i])
            operands[i] = td_scope_find(scope, node->inputs[i]->name)->value;
    TD_TRY(td_node_run(&job, node, operands, &(td_eager_options){variant}, results));
    seen.kind = results[0]->kind;
    td_tensors_release(results, node->output_count);
    return TD_OK;
}

static td_status run_variant(td_node_desc desc, const char *variant) {
    td_operation *operation = NULL;
    TD_TRY(td_operation_create(&job, &desc, &operation));
    td_status status = run(operation, variant);
    td_operation_release(operation);
    return status;
}

#define RUN(op, inputs, outputs, attrs)                                                            \
    run_variant((td_node_desc){op, NULL, inputs, outputs, attrs}, NULL)
#define NO_NAMES ((td_operand_names){0})

Test(operators, an_op_runs_never_at_creation_and_once_per_run) {
    put_zeros("y", TD_FLOAT32, TD_SHAPE(1));
    td_operation *operation = NULL;
    ASSERT_OK(td_operation_create(&job, &(td_node_desc){"TestNoKernel", .outputs = NAMES("y")},
                                  &operation));
    cr_assert_eq(seen.runs, 0);
    for (int runs = 1; runs <= 2; runs++) {
        ASSERT_OK(run(operation, NULL));
        cr_assert_eq(seen.runs, runs);
    }
    cr_assert(seen.found_output && !seen.found_input);
    td_operation_release(operation);
}

static td_status run_with_scale(const td_attr *attrs) {
    return RUN("TestNoKernel", NO_NAMES, NAMES("y"), attrs);
}

Test(operators, attributes_are_defaulted_converted_and_constrained) {
    ASSERT_OK(run_with_scale(TD_ATTRS(TD_FLOAT("scale", 3.14))));
    cr_assert_eq(seen.scale, 3.14);
    ASSERT_OK(run_with_scale(NULL));
    cr_assert_eq(seen.scale, 1.0);
    ASSERT_OK(run_with_scale(TD_ATTRS(TD_INT("scale", 2))));
    cr_assert_eq(seen.scale, 2.0);
    ASSERT_FAILS(run_with_scale(TD_ATTRS(TD_INT("scale", 0))), TD_INVALID_ARGUMENT, "'scale'");
    ASSERT_FAILS(run_with_scale(TD_ATTRS(TD_STRING("scale", "x"))), TD_INVALID_TYPE, "'scale'");
}

static const td_attr *default_attrs(const char *op) {
    static td_arena arena;
    arena.account = job.account;
    td_attr *checked = NULL;
    ASSERT_OK(td_attrs_check(td_op_find(op), NULL, &arena, &checked, &job.error));
    return checked;
}

Test(operators, a_declared_attribute_that_is_absent_reads_as_zero) {
    td_arena arena = {.account = job.account};
    td_attr *attrs = NULL;
    ASSERT_OK(td_attrs_check(td_op_find("Shape"), NULL, &arena, &attrs, &job.error));
    cr_assert_null(td_attr_get(attrs, "end"));
    cr_assert_eq(td_attr_int(attrs, "end"), 0);
    cr_assert_eq(td_attr_int_or(attrs, "undeclared", 7), 7);
    td_arena_clear(&arena);
}

Test(operators, reading_an_undeclared_attribute_aborts, .signal = SIGABRT,
     .init = cr_redirect_stderr) {
    td_attr_int(default_attrs("Shape"), "ends");
}

Test(operators, reading_an_attribute_as_another_type_aborts, .signal = SIGABRT,
     .init = cr_redirect_stderr) {
    td_attr_float(default_attrs("Shape"), "start");
}

Test(operators, reading_from_no_attributes_aborts, .signal = SIGABRT, .init = cr_redirect_stderr) {
    td_attr_int(NULL, "axis");
}

Test(operators, only_the_default_kernel_runs_unless_another_is_asked_for) {
    put_zeros("x", TD_FLOAT32, TD_SHAPE(2));
    td_node_desc node = {"TestCopy", NULL, NAMES("x"), NAMES("y")};
    ASSERT_OK(run_variant(node, NULL));
    cr_assert(seen.runs == 1 && seen.special_runs == 0);
    ASSERT_OK(run_variant(node, "special"));
    cr_assert(seen.runs == 1 && seen.special_runs == 1);
}

Test(operators, a_target_owns_neither_reference_kernels_nor_fallbacks) {
    const td_target cpu = td_cpu_target(NULL), reference = td_cpu_target(TD_REFERENCE);
    const td_target gpu = {.backend = TD_CUDA};
    cr_assert(td_target_has_kernel(&cpu, "TestPicky", TD_FLOAT32));
    cr_assert_not(td_target_has_kernel(&cpu, "TestPicky", TD_FLOAT64));
    cr_assert_not(td_target_has_kernel(&reference, "TestCopy", TD_FLOAT32));
    cr_assert(td_target_has_kernel(&gpu, "TestPicky", TD_FLOAT16));
    cr_assert_not(td_target_has_kernel(&gpu, "TestPicky", TD_FLOAT32));
    cr_assert(td_target_has_kernel_or_fallback(&gpu, "TestPicky", TD_FLOAT32));
    cr_assert(td_target_has_trait(&gpu, "TestPicky", TD_FLOAT16, TD_SKIPS_NAN));
    cr_assert_not(td_target_has_trait(&cpu, "TestPicky", TD_FLOAT16, TD_SKIPS_NAN));
}

static void ask_about_picky_nodes(td_builder *builder, void *unused) {
    (void)unused;
    td_value vector = td_placeholder(TD_FLOAT32, TD_SHAPE(2));
    td_value matrix = td_placeholder(TD_FLOAT32, TD_SHAPE(2, 2));
    cr_assert(td_would_support(builder, "TestPicky", NULL, TD_VALUES(&vector), 1));
    cr_assert_not(td_would_support(builder, "TestPicky", NULL, TD_VALUES(&matrix), 1));
    cr_assert_eq(builder->graph.node_count + builder->graph.value_count, 0);
}

Test(operators, a_kernel_is_asked_about_a_node_that_is_not_emitted) {
    td_builder builder;
    td_builder_init(&builder, &job);
    ASSERT_OK(td_build(&builder, ask_about_picky_nodes, NULL));
    td_builder_clear(&builder);
}

Test(operators, a_kernel_never_serves_another_dtype) {
    put_zeros("x", TD_FLOAT64, TD_SHAPE(2));
    ASSERT_FAILS(RUN("TestCopy", NAMES("x"), NAMES("y"), NULL), TD_UNSUPPORTED, "float64");
}

Test(operators, a_kernel_sees_variadic_operands_in_order_with_their_names) {
    put_zeros("x0", TD_FLOAT32, TD_SHAPE(1));
    put_zeros("x1", TD_FLOAT32, TD_SHAPE(1, 1));
    put_zeros("x2", TD_FLOAT32, TD_SHAPE(1, 1, 1));
    put_zeros("k0", TD_FLOAT32, (td_shape){0});
    td_operand_names by_slot = {(const char *[]){"k0", "x0", "x1", "x2"},
                                (const char *[]){"k", "xs", "xs", "xs"}, 4};
    td_operand_names forms[] = {by_slot, NAMES("x0", "x1", "x2", "k0")};
    for (size_t i = 0; i < TD_COUNT_OF(forms); i++) {
        ASSERT_OK(RUN("TestVariadic", forms[i], NAMES("y0", "y1"), NULL));
        cr_assert(seen.xs == 3 && seen.k == 1 && seen.ys == 2);
        cr_assert_str_eq(seen.names, "x0:1 x1:2 x2:3 k0:0 y0 y1 ");
    }
}

Test(operators, the_context_reports_an_array_output_the_op_and_its_attributes) {
    put_zeros("x", TD_FLOAT32, TD_SHAPE(2));
    ASSERT_OK(RUN("TestToArray", NAMES("x"), NAMES("y"), TD_ATTRS(TD_FLOAT("scale", 3.14))));
    cr_assert(seen.items == 2 && seen.ys == 1 && seen.scale == 3.14);
    cr_assert_str_eq(seen.op, "TestToArray");
    cr_assert_eq(seen.kind, TD_ARRAY);
}

Test(operators, an_empty_slot_that_should_give_the_dtype_is_named) {
    put_zeros("k", TD_FLOAT32, TD_SHAPE(1));
    ASSERT_FAILS(RUN("TestVariadic", NAMES("k"), NAMES("y"), NULL), TD_INVALID_TYPE, "xs");
}

Test(operators, the_level_count_is_for_build_time_only) {
    put_zeros("x", TD_FLOAT32, TD_SHAPE(2));
    ASSERT_FAILS(RUN("TestGetsLevels", NAMES("x"), NAMES("y"), NULL), TD_FAILED_PRECONDITION,
                 "build time only");
    ASSERT_FAILS(RUN("TestSetsLevels", NAMES("x"), NAMES("y"), NULL), TD_FAILED_PRECONDITION,
                 "kernels set the offsets");

    td_graph_desc desc = {
        .inputs = &(td_port){"x", TD_FLOAT32, .has_shape = true, TD_SHAPE(5), .lod_level = 2},
        .outputs = &(td_port){"y"},
        .nodes = &(td_node_desc){"TestGetsLevels", NULL, NAMES("x"), NAMES("y")},
        .input_count = 1,
        .output_count = 1,
        .node_count = 1};
    td_model *model = NULL;
    ASSERT_OK(td_model_create(&job, &desc, &(td_model_options){0}, &model));
    cr_assert_eq(td_model_outputs(model)[0].lod_level, 1);
    td_model_release(model);
}

Test(operators, a_kernel_that_never_reads_an_input_fails_the_check) {
    put_zeros("x", TD_FLOAT32, TD_SHAPE(2));
    ASSERT_OK(RUN("TestCopy", NAMES("x"), NAMES("y"), NULL));
    ASSERT_FAILS(RUN("TestLazy", NAMES("x"), NAMES("y"), NULL), TD_INTERNAL, "its input X");
    cr_assert_str_eq(seen.names, "x y");
    ASSERT_OK(RUN("TestShapeOnly", NAMES("x"), NAMES("y"), NULL));
}
